"""The running sums behind `MetricAggregates`. Rows are added sequentially, so batch boundaries change no result.

A row is added to several *cells*: its user's bucket, its time span, and its bucket within each of its segments.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replay.metrics.aggregates import (
    BUCKET_COUNT,
    CLICKS,
    DELAYS_US,
    GROUP_COUNT,
    LABELS,
    LEVELS,
    LOSS,
    REACHED,
    REVENUE,
    ROWS,
    SCORE,
    SHOWN,
    USERS,
    compute_buckets,
)
from replay.metrics.ignored import Levels
from simulator.durations import DAY, HOUR, MINUTE, SECOND
from simulator.events import Batch, BoolArray, FloatArray, IntArray, ServingResult, ensure_capacity
from simulator.kernel import kernel

Cells = NDArray[np.uint32]  # shape (axes, rows); the axes are the bucket, the time span and each segment column

_MAX_SPANS = 200
_ROUND_SPANS_US = (
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7)),
)

# A score's bin is the leading bits of its odds: 256 bins per doubling, from 2**-24 to 2**12.
_BIN_SHIFT, _FIRST_BIN, _BIN_COUNT = 52 - 8, (1023 - 24) << 8, 36 << 8
_BINS_PER_KNOT = 64
_SCORE_EPSILON = 1e-15  # keeps the loss of a score of 0 or 1 finite


class CellLayout:
    """Assigns indices to the cells of one pass. `segment_counts` has the number of segments of each column."""

    def __init__(self, start_us: int, end_us: int, segment_counts: Sequence[int]) -> None:
        min_span_us = max(end_us - start_us, 0) // (_MAX_SPANS - 2)
        self.span_us = next((span for span in _ROUND_SPANS_US if span > min_span_us), (min_span_us // DAY + 1) * DAY)
        self.start_us = start_us - start_us % self.span_us
        self._span_starts_us = np.arange(self.start_us, max(start_us, end_us) + 1, self.span_us)
        self._column_starts = BUCKET_COUNT + len(self._span_starts_us) + BUCKET_COUNT * np.cumsum([0, *segment_counts])
        self.cell_count = int(self._column_starts[-1])
        self._first_us, self._last_us, self._timestamp_count = end_us, end_us, 0

    def assign_cells(self, batch: Batch, segments: Sequence[NDArray[np.int32]]) -> Cells:
        """Return the cells of the rows of `batch`. Batches must arrive in time order."""
        self._first_us = min(self._first_us, int(batch.time_us[0]))
        self._timestamp_count += 1 + int(np.count_nonzero(batch.time_us[1:] > batch.time_us[:-1]))
        cells = np.empty((2 + len(segments), len(batch)), np.uint32)
        cells[0] = compute_buckets(batch.cluster)
        rows_per_span = np.diff(batch.time_us.searchsorted(self._span_starts_us), append=len(batch))
        cells[1] = np.arange(BUCKET_COUNT, self._column_starts[0], dtype=np.uint32).repeat(rows_per_span)
        for column, indices in enumerate(segments):
            cells[2 + column] = self._column_starts[column] + indices * BUCKET_COUNT + cells[0]
        return cells

    def split_table(self, by_cell: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the rows of `by_cell` by bucket, by span, and by segment and bucket."""
        by_bucket, by_span, by_segment = np.split(by_cell, [BUCKET_COUNT, self._column_starts[0]])
        return by_bucket, by_span, by_segment.reshape(-1, BUCKET_COUNT, by_cell.shape[1])

    @property
    def day_count(self) -> float:
        """The last timestamp counts for the mean interval between timestamps, so that 7 dates make 7 days, not 6."""
        return (self._last_us - self._first_us) / DAY * self._timestamp_count / max(self._timestamp_count - 1, 1)


class ScoreSums:
    """The sums that depend only on scores and labels. Arms that differ only in delivery share them."""

    def __init__(self, cell_count: int) -> None:
        self.by_cell = np.zeros((cell_count, LOSS + 1))  # SHOWN to REACHED stay 0
        self.by_score = np.zeros((_BIN_COUNT, 3))
        self.by_knot = np.zeros((GROUP_COUNT, 2, _BIN_COUNT // _BINS_PER_KNOT + 1), np.uint32)
        self.by_logged_level = np.zeros((GROUP_COUNT, 2, len(LEVELS)), np.int64)
        self.offered_mask = np.zeros(1, np.bool_)  # by user

    def add_batch(self, batch: Batch, cells: Cells, served: ServingResult, logged: Levels) -> None:
        self.offered_mask = ensure_capacity(self.offered_mask, int(batch.user.max()) + 1)
        tables = self.by_cell, self.by_score, self.by_knot, self.by_logged_level, self.offered_mask
        likelihood, bins = _compute_likelihoods_and_bins(served.score, served.clicked)
        rows = served.score, served.clicked, np.log(likelihood, out=likelihood), bins, logged
        _add_scores(cells, batch.user.view(np.uint32), *rows, *tables)


class DeliverySums:
    """The sums over the ads that one arm showed."""

    def __init__(self, cell_count: int, *, pricing: str, has_value: bool) -> None:
        self.pricing, self.has_value = pricing, has_value
        self.by_cell = np.zeros((cell_count, REACHED + 1))  # ROWS stays 0
        self.marginal_sums = np.zeros((cell_count, 4))  # ROWS to REVENUE
        self.by_level = np.zeros((len(LEVELS), 3), np.int64)
        self.by_delay = np.zeros(len(DELAYS_US) + 1, np.int64)
        self.click_transitions = np.zeros((GROUP_COUNT, len(LEVELS), len(LEVELS)), np.int32)
        self.reached_mask = np.zeros(1, np.bool_)  # by user

    def add_batch(self, batch: Batch, cells: Cells, served: ServingResult, levels: Levels, logged: Levels) -> None:
        self.reached_mask = ensure_capacity(self.reached_mask, int(batch.user.max()) + 1)
        rows = batch.value, batch.delay_us, served.shown, served.clicked, served.near_threshold, levels, logged
        tables = self.by_cell, self.marginal_sums, self.by_level, self.by_delay, self.click_transitions
        is_cpm = self.pricing == "cpm"
        _add_delivery(cells, batch.user.view(np.uint32), *rows, is_cpm, self.has_value, *tables, self.reached_mask)


@kernel
def _compute_likelihoods_and_bins(score: FloatArray, clicked: BoolArray) -> tuple[FloatArray, NDArray[np.uint16]]:
    """Separate from `_add_scores`, so that this loop and the logarithm after it can be vectorized."""
    likelihood, bins = np.empty(len(score)), np.empty(len(score), np.uint16)
    for i in range(len(score)):
        probability = min(max(score[i], _SCORE_EPSILON), 1 - _SCORE_EPSILON)
        likelihood[i] = probability if clicked[i] else 1 - probability
        bits = int(np.float64(probability / (1 - probability)).view(np.int64))
        bins[i] = min(max((bits >> _BIN_SHIFT) - _FIRST_BIN, 0), _BIN_COUNT - 1)
    return likelihood, bins


# Indices are unsigned in the kernels below, which avoids Numba's check for negative indices.
@kernel
def _add_scores(
    cells: Cells,
    user: NDArray[np.uint32],
    score: FloatArray,
    clicked: BoolArray,
    log_likelihood: FloatArray,
    bins: NDArray[np.uint16],
    logged: Levels,
    by_cell: FloatArray,
    by_score: FloatArray,
    by_knot: NDArray[np.uint32],
    by_logged_level: IntArray,
    offered_mask: BoolArray,
) -> None:
    for i in range(np.uint64(len(score))):
        label, has_user, bucket = np.uint64(clicked[i]), user[i] > 0, cells[0, i]
        for axis in range(len(cells)):
            cell = cells[axis, i]
            by_cell[cell, ROWS] += 1
            by_cell[cell, LABELS] += label
            by_cell[cell, SCORE] += score[i]
            by_cell[cell, LOSS] -= log_likelihood[i]
        by_cell[bucket, USERS] += not offered_mask[user[i]]
        offered_mask[user[i]] = has_user

        group, score_bin = np.uint64(bucket & (GROUP_COUNT - 1)), bins[i]
        by_score[score_bin, label] += 1
        by_score[score_bin, 2] += score[i]
        knot, upper_weight = np.uint64(score_bin // _BINS_PER_KNOT), score_bin % _BINS_PER_KNOT >> 2
        by_knot[group, label, knot] += 16 - upper_weight
        by_knot[group, label, knot + np.uint64(1)] += upper_weight
        by_logged_level[group, label, logged[i]] += has_user


@kernel
def _add_delivery(
    cells: Cells,
    user: NDArray[np.uint32],
    value: FloatArray,
    delay_us: IntArray,
    is_shown: BoolArray,
    is_clicked: BoolArray,
    near_threshold: BoolArray,
    levels: Levels,
    logged: Levels,
    is_cpm: bool,
    has_value: bool,
    by_cell: FloatArray,
    marginal_sums: FloatArray,
    by_level: IntArray,
    by_delay: IntArray,
    click_transitions: NDArray[np.int32],
    reached_mask: BoolArray,
) -> None:
    for i in range(np.uint64(len(user))):
        shown, label, has_user = is_shown[i], is_clicked[i], user[i] > 0
        for axis in range(len(cells)):
            by_cell[cells[axis, i], SHOWN] += shown
        by_cell[cells[0, i], REACHED] += shown & (not reached_mask[user[i]])
        reached_mask[user[i]] |= shown & has_user
        by_level[levels[i], ROWS] += has_user
        by_level[levels[i], SHOWN] += shown & has_user
        if not (near_threshold[i] | shown & (label | is_cpm)):
            continue

        revenue = (value[i] if has_value else 1.0) * (label | is_cpm)
        for axis in range(len(cells)):
            cell = cells[axis, i]
            by_cell[cell, CLICKS] += shown & label
            by_cell[cell, REVENUE] += shown * revenue
            if near_threshold[i]:
                marginal_sums[cell, ROWS] += 1
                marginal_sums[cell, SHOWN] += 1
                marginal_sums[cell, CLICKS] += label
                marginal_sums[cell, REVENUE] += revenue
        if shown & label:
            by_delay[np.searchsorted(DELAYS_US, delay_us[i])] += 1
            by_level[levels[i], CLICKS] += has_user
            click_transitions[cells[0, i] & (GROUP_COUNT - 1), logged[i], min(levels[i], logged[i])] += has_user
