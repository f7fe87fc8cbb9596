"""Each user's ads in time order, and their exposure.

An ad's *exposure* is the number of ads that its user ignored at earlier timestamps, each decayed with a half-life.
A *visit* is a sequence of one user's ads with no gap above `_MAX_VISIT_GAP_US`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.metrics.fatigue.sample import SampledRows
from simulator.durations import MINUTE, SECOND
from simulator.events import BoolArray, FloatArray, IntArray
from simulator.kernel import inline, kernel

_HALF_LIFE_COUNT = 9
HALF_LIVES_US = 450 * SECOND * 2 ** np.arange(_HALF_LIFE_COUNT)
MAX_POSITIONS = 30
_MAX_VISIT_GAP_US = 15 * MINUTE  # attention resets after a longer gap, which a visit would mistake for recovery

Exposure = NDArray[np.float32]  # shape (half-lives, rows)


class Visits(NamedTuple):
    """The informative visits: those with a click, and at least two timestamps before their last.

    The last timestamp is excluded, since a click may have ended the visit. Exposure and elapsed time are given as
    observed at each click, and for every row in an outcome-independent form that does not depend on the visit's clicks.
    """

    starts: IntArray
    rows: IntArray  # indices into the sample
    independent_exposure: Exposure
    imputed_elapsed_us: FloatArray
    click_exposure: Exposure
    click_elapsed_us: FloatArray


class UserHistories:
    """The rows of the sampled users who ever clicked, by user and then time. Other users need no adjustment."""

    def __init__(self, rows: SampledRows) -> None:
        order = np.sort(rows.user.astype(np.int64) << 32 | np.arange(len(rows))) & 0xFFFFFFFF
        gap_us, keep_mask, self.by_position, (gap_count, tie_count, total_us) = _scan_histories(
            rows.user[order], rows.session[order], rows.time_us[order], rows.clicked[order]
        )
        self.tied_share, self.mean_gap_us = tie_count / max(gap_count + tie_count, 1), total_us / max(gap_count, 1)
        self.order = order[keep_mask]  # each row's index in the sample
        self.clicked, self._gap_us = rows.clicked[self.order], gap_us[keep_mask]
        self._decay = np.exp2(self._gap_us / -HALF_LIVES_US[-1])
        self._has_coarse_times = gap_us.min(where=gap_us > 0, initial=np.inf) >= MINUTE

    def compute_exposure(self, selected_mask: BoolArray, shown: BoolArray | bool = True) -> Exposure:
        """Return the exposure of the rows in `selected_mask`, if only the ads in `shown` had been shown."""
        ignored = ~self.clicked & shown
        exposure = _compute_exposure(self._gap_us, self._decay, ignored, selected_mask)
        if self._has_coarse_times:
            exposure += _compute_tie_exposure(self._gap_us, ignored)[selected_mask]
        return exposure

    def extract_visits(self) -> Visits:
        firsts, lasts, stops = _find_informative_visits(self._gap_us, self.clicked).T.copy()
        starts = np.append(0, np.cumsum(lasts - firsts))
        rows = np.arange(starts[-1]) + (firsts - starts[:-1]).repeat(lasts - firsts)
        first_mask, click_mask = np.zeros((2, len(self.clicked)), np.bool_)
        first_mask[firsts], click_mask[rows] = True, self.clicked[rows]
        initial = _compute_exposure(self._gap_us, self._decay, ~self.clicked, first_mask)
        gap_us, imputed_elapsed_us, elapsed_us = _impute_times(firsts, lasts, stops, self._gap_us, self.clicked)
        exposure = _impute_exposure(starts, initial, gap_us, np.exp2(gap_us / -HALF_LIVES_US[-1]))
        if self._has_coarse_times:
            exposure += _compute_tie_exposure(self._gap_us, np.ones_like(click_mask))[rows]
        click_exposure, click_elapsed_us = self.compute_exposure(click_mask), elapsed_us[self.clicked[rows]]
        return Visits(starts, self.order[rows], exposure, imputed_elapsed_us, click_exposure, click_elapsed_us)


def _compute_tie_exposure(gap_us: FloatArray, counted_mask: BoolArray) -> NDArray[np.float32]:
    """With coarse times, ads with equal timestamps have an unknown order. On average half of the others are earlier."""
    timestamp_index = np.cumsum(gap_us > 0)
    return ((np.bincount(timestamp_index, counted_mask)[timestamp_index] - counted_mask) / 2).astype(np.float32)


@kernel
def _scan_histories(
    user: NDArray[np.int32], session: NDArray[np.int32], time_us: IntArray, clicked: BoolArray
) -> tuple[FloatArray, BoolArray, IntArray, tuple[int, int, float]]:
    """Return each row's gap since its user's last ad, and whether that user ever clicks; the rows and clicks by
    position in the session; and, within sessions, the number of gaps, the number of ties, and the sum of the gaps.
    """
    gap_us, keep_mask = np.full(len(user), np.inf), np.zeros(len(user), np.bool_)
    by_position = np.zeros((MAX_POSITIONS + 1, 2), np.int64)
    gap_count, tie_count, total_us, user_start, session_start, position = 0, 0, 0.0, 0, 0, 0
    for row in range(len(user)):
        if row and user[row] == user[row - 1]:
            gap_us[row], keep_mask[row] = time_us[row] - time_us[row - 1], keep_mask[row - 1]
        else:
            user_start = row
        if clicked[row] and not keep_mask[row]:
            keep_mask[user_start : row + 1] = True
        if row == user_start or session[row] != session[row - 1]:
            session_start, position = row, 0
        elif gap_us[row]:
            gap_count += 1
            total_us += gap_us[row]
            position = min(row - session_start, MAX_POSITIONS)
        else:
            tie_count += 1
        by_position[position, 0] += 1
        by_position[position, 1] += clicked[row]
    return gap_us, keep_mask, by_position, (gap_count, tie_count, total_us)


@kernel
def _find_informative_visits(gap_us: FloatArray, clicked: BoolArray) -> IntArray:
    """Return, for each visit, its first row, the first row of its last timestamp, and the row after its end."""
    visits, count, first = np.empty((clicked.sum(), 3), np.int64), 0, 0
    while first < len(gap_us):
        last, stop, timestamp_count = first, first + 1, 1
        while stop < len(gap_us) and gap_us[stop] <= _MAX_VISIT_GAP_US:
            if gap_us[stop]:
                last, timestamp_count = stop, timestamp_count + 1
            stop += 1
        if timestamp_count > 2 and clicked[first:last].any():
            visits[count, 0], visits[count, 1], visits[count, 2] = first, last, stop
            count += 1
        first = stop
    return visits[:count]


@kernel
def _impute_times(
    firsts: IntArray, lasts: IntArray, stops: IntArray, gap_us: FloatArray, clicked: BoolArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return, for the rows of the visits, the imputed gap before each, and the imputed and real elapsed time.

    A click may delay the next ad, so the gap after it is imputed from a gap that followed no click. Donor gaps are
    taken from the visit's end, since its last gap is unused: a repeated gap would reveal the click.
    """
    imputed_gap_us, imputed_elapsed_us, elapsed_us = np.zeros((3, (lasts - firsts).sum()))
    donor_gaps_us, after_click, index = np.full(len(gap_us), 30.0 * SECOND), clicked.copy(), 0
    for visit in range(len(firsts)):
        donor_count, imputed_count = 0, 0
        for row in range(firsts[visit] + 1, stops[visit]):
            if not gap_us[row]:
                after_click[row] |= after_click[row - 1]
            elif not after_click[row - 1]:
                donor_gaps_us[donor_count] = gap_us[row]
                donor_count += 1
        index += 1
        for row in range(firsts[visit] + 1, lasts[visit]):
            imputed_gap_us[index] = gap_us[row]
            if gap_us[row] and after_click[row - 1]:
                imputed_count += 1
                imputed_gap_us[index] = donor_gaps_us[-imputed_count % max(donor_count, 1)]
            imputed_elapsed_us[index] = imputed_elapsed_us[index - 1] + imputed_gap_us[index]
            elapsed_us[index] = elapsed_us[index - 1] + gap_us[row]
            index += 1
    return imputed_gap_us, imputed_elapsed_us, elapsed_us


@inline
def _decay_levels(levels: FloatArray, added: int, decay: float) -> None:
    """`decay` is the factor for the longest half-life. Each shorter half-life squares it."""
    for half_life in range(_HALF_LIFE_COUNT - 1, -1, -1):
        levels[half_life] = (levels[half_life] + added) * decay
        decay = decay * decay if decay > 1e-6 else 0.0


@kernel
def _compute_exposure(gap_us: FloatArray, decay: FloatArray, ignored: BoolArray, selected_mask: BoolArray) -> Exposure:
    exposure = np.empty((_HALF_LIFE_COUNT, selected_mask.sum()), np.float32)
    levels, tied_count, index = np.zeros(_HALF_LIFE_COUNT), 0, 0
    for row in range(len(gap_us)):
        if gap_us[row]:
            _decay_levels(levels, tied_count, decay[row])
            tied_count = 0
        tied_count += ignored[row]
        if selected_mask[row]:
            for half_life in range(_HALF_LIFE_COUNT):
                exposure[half_life, index] = levels[half_life]
            index += 1
    return exposure


@kernel
def _impute_exposure(starts: IntArray, initial: Exposure, gap_us: FloatArray, decay: FloatArray) -> Exposure:
    """Start each visit from `initial`, and count all of its ads as ignored, even if clicked."""
    exposure, levels = np.empty((_HALF_LIFE_COUNT, len(gap_us)), np.float32), np.zeros(_HALF_LIFE_COUNT)
    for visit in range(len(starts) - 1):
        tied_count = 0
        for half_life in range(_HALF_LIFE_COUNT):
            levels[half_life] = initial[half_life, visit]
        for row in range(starts[visit], starts[visit + 1]):
            if gap_us[row]:
                _decay_levels(levels, tied_count, decay[row])
                tied_count = 0
            tied_count += 1
            for half_life in range(_HALF_LIFE_COUNT):
                exposure[half_life, row] = levels[half_life]
    return exposure
