"""The feedback features: each user's past impressions and clicks, as known at the time of each opportunity.

To add one, list its name in `_SESSION_FEATURES` or `_HISTORY_FEATURES`, and assign it in the matching `_write_*`
function. Models, policies and results read the names from `FEEDBACK_FEATURES`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulator.events import Batch, BoolArray, HashArray, Int32Array, IntArray, RecordArray, ensure_capacity
from simulator.faults.injection import FALSE_CLICK, MISSED_CLICK, MISSED_IMPRESSION, FaultyStream
from simulator.kernel import inline, kernel, specialize_kernel
from simulator.models.contract import Values
from simulator.serving.event_pool import EventPool, allocate_event, free_events, insert_event

_SESSION_FEATURES = (
    "session_ignored",
    "session_shown",
    "session_clicks",
    "ignored_in_a_row",
    "seconds_since_click",
    "last_dwell_seconds",
    "type_clicks",
    "types_clicked",
)
_HISTORY_FEATURES = (
    "user_shown",
    "user_clicks",
    "user_click_rate",
    "user_recent_click_rate",
    "user_ignored_in_a_row",
    "user_seconds_since_click",
    "user_seconds_since_shown",
)
FEEDBACK_FEATURES = _SESSION_FEATURES + _HISTORY_FEATURES
# For each value of `--feedback`, the number of leading features that the model receives.
FEEDBACK_WIDTH = frozendict({None: 0, "session": len(_SESSION_FEATURES), "all": len(FEEDBACK_FEATURES)})


@inline
def _write_session_features(out: Any, user: Any, now_us: int, ad_type: np.uint32) -> None:
    out.session_ignored = user.shown - user.session_offset - user.session_clicks
    out.session_shown = user.shown - user.session_offset
    out.session_clicks = user.session_clicks
    out.ignored_in_a_row = user.shown - max(user.session_offset, user.clicked_ad)
    out.seconds_since_click = (now_us - user.session_click_us) / 1e6 if user.session_clicks else np.nan
    out.last_dwell_seconds = user.dwell_seconds if user.has_dwell else np.nan
    out.type_clicks = _count_type_clicks(user, ad_type)
    out.types_clicked = user.types_clicked


@inline
def _write_history_features(out: Any, user: Any, now_us: int) -> None:
    out.user_shown = user.shown
    out.user_clicks = user.clicks
    out.user_click_rate = user.clicks / (user.shown + 1) if user.shown else np.nan
    out.user_recent_click_rate = user.recent_clicks / (user.recent_shown + 1) if user.shown else np.nan
    out.user_ignored_in_a_row = user.shown - user.clicked_ad
    out.user_seconds_since_click = (now_us - user.click_us) / 1e6 if user.clicks else np.nan
    out.user_seconds_since_shown = (now_us - user.shown_us) / 1e6 if user.shown else np.nan


OBSERVE, COMMIT = 1, 2

_WIDTH = len(FEEDBACK_FEATURES)
_FEATURES = np.dtype([(name, "f4") for name in FEEDBACK_FEATURES])
_DECAY = 0.9  # the decay of the recent click rate with each ad shown
_RECENT_TYPES = 4  # how many of a session's latest clicks have their ad type stored

# Ads are numbered from 1 for each user.
_USER = np.dtype(
    [
        ("shown_us", "i8"),
        ("click_us", "i8"),
        ("session_click_us", "i8"),
        ("session", "i4"),
        ("shown", "i4"),
        ("session_offset", "i4"),  # the number of ads shown before this session
        ("clicks", "i4"),
        ("session_clicks", "i4"),
        ("clicked_ad", "i4"),
        ("head", "i4"),  # of the event list: clicks that have not arrived, and dwells that have not ended
        ("recent_clicks", "f4"),
        ("recent_shown", "f4"),
        ("dwell_seconds", "f4"),
        ("has_dwell", "i2"),
        ("types_clicked", "i2"),
        ("types", "u4", (_RECENT_TYPES,)),
    ]
)
# The arrival of a click or, once `ended` is set, the end of its dwell.
_EVENT = np.dtype([("at_us", "i8"), ("dwell_us", "i8"), ("next", "i4"), ("ad", "i4"), ("type", "u4"), ("ended", "i4")])


class FeedbackState:
    """The per-user state from which the feedback features are computed."""

    def __init__(self, has_dwell: bool, user_count: int = 0) -> None:
        self._has_dwell = has_dwell
        self._users, self._pool = np.zeros(1 + user_count, _USER), EventPool(_EVENT)
        self._preview_users, self._preview_pool = np.zeros(0, _USER), EventPool(_EVENT)

    def load_batch(
        self, batch: Batch, shown: BoolArray, clicked: BoolArray, values: Values, stream: FaultyStream | None = None
    ) -> None:
        """Bind the next batch. OBSERVE writes the last columns of `values`; COMMIT reads `shown` and `clicked`."""
        self._users = ensure_capacity(self._users, int(batch.user.max(initial=0)) + 1)
        self._pool.reserve(len(batch))
        self._state_arrays = self._users, self._pool.events, self._pool.state
        self._user_ids = batch.user
        stream = stream or FaultyStream.create_fault_free(batch)
        self._arguments: tuple[Any, ...] = (
            *(self._has_dwell, batch.user, batch.get_sessions(), batch.time_us, batch.dwell_us, batch.ad_type),
            *(*stream, shown, clicked, values),
        )
        self._kernel = specialize_kernel(_process_rows, np.arange(0), 0, *self._state_arrays, *self._arguments)

    def process_rows(self, rows: IntArray, steps: int) -> None:
        """OBSERVE the features of `rows`, COMMIT their decisions, or both. Each user's rows must be in time order."""
        self._kernel(rows, steps, *self._state_arrays, *self._arguments)

    def preview_rows(self, rows: IntArray) -> None:
        """Write the features that `rows` would have with the current `shown`, without changing any user's state."""
        users = self._preview_users = ensure_capacity(self._preview_users, len(self._users))
        pool = self._preview_pool
        pool.copy_from(self._pool, rows, self._user_ids, self._users, users)
        self._kernel(rows, OBSERVE | COMMIT, users, pool.events, pool.state, *self._arguments)

    def replay_batch(
        self, batch: Batch, shown: BoolArray, clicked: BoolArray, values: Values, stream: FaultyStream | None = None
    ) -> None:
        """Observe and commit every row of a batch whose decisions are already made."""
        self.load_batch(batch, shown, clicked, values, stream)
        self.process_rows(np.arange(len(batch)), OBSERVE | COMMIT)


def compute_initial_features() -> dict[str, float]:
    """Return the features of a new user."""
    return dict(zip(FEEDBACK_FEATURES, _compute_initial_values(np.zeros(1, _USER)).tolist(), strict=True))


@kernel
def _compute_initial_values(users: RecordArray) -> Values:
    values = np.empty(_WIDTH, np.float32)
    _write_session_features(values.view(_FEATURES)[0], users[0], 0, np.uint32(0))
    _write_history_features(values.view(_FEATURES)[0], users[0], 0)
    return values


@inline
def _apply_click(user: Any, click: Any, now_us: int, has_dwell: bool) -> None:
    """Update `user` for a click that has arrived, or for a dwell that has ended."""
    in_session = click.ad > user.session_offset
    if in_session and (click.ended or not has_dwell):
        user.dwell_seconds = (click.dwell_us if has_dwell else now_us - click.at_us) / 1e6
        user.has_dwell = 1
    if click.ended:
        return
    user.clicks += 1
    user.click_us = click.at_us
    user.clicked_ad = max(user.clicked_ad, click.ad)
    user.recent_clicks += _DECAY ** np.float64(user.shown - click.ad)
    if in_session:
        user.session_click_us = click.at_us
        user.types_clicked += click.type != 0 and _count_type_clicks(user, click.type) == 0
        user.types[user.session_clicks % _RECENT_TYPES] = click.type
        user.session_clicks += 1


@inline
def _count_type_clicks(user: Any, ad_type: np.uint32) -> int:
    clicks = 0
    for slot in range(_RECENT_TYPES):
        clicks += user.types[slot] == ad_type
    return clicks if ad_type else 0


@kernel
def _process_rows(
    rows: IntArray,
    steps: int,
    users: RecordArray,
    events: RecordArray,
    pool: IntArray,
    has_dwell: bool,
    user_ids: Int32Array,
    session: Int32Array,
    time_us: IntArray,
    dwell_us: IntArray,
    ad_type: HashArray,
    faults: NDArray[np.uint8],
    delay_us: IntArray,
    shown: BoolArray,
    clicked: BoolArray,
    values: Values,
) -> None:
    features, offset = np.empty(_WIDTH, np.float32), values.shape[1] - _WIDTH
    record = features.view(_FEATURES)[0]
    start = 0
    while start < len(rows):
        # Compute the features of all rows with equal `time_us` before updating the user state.
        now_us = time_us[rows[start]]
        stop = start + 1
        while stop < len(rows) and time_us[rows[stop]] == now_us:
            stop += 1

        for i in range(start, stop if steps & OBSERVE else start):
            row = rows[i]
            if user_ids[row] == 0:
                for column in range(_WIDTH):
                    values[row, offset + column] = np.nan
                continue
            user = users[user_ids[row]]
            while user.head and events[user.head].at_us < now_us:
                index = user.head
                click = events[index]
                user.head = click.next
                _apply_click(user, click, now_us, has_dwell)
                if has_dwell and not click.ended and click.dwell_us >= 0:
                    click.at_us += click.dwell_us
                    click.ended = 1
                    insert_event(user, events, index, 0)
                else:
                    free_events(events, pool, index, index)
            if session[row] != user.session:
                user.session = session[row]
                user.session_offset = user.shown
                user.session_clicks = user.has_dwell = user.types_clicked = 0
                for slot in range(_RECENT_TYPES):
                    user.types[slot] = 0
            _write_session_features(record, user, now_us, np.uint32(ad_type[row]))
            _write_history_features(record, user, now_us)
            for column in range(_WIDTH):
                values[np.uint64(row), np.uint64(offset + column)] = features[column]

        for i in range(start, stop if steps & COMMIT else start):
            row = rows[i]
            if user_ids[row] == 0 or not shown[row] or faults[row] & MISSED_IMPRESSION:
                continue
            user = users[user_ids[row]]
            user.shown += 1
            user.shown_us = now_us
            user.recent_clicks *= _DECAY
            user.recent_shown = user.recent_shown * _DECAY + 1
            is_false = faults[row] & FALSE_CLICK
            if is_false or (clicked[row] and not faults[row] & MISSED_CLICK):
                index = allocate_event(events, pool)
                click = events[index]
                click.at_us = now_us if is_false else now_us + delay_us[row]
                click.dwell_us = -1 if is_false else dwell_us[row]
                click.ad = user.shown
                click.type = np.uint32(ad_type[row])
                click.ended = 0
                insert_event(user, events, index, 0)
        start = stop
