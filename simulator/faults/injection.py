"""A fault's episodes in one run, and their effect on each impression and its click."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulator.durations import NEVER
from simulator.errors import InputError
from simulator.events import Batch, BoolArray, IntArray
from simulator.faults.specs import FaultSpec
from simulator.random import draw_uniform

MAX_EPISODES = 100_000

# One record for each row of a batch. The click fields apply only if the row has a click.
FaultEffect = NDArray[np.void]
_EFFECT = np.dtype(
    [
        ("capacity", "i8"),  # the impression is dropped if the join buffer already holds this many
        ("crash_us", "i8"),  # when the join buffer is next lost
        ("lag_us", "i8"),  # the additional delay before the click reaches the joiner
        ("skew_us", "i8"),  # the error in the click's timestamp
        ("click_lost", "?"),
        ("false_click", "?"),
    ],
    align=True,
)
NO_EFFECT: FaultEffect = np.array([(NEVER, NEVER, 0, 0, False, False)], _EFFECT)  # broadcasts to every row


@dataclass(frozen=True)
class Episodes:
    """The intervals in which one fault is active. Each includes its start and excludes its end."""

    fault: FaultSpec
    seed: int
    starts_us: IntArray
    ends_us: IntArray

    @classmethod
    def from_fault(cls, fault: FaultSpec, seed: int, first_us: int, scored_from_us: int, last_us: int) -> Episodes:
        """Generate episodes from `seed` and the schedule only. Those in the warm-up or after the log are omitted."""
        start_us, end_us = fault.schedule.resolve_span(first_us)
        mtbf_us, mttr_us = fault.schedule.mtbf_us, fault.schedule.mttr_us
        transitions_us = np.array([start_us, end_us])
        if mtbf_us is not None and mttr_us is not None:
            cycle_count = max(min(last_us, end_us) - start_us, 0) // (mtbf_us + mttr_us)
            if cycle_count > MAX_EPISODES:
                raise InputError(f"--fault {fault} would have over {MAX_EPISODES:,} episodes. Lengthen mtbf.")
            keys = np.arange(4 * cycle_count + 100, dtype=np.uint64)
            draws = draw_uniform(seed, f"episodes {mtbf_us} {mttr_us}", keys)
            lengths_us = np.ceil(-np.log(draws).reshape(-1, 2) * [mtbf_us, mttr_us])
            transitions_us = start_us + np.minimum(np.cumsum(lengths_us), NEVER // 2).astype(np.int64)
        starts_us, ends_us = transitions_us[::2], np.minimum(transitions_us[1::2], end_us)
        replayed_mask = (starts_us <= min(last_us, end_us)) & (ends_us > scored_from_us)
        return cls(fault, seed, np.maximum(starts_us[replayed_mask], scored_from_us), ends_us[replayed_mask])

    def find_first_overlap(self, from_us: IntArray, through_us: IntArray) -> IntArray:
        """Return the index of the first episode that overlaps each interval [`from_us`, `through_us`], or -1."""
        episode = self.ends_us.searchsorted(from_us, "right")
        return np.where(np.append(self.starts_us, NEVER)[episode] <= through_us, episode, -1)

    def get_impression_mask(self, batch: Batch) -> BoolArray:
        return self.find_first_overlap(batch.time_us, batch.time_us) >= 0

    def get_click_mask(self, batch: Batch) -> BoolArray:
        click_us = batch.time_us + batch.delay_us
        return self.find_first_overlap(click_us, click_us) >= 0

    def draw_sample_mask(self, batch: Batch, rate: float) -> BoolArray:
        """Select each row with probability `rate`. A higher rate selects a superset of the rows."""
        purpose = f"{self.fault.kind} {self.starts_us[0]}"
        return draw_uniform(self.seed, purpose, batch.key) < rate

    def find_next_start(self, batch: Batch) -> IntArray:
        starts_us = np.append(self.starts_us, NEVER)
        return starts_us[starts_us.searchsorted(batch.time_us, "right")]


def compute_fault_effect(faults: Sequence[Episodes], batch: Batch, window_us: int = 0) -> FaultEffect:
    """Return `NO_EFFECT` unless a fault is active before the batch's last click arrives or its last window closes."""
    effect = NO_EFFECT
    for episodes in faults:
        horizon_us = max(window_us, batch.delay_us.max())
        if episodes.find_first_overlap(batch.time_us[0], batch.time_us[-1] + horizon_us) >= 0:
            effect = NO_EFFECT.repeat(len(batch)) if effect is NO_EFFECT else effect
            episodes.fault.apply(effect, episodes, batch)
    return effect


# The bits of `FaultyStream.flags`.
MISSED_IMPRESSION, MISSED_CLICK, FALSE_CLICK = 1, 2, 4


class FaultyStream(NamedTuple):
    """The fault flags and the click delay of each row, as the feedback features and the counters receive them."""

    flags: NDArray[np.uint8]
    delay_us: IntArray

    @classmethod
    def create_fault_free(cls, batch: Batch) -> FaultyStream:
        return cls(np.zeros(len(batch), np.uint8), batch.delay_us)


def apply_stream_faults(faults: Sequence[Episodes], batch: Batch) -> FaultyStream | None:
    """Return `batch` as the feedback features receive it under the faults with scope=stream, or None if unaffected."""
    effect = compute_fault_effect([episodes for episodes in faults if episodes.fault.in_stream], batch)
    if effect is NO_EFFECT:
        return None
    missed_impression, false_click = effect["capacity"] == 0, effect["false_click"]
    missed_click = effect["click_lost"] | (batch.delay_us + effect["skew_us"] < 0)
    flags = MISSED_IMPRESSION * missed_impression + MISSED_CLICK * missed_click + FALSE_CLICK * false_click
    return FaultyStream(flags.astype(np.uint8), batch.delay_us + effect["lag_us"] + np.maximum(effect["skew_us"], 0))
