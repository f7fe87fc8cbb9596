"""The click model: fatigue from ignored ads, recovery over time, click bursts, and fatigue with an ad type."""

from collections import namedtuple
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulator.durations import MINUTE, SECOND, parse_duration
from simulator.events import Batch, BoolArray, Columns, FloatArray, IntArray
from simulator.kernel import kernel
from simulator.users.world import World

# Yang (2017) found most repeat clicks within a minute, and fewer clicks after a dwell above 30 s.
_BURST_US = MINUTE
_MAX_BURST_DWELL_US = 30 * SECOND
_ATTENTION_HALF_LIFE_US = 3 * MINUTE
ADVERTISER_COUNT = 40

_USER_STATE = np.dtype([("seen_us", "i8"), ("burst_us", "i8"), ("satiation", "f4"), ("clicked_type", "i8")])
# The start of the user's latest session, its total delay from clicks, and the start of the session that a click ended.
_SESSION_STATE = np.dtype([("start_us", "i8"), ("lag_us", "i8"), ("ended_us", "i8")])


@dataclass(frozen=True)
class Offers(Columns):
    """Opportunities in time order, with every value that is independent of the decision to show them."""

    time_us: IntArray
    session_start_us: IntArray
    user: IntArray
    ad_type: IntArray
    advertiser: IntArray
    odds: FloatArray  # of a click by a user with no fatigue
    ctr_factor: FloatArray  # a factor on the probability
    click_draw: FloatArray  # a shown ad is clicked if this is below its probability
    delay_us: IntArray
    dwell_us: IntArray


# Numba accepts a named tuple of arrays, but not a dataclass.
_OfferArrays: Any = namedtuple("_OfferArrays", [field.name for field in fields(Offers)])  # type: ignore[misc]


class _ModelState(NamedTuple):
    users: NDArray[np.void]
    ignored_counts: NDArray[np.float32]  # exponentially decayed; per user, or per user and advertiser
    fatigue: float
    is_sudden: bool
    patience: float
    recovery_us: int
    bursts: float
    type_fatigue: float
    attention_fade: float


class _ClickEffects(NamedTuple):
    """How a click on each offer would interrupt its session."""

    sessions: NDArray[np.void]
    ends_session: BoolArray
    pause_us: IntArray
    time_us: IntArray  # output: the actual time of each offer


class ClickModel:
    """The state of every user under one arm."""

    def __init__(self, world: World, user_count: int) -> None:
        group_count = ADVERTISER_COUNT if world.fatigue_form == "campaign" else 1
        self._state = _ModelState(
            users=np.zeros(user_count, _USER_STATE),
            ignored_counts=np.zeros((user_count, group_count), np.float32),
            fatigue=world.fatigue,
            is_sudden=world.fatigue_form == "sudden",
            patience=world.patience,
            recovery_us=parse_duration(world.recovery),
            bursts=world.bursts,
            type_fatigue=world.type_fatigue,
            attention_fade=world.attention_fade,
        )

    def simulate_rows(
        self, offers: Offers, rows: IntArray, shown: BoolArray, effects: _ClickEffects | None = None
    ) -> FloatArray:
        """Return the probability that each of `rows` is clicked if shown. Shown rows update their user's state."""
        return _simulate_rows(self._state, _OfferArrays(**vars(offers)), rows, shown, effects)

    def simulate_all_shown(self, offers: Offers, effects: _ClickEffects | None = None) -> FloatArray:
        return self.simulate_rows(offers, np.arange(len(offers)), np.ones(len(offers), np.bool_), effects)


class InterruptionModel(ClickModel):
    """Users who are shown every ad, and whose clicks end or delay the rest of their session."""

    def __init__(self, world: World, user_count: int) -> None:
        super().__init__(world, user_count)
        self._sessions = np.zeros(user_count, _SESSION_STATE)
        self._end_probability, self._pause_us = world.click_ends_session, parse_duration(world.click_pause)

    def simulate_times(self, offers: Offers, rng: np.random.Generator) -> IntArray:
        """Return the actual time of each offer, or -1 if its session has ended. Each user's offers keep their order."""
        ends_session = rng.random(len(offers)) < self._end_probability
        pause_us = rng.exponential(self._pause_us, len(offers)).astype(np.int64)
        effects = _ClickEffects(self._sessions, ends_session, pause_us, np.full(len(offers), -1))
        self.simulate_all_shown(offers, effects)
        return effects.time_us


class ReactiveUsers:
    """The `UserModel` of one arm, for a log whose rows are `offers`."""

    def __init__(self, world: World, user_count: int, offers: Offers) -> None:
        self._model, self._offers = ClickModel(world, user_count), offers

    def simulate_clicks(self, batch: Batch, rows: IntArray, shown: BoolArray) -> BoolArray:
        rows = batch.row[rows]
        return self._offers.click_draw[rows] < self._model.simulate_rows(self._offers, rows, shown)


@kernel
def _simulate_rows(
    model: _ModelState, offers: Any, rows: IntArray, shown: BoolArray, effects: _ClickEffects | None
) -> FloatArray:
    probability = np.zeros(len(rows))
    for index in range(len(rows)):
        row = rows[index]
        user, now_us, session_start_us = offers.user[row], offers.time_us[row], offers.session_start_us[row]
        state = model.users[user]
        if effects is not None:
            session = effects.sessions[user]
            if session_start_us == session.ended_us:
                continue
            if session_start_us > session.start_us:
                session.start_us, session.lag_us = session_start_us, max(state.seen_us + 1 - now_us, 0)
            effects.time_us[row] = now_us = now_us + session.lag_us

        decay = np.exp2((state.seen_us - now_us) / model.recovery_us)
        for column in range(model.ignored_counts.shape[1]):
            model.ignored_counts[user, column] *= decay
        state.satiation *= decay
        state.seen_us = now_us

        group = min(offers.advertiser[row], model.ignored_counts.shape[1] - 1)
        ignored = model.ignored_counts[user, group]
        if model.is_sudden:
            fatigue_level = np.float64(ignored + 0.5 >= model.patience)
        else:
            fatigue_level = 1 - np.exp2(-ignored / model.patience)
        odds = offers.odds[row] * (1 - model.fatigue * fatigue_level)
        if offers.ad_type[row] == state.clicked_type:
            odds *= 1 - model.type_fatigue * state.satiation
        if 0 < now_us - state.burst_us < 20 * _BURST_US:
            odds *= 1 + model.bursts * np.exp((state.burst_us - now_us) / _BURST_US)
        if model.attention_fade:
            odds *= 1 - model.attention_fade * (1 - np.exp2((session_start_us - now_us) / _ATTENTION_HALF_LIFE_US))
        probability[index] = min(offers.ctr_factor[row] * odds / (1 + odds), 1.0)

        if shown[index] and offers.click_draw[row] < probability[index]:
            state.satiation, state.clicked_type = 1.0, offers.ad_type[row]
            state.burst_us = now_us + offers.delay_us[row] if offers.dwell_us[row] <= _MAX_BURST_DWELL_US else 0
            if effects is not None:
                session.lag_us += effects.pause_us[row]
                session.ended_us = session_start_us if effects.ends_session[row] else session.ended_us
        elif shown[index]:
            model.ignored_counts[user, group] += 1
    return probability
