"""The number of ads that each user has ignored in the session under each arm, unaffected by injected faults.

Click arrival times are the same for all arms, so `SessionEventTracker` processes them once. Each arm adds one int16
counter per user.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.metrics.aggregates import LEVELS
from simulator.events import Batch, BoolArray, Columns, IntArray, ensure_capacity
from simulator.kernel import kernel

Levels = NDArray[np.uint8]

_LEVEL_BY_COUNT = (np.searchsorted(LEVELS, np.arange(LEVELS[-1] + 1), side="right") - 1).astype(np.uint8)
_MAX_COUNT = np.iinfo(np.int16).max
# `first_tied_row` indexes the batch in which the user last appeared.
_USER_STATE = np.dtype([("session", "i4"), ("first_tied_row", "u4")])


@dataclass(frozen=True)
class _PendingClicks(Columns):
    arrival_us: IntArray
    user: NDArray[np.int32]
    session: NDArray[np.int32]  # of the clicked ad


class SessionEvents(NamedTuple):
    """The session starts and clicks of one batch. Clicks are sorted by arrival time, and include pending ones."""

    starts_session: BoolArray
    first_tied_row: NDArray[np.uint32]  # the first row with the same user and `time_us`; such rows share one level
    clicked_rows: IntArray
    click_order: IntArray  # sorts the clicks pending from earlier batches, followed by those of `clicked_rows`
    click_user: NDArray[np.int32]
    arrival_row: IntArray  # for each click that arrives in this batch, the first row after its arrival
    in_session: BoolArray  # for each of those, whether its ad belongs to the user's latest session


class SessionEventTracker:
    def __init__(self) -> None:
        self._users = np.zeros(1, _USER_STATE)
        self._pending = _PendingClicks(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int32))

    def collect_events(self, batch: Batch, clicked: BoolArray) -> SessionEvents:
        """`clicked` marks every row that is clicked under any arm."""
        self._users = ensure_capacity(self._users, int(batch.user.max()) + 1)
        rows, session = np.flatnonzero(clicked), batch.get_sessions()
        new_clicks = _PendingClicks(batch.time_us[rows] + batch.delay_us[rows], batch.user[rows], session[rows])
        clicks = _PendingClicks.concat([self._pending, new_clicks])
        order = clicks.arrival_us.argsort()
        clicks = clicks[order]
        arrived_count = clicks.arrival_us.searchsorted(batch.time_us[-1])
        self._pending = clicks[arrived_count:]
        arrival_row = batch.time_us.searchsorted(clicks.arrival_us[:arrived_count], "right")
        starts_session, first_tied_row, in_session = _scan_rows(
            self._users, batch.user.view(np.uint32), session, batch.time_us, arrival_row, clicks.user, clicks.session
        )
        return SessionEvents(starts_session, first_tied_row, rows, order, clicks.user, arrival_row, in_session)


class IgnoredAdCounter:
    """The counts of one arm."""

    def __init__(self) -> None:
        self._counts = np.zeros(1, np.int16)
        self._pending_mask = np.zeros(0, np.bool_)  # for each pending click, whether it occurred under this arm

    def compute_levels(self, batch: Batch, events: SessionEvents, shown: BoolArray, clicked: BoolArray) -> Levels:
        """Return each row's level of ignored ads, before its own ad. It is undefined for anonymous rows."""
        self._counts = ensure_capacity(self._counts, int(batch.user.max()) + 1)
        rows, arrived_count = events.clicked_rows, len(events.arrival_row)
        occurred = np.concatenate([self._pending_mask, shown[rows] & clicked[rows]])[events.click_order]
        self._pending_mask = occurred[arrived_count:]
        counted = np.flatnonzero(occurred[:arrived_count] & events.in_session)
        user, clicks = batch.user.view(np.uint32), (events.arrival_row[counted], events.click_user[counted])
        return _compute_levels(self._counts, user, events.starts_session, events.first_tied_row, shown, *clicks)


# Indices are unsigned in the kernels, which avoids Numba's check for negative indices.
@kernel
def _scan_rows(
    users: NDArray[np.void],
    user: NDArray[np.uint32],
    session: NDArray[np.int32],
    time_us: IntArray,
    arrival_row: IntArray,
    click_user: NDArray[np.int32],
    click_session: NDArray[np.int32],
) -> tuple[BoolArray, NDArray[np.uint32], BoolArray]:
    starts_session, first_tied_row = np.empty(len(user), np.bool_), np.empty(len(user), np.uint32)
    in_session = np.empty(len(arrival_row), np.bool_)
    start = instant_start = np.uint64(0)
    for click in range(len(arrival_row) + 1):
        stop = np.uint64(arrival_row[click] if click < len(arrival_row) else len(user))
        for row in range(start, stop):
            state = users[user[row]]
            starts_session[row] = session[row] != state.session
            state.session = session[row]
            if time_us[row] != time_us[instant_start]:
                instant_start = np.uint64(row)
            # Comparing the users rejects an index that is left from an earlier batch.
            if not (instant_start <= state.first_tied_row < row and user[state.first_tied_row] == user[row]):
                state.first_tied_row = row
            first_tied_row[row] = state.first_tied_row
        if click < len(arrival_row):
            in_session[click] = users[click_user[click]].session == click_session[click]
        start = stop
    return starts_session, first_tied_row, in_session


@kernel
def _compute_levels(
    counts: NDArray[np.int16],
    user: NDArray[np.uint32],
    starts_session: BoolArray,
    first_tied_row: NDArray[np.uint32],
    shown: BoolArray,
    arrival_row: IntArray,
    click_user: NDArray[np.int32],
) -> Levels:
    levels = np.empty(len(user), np.uint8)
    start = np.uint64(0)
    for click in range(len(arrival_row) + 1):
        stop = np.uint64(arrival_row[click] if click < len(arrival_row) else len(user))
        for row in range(start, stop):
            count = counts[user[row]] * (not starts_session[row])
            counts[user[row]] = min(count + shown[row], _MAX_COUNT)
            levels[row] = _LEVEL_BY_COUNT[min(np.uint64(count), np.uint64(len(_LEVEL_BY_COUNT) - 1))]
            levels[row] = levels[first_tied_row[row]]
        if click < len(arrival_row):
            counts[click_user[click]] -= 1
        start = stop
    return levels
