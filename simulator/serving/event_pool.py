"""Many linked lists of future events, each sorted by time, allocated from one array.

An event is a record with the fields `at_us` and `next`. A list's owner is a record with the field `head`. Index 0 is
the null link.
"""

from typing import Any, Self

import numpy as np

from simulator.events import Int32Array, IntArray, RecordArray
from simulator.kernel import inline, kernel

# Indices into `EventPool.state`: the head of the free list, and the highest index ever allocated.
_FREE_HEAD, _LAST_ALLOCATED = 0, 1


class EventPool:
    """Kernels take `events` and `state` as arguments, and cannot resize them."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self.events = np.zeros(1, dtype)
        self.state = np.zeros(2, np.int64)

    def reserve(self, event_count: int) -> None:
        """Ensure capacity for `event_count` more allocations. This may replace `events`."""
        used_count = self.state[_LAST_ALLOCATED] + 1
        self.events = reserve_records(self.events, used_count, used_count + event_count)

    def copy_from(self, pool: Self, rows: IntArray, ids: Int32Array, owners: RecordArray, out: RecordArray) -> None:
        """Copy the `owners` at `ids[rows]` to `out`, and replace this pool's events with their lists from `pool`."""
        self.events = reserve_records(self.events, 0, len(pool.events))
        self.state[_FREE_HEAD] = 0
        self.state[_LAST_ALLOCATED] = _copy_lists(rows, ids, owners, pool.events, out, self.events)


def reserve_records(records: RecordArray, used_count: int, capacity: int) -> RecordArray:
    """Return `records`, or a longer copy of the first `used_count` if it is shorter than `capacity`.

    The rest is uninitialized, so it takes no physical memory until it is written.
    """
    if len(records) >= capacity:
        return records
    resized = np.empty(capacity * 3 // 2, records.dtype)
    resized.view(np.uint8)[: used_count * records.itemsize] = records[:used_count].view(np.uint8)
    return resized


@inline
def allocate_event(events: RecordArray, state: IntArray) -> int:
    """Return the index of an unused event, whose fields are undefined."""
    index = state[_FREE_HEAD]
    if index:
        state[_FREE_HEAD] = events[index].next
    else:
        state[_LAST_ALLOCATED] = index = state[_LAST_ALLOCATED] + 1
    return index


@inline
def free_events(events: RecordArray, state: IntArray, first: int, last: int) -> None:
    """Move the chain of events from `first` to `last` to the free list."""
    events[last].next = state[_FREE_HEAD]
    state[_FREE_HEAD] = first


@inline
def insert_event(owner: Any, events: RecordArray, index: int, previous: int) -> None:
    """Link an event into the list of `owner`, after those with an equal or earlier `at_us`.

    The search starts after the event `previous`, or at the head if that is 0.
    """
    following = events[previous].next if previous else owner.head
    while following and events[following].at_us <= events[index].at_us:
        previous, following = following, events[following].next
    events[index].next = following
    if previous:
        events[previous].next = index
    else:
        owner.head = index


@kernel
def _copy_lists(
    rows: IntArray, ids: Int32Array, owners: RecordArray, events: RecordArray, out: RecordArray, out_events: RecordArray
) -> int:
    for row in rows:
        out[ids[row]].head = -1  # not copied yet
    event_count = 0
    for row in rows:
        if out[ids[row]].head < 0:
            out[ids[row]] = owners[ids[row]]
            index = owners[ids[row]].head
            out[ids[row]].head = event_count + 1 if index else 0
            while index:
                event_count += 1
                out_events[event_count] = events[index]
                index = events[index].next
                out_events[event_count].next = event_count + 1 if index else 0
    return event_count
