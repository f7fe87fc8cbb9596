"""The counts that rules read, per user and group. A count that can no longer affect a decision is evicted."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from policies.counts import Clicked, Count, Ignored, Shown
from simulator.durations import NEVER, parse_duration
from simulator.errors import InputError
from simulator.events import Batch, BoolArray, Int32Array, IntArray, RecordArray, ensure_capacity
from simulator.faults.injection import FALSE_CLICK, MISSED_CLICK, MISSED_IMPRESSION, FaultyStream
from simulator.kernel import inline, kernel
from simulator.serving.event_pool import EventPool, allocate_event, free_events, insert_event, reserve_records

# The steps of `process_rows`: read a row's count, show it only if that is below the limit, count it if shown,
# and schedule its click.
READ, LIMIT, ADD, CLICK = 1, 2, 4, 8
_SHOWN, _CLICKED, _IGNORED = range(3)
_KINDS = {Shown: _SHOWN, Clicked: _CLICKED, Ignored: _IGNORED}

# `key` packs a user and a group (a value of `by`). Its ads are numbered from 1, and its events are sorted by time.
# `shown_at` is the clock value of its latest ad: `time_us`, or the session number if the count is per session.
_SLOT = np.dtype([("key", "i8"), ("shown_at", "i8"), ("shown", "i4"), ("count", "i4"), ("head", "i4"), ("tail", "i4")])
# Just after `at_us`, the ads up to number `reset_through` stop counting, and `delta` is added to the count.
_EVENT = np.dtype([("at_us", "i8"), ("next", "i4"), ("reset_through", "i4"), ("delta", "i4")], align=True)
_LATEST_ROW = np.dtype([("time_us", "i8"), ("session", "i4")])


class Counter:
    """One count. Each user and group has a slot, found by open addressing. Anonymous rows map to the unused slot 0."""

    def __init__(self, count: Count, session_gap_us: int, limit: int = 0) -> None:
        span = count.rest if isinstance(count, Ignored) else count.per
        self._span_us = 0 if span == "session" else parse_duration(span)
        self._kind, self._by, self._limit, self._gap_us = _KINDS[type(count)], count.by, limit, session_gap_us
        self._group_ids: dict[Any, int] = {None: 0}
        self._latest_rows = np.zeros(1, _LATEST_ROW)  # by user; identifies the slots whose session has ended
        self._slots, self._slot_count, self._index = np.zeros(1, _SLOT), 1, np.zeros(0, np.int32)
        self._pool = EventPool(_EVENT)

    def load_batch(self, batch: Batch, shown: BoolArray, clicked: BoolArray, stream: FaultyStream) -> Int32Array:
        """Bind the next batch. Return the array to which the READ step writes each row's count."""
        self._reserve(batch)
        slot_indices, counts = np.empty(len(batch), np.int32), np.zeros(len(batch), np.int32)
        groups = self._encode_groups(batch)
        self._slot_count = _assign_slots(self._index, self._slots, self._slot_count, batch.user, groups, slot_indices)
        clock = batch.time_us
        if not self._span_us:
            clock = batch.get_sessions().astype(np.int64)
            self._latest_rows = ensure_capacity(self._latest_rows, int(batch.user.max(initial=0)) + 1)
            _store_latest_rows(self._latest_rows, batch.user, batch.time_us, clock)
        self._arguments: tuple[Any, ...] = (
            *(self._kind, self._span_us, self._limit, self._slots, self._pool.events, self._pool.state),
            *(slot_indices, clock, batch.time_us, *stream, shown, clicked),
            *(counts, np.empty(len(batch), np.int32)),
        )
        return counts

    def process_rows(self, rows: IntArray, steps: int) -> None:
        """Apply `steps` to `rows`. Each user's rows must be in time order."""
        _process_rows(rows, steps, *self._arguments)

    def _encode_groups(self, batch: Batch) -> Int32Array:
        """Return an id for each row's value of `by`, consistent across batches. A missing value is 0."""
        if self._by is None:
            return np.zeros(len(batch), np.int32)
        column = batch.get_column(self._by)
        if pa.types.is_nested(column.type):
            raise InputError(f"by={self._by} names a column that holds lists. Use a column of scalar values.")
        encoded = pc.dictionary_encode(column)
        ids = [self._group_ids.setdefault(value, len(self._group_ids)) for value in encoded.dictionary.to_pylist()]
        null_code = len(ids)
        codes: NDArray[Any] = np.from_dlpack(pc.coalesce(encoded.indices.cast(pa.int32()), null_code))
        return np.array([*ids, 0], np.int32)[codes]

    def _reserve(self, batch: Batch) -> None:
        if self._slot_count + len(batch) > len(self._slots):
            now_us, used = int(batch.time_us[0]), self._slots[: self._slot_count]
            if self._span_us:
                live = used["shown_at"] > now_us - self._span_us
            else:
                latest = self._latest_rows[used["key"] >> 32]
                live = (used["shown_at"] == latest["session"]) & (now_us - latest["time_us"] <= self._gap_us)
            capacity = 3 * (int(np.count_nonzero(live)) + len(batch)) // 2 + 1
            self._slots = reserve_records(self._slots, self._slot_count, capacity)
            self._index = np.zeros(1 << (3 * len(self._slots) // 2).bit_length(), np.int32)
            self._slot_count = _compact(self._index, self._slots, live, self._pool.events, self._pool.state)
        self._pool.reserve(2 * len(batch))


@inline
def _find_bucket(index: Int32Array, slots: RecordArray, key: int) -> np.int64:
    """Return the bucket of `index` that refers to `key`, or the empty bucket where it belongs."""
    hashed = np.uint64(key ^ (key >> 29)) * np.uint64(0x9E3779B97F4A7C15)
    bucket = np.int64(hashed >> np.uint64(32)) & (len(index) - 1)
    while index[bucket] and slots[index[bucket]].key != key:
        bucket = (bucket + 1) & (len(index) - 1)
    return bucket


@kernel
def _assign_slots(
    index: Int32Array, slots: RecordArray, slot_count: int, user: Int32Array, group: Int32Array, out: Int32Array
) -> int:
    """Write each row's slot index to `out`, allocating slots for new keys. Return the new `slot_count`."""
    for row in range(len(user)):
        key = np.int64(user[row]) << 32 | group[row]
        bucket = _find_bucket(index, slots, key)
        if user[row] and not index[bucket]:
            index[bucket], slot = slot_count, slots[slot_count]
            slot.key, slot.shown_at, slot.head = key, -NEVER, 0
            slot_count += 1
        out[row] = index[bucket]
    return slot_count


@inline
def _reset_slot(slot: Any, events: RecordArray, pool: IntArray) -> None:
    if slot.head:
        free_events(events, pool, slot.head, slot.tail)
    slot.shown = slot.count = slot.head = 0


@kernel
def _compact(index: Int32Array, slots: RecordArray, live: BoolArray, events: RecordArray, pool: IntArray) -> int:
    """Move the `live` slots to the front, and insert them into the empty `index`. Return the new slot count."""
    slot_count = 1
    for old_index in range(1, len(live)):
        if not live[old_index]:
            _reset_slot(slots[old_index], events, pool)
            continue
        bucket = _find_bucket(index, slots, slots[old_index].key)
        index[bucket], slots[slot_count] = slot_count, slots[old_index]
        slot_count += 1
    return slot_count


@kernel
def _store_latest_rows(latest: RecordArray, user: Int32Array, time_us: IntArray, session: IntArray) -> None:
    for row in range(len(user)):
        latest[user[row]].time_us = time_us[row]
        latest[user[row]].session = session[row]


@inline
def _add_event(slot: Any, events: RecordArray, pool: IntArray, at_us: int, reset_through: int, delta: int) -> None:
    index = allocate_event(events, pool)
    event = events[index]
    event.at_us, event.reset_through, event.delta = at_us, reset_through, delta
    appends = slot.head != 0 and events[slot.tail].at_us <= at_us
    insert_event(slot, events, index, slot.tail if appends else 0)
    if not event.next:
        slot.tail = index


@kernel
def _process_rows(
    rows: IntArray,
    steps: int,
    kind: int,
    span_us: int,
    limit: int,
    slots: RecordArray,
    events: RecordArray,
    pool: IntArray,
    slot_indices: Int32Array,
    clock: IntArray,
    time_us: IntArray,
    faults: NDArray[np.uint8],
    delay_us: IntArray,
    shown: BoolArray,
    clicked: BoolArray,
    counts: Int32Array,
    ad_number: Int32Array,
) -> None:
    max_age = span_us - 1 if span_us else 0  # of an ad that still counts, in the units of `clock`
    for row in rows:
        if not slot_indices[row]:
            continue
        slot, now_us = slots[slot_indices[row]], time_us[row]
        if steps & READ:
            if slot.shown_at < clock[row] - max_age:
                _reset_slot(slot, events, pool)
            while slot.head and events[slot.head].at_us < now_us:
                index, event = slot.head, events[slot.head]
                slot.count = min(slot.count, slot.shown - event.reset_through) + event.delta
                slot.head = event.next
                free_events(events, pool, index, index)
            counts[row] = slot.count
        if steps & LIMIT:
            shown[row] = slot.count < limit
        if not shown[row] or faults[row] & MISSED_IMPRESSION:
            continue
        if steps & ADD:
            # The latest ad needs no event: when it stops counting, the slot is reset.
            if kind == _SHOWN and span_us and slot.shown:
                _add_event(slot, events, pool, slot.shown_at + span_us - 1, 0, -1)
            slot.shown_at = clock[row]
            slot.shown = ad_number[row] = slot.shown + 1
            slot.count += kind != _CLICKED
        is_false = faults[row] & FALSE_CLICK
        if steps & CLICK and kind != _SHOWN and (is_false or (clicked[row] and not faults[row] & MISSED_CLICK)):
            click_us = now_us if is_false else now_us + delay_us[row]
            last_us = now_us + span_us - 1 if span_us else NEVER  # the last time at which this ad counts
            if kind == _IGNORED:
                _add_event(slot, events, pool, click_us, ad_number[row], 0)
            elif click_us < last_us:
                _add_event(slot, events, pool, click_us, 0, 1)
                if span_us:
                    _add_event(slot, events, pool, last_us, 0, -1)
