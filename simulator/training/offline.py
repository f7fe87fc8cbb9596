"""The offline log: shown impressions with every click that has arrived, sampled to a row budget for training."""

from copy import copy, replace
from dataclasses import dataclass

import numpy as np

from simulator.durations import NEVER
from simulator.events import Batch, BoolArray, FloatArray, IntArray
from simulator.models.contract import Features, Sample, TrainingSet, gather_features
from simulator.random import draw_uniform
from simulator.serving.server import ServingFrame
from simulator.specs import LearningSpec
from simulator.training.joiner import draw_sample_masks

_MAX_DELAYS = 50_000

_MATURED_COVERAGE = 0.995  # a label is final once this fraction of clicks arrives within its age
_RECENT_CLICKS = 2000


class DelayEstimate:
    """The distribution of click delays, from the latest clicks to arrive. A shallow copy is independent."""

    def __init__(self, start_us: int) -> None:
        self._start_us = self._since_us = start_us
        self._clicks = [np.empty((0, 2), np.int64)]  # (arrival, delay)

    def add_clicks(self, batch: Batch, frame: ServingFrame) -> None:
        rows = np.flatnonzero(frame.shown & frame.clicked)
        delay_us = batch.delay_us[rows]
        self._clicks = [*self._clicks, np.column_stack([batch.time_us[rows] + delay_us, delay_us])]

    def _collect_delays(self, now_us: int) -> IntArray:
        """Return the delays of the last _MAX_DELAYS clicks that arrived by `now_us`, and discard older ones."""
        clicks = np.concatenate(self._clicks)
        clicks = clicks.take(np.argsort(clicks[:, 0], kind="stable"), axis=0)
        stop = int(clicks[:, 0].searchsorted(now_us, "right"))
        if stop > _MAX_DELAYS:
            self._since_us = int(clicks[stop - _MAX_DELAYS - 1, 0])
        start = max(stop - _MAX_DELAYS, 0)
        self._clicks = [clicks[start:]]
        return clicks[start:stop, 1]

    def compute_cdf(self, ages_us: IntArray, now_us: int) -> FloatArray:
        """Return the fraction of clicks that arrive within each of `ages_us`, or 1 if no click has arrived."""
        delays = np.sort(self._collect_delays(now_us))
        if not len(delays):
            return np.ones(len(ages_us))
        # Long delays are right-censored, so each is weighted by the inverse of the time in which it was observable.
        exposure = (now_us + 1 - np.maximum(self._since_us, self._start_us + delays)) / (now_us + 1 - self._since_us)
        cumulative = np.concatenate([[0], np.cumsum(1 / np.maximum(exposure, 0.1))])
        return cumulative[delays.searchsorted(ages_us, "right")] / cumulative[-1]


@dataclass(frozen=True)
class OfflineRows(Features):
    """A row is in the sample while its `draw` is below the sampling rate for its label."""

    time_us: IntArray
    click_us: IntArray
    draw: FloatArray
    positive_rate: FloatArray
    negative_rate: FloatArray

    @classmethod
    def from_batch(cls, batch: Batch, frame: ServingFrame, seed: int, negative_rate: float = 1.0) -> OfflineRows:
        click_us = np.where(frame.clicked, batch.time_us + batch.delay_us, NEVER)
        positive, negative = (np.broadcast_to(rate, len(batch)) for rate in (1.0, negative_rate))
        draws = draw_uniform(seed, "negatives", batch.key)
        return cls(
            frame.ids, frame.values, batch.time_us, click_us, draws, positive, negative, raw_cells=frame.raw_cells
        )

    def compute_eligible_mask(self) -> BoolArray:
        return (self.draw < self.negative_rate) | ((self.click_us < NEVER) & (self.draw < self.positive_rate))


class Reservoir:
    """The rows that no build has consumed as matured, in memory that is bounded by the row budget of one build."""

    def __init__(self, budget: int, chunks: list[OfflineRows] | None = None, is_downsampled: bool = False) -> None:
        self._budget, self._chunks, self._is_downsampled = budget, chunks or [], is_downsampled
        self._prune_threshold = 3 * budget

    def copy_with_budget(self, budget: int) -> Reservoir:
        return Reservoir(budget, list(self._chunks), self._is_downsampled)

    def get_first_us(self) -> int:
        return int(self._chunks[0].time_us[0]) if self._chunks else NEVER

    def add_rows(self, rows: OfflineRows, through_us: int, cutoff_us: int) -> None:
        """`through_us` and `cutoff_us` are lower bounds on those of every later `pop_training_set`."""
        if len(rows):
            self._chunks.append(rows)
        if sum(map(len, self._chunks)) > self._prune_threshold:
            self._prune(through_us, cutoff_us)

    def _concat_metadata(self) -> OfflineRows:
        """Return all rows without their features, which are wide and are copied only for selected rows."""
        chunks = [replace(c, ids=c.ids[:, :0], values=c.values[:, :0], raw_cells=None) for c in self._chunks]
        return OfflineRows.concat(chunks)

    def _split_mask(self, mask: BoolArray) -> list[tuple[OfflineRows, BoolArray]]:
        masks = np.split(mask, np.cumsum([len(chunk) for chunk in self._chunks[:-1]], dtype=int))
        return list(zip(self._chunks, masks, strict=True))

    def _select_features(self, mask: BoolArray) -> Features:
        return gather_features([(chunk, np.flatnonzero(chunk_mask)) for chunk, chunk_mask in self._split_mask(mask)])

    def _prune(self, through_us: int, cutoff_us: int) -> None:
        """Drop only rows that no later training set can contain, so that results do not depend on when this runs."""
        rows = self._concat_metadata()
        due, clicked, unclicked = rows.time_us <= through_us, rows.click_us <= cutoff_us, rows.click_us == NEVER
        positive = _find_max_rate(rows.draw[due & clicked & (rows.draw < rows.positive_rate)], self._budget)
        negative = _find_max_rate(rows.draw[due & unclicked & (rows.draw < rows.negative_rate)], self._budget)
        bound = np.where(clicked, positive, np.where(unclicked, negative, max(positive, negative)))
        self._chunks = [chunk[mask] for chunk, mask in self._split_mask(~due | (rows.draw <= bound)) if mask.any()]
        self._prune_threshold = sum(map(len, self._chunks)) + 2 * self._budget

    def pop_training_set(
        self, through_us: int, cutoff_us: int, delays: DelayEstimate, recent_us: int = 0
    ) -> TrainingSet | None:
        """Sample the rows shown by `through_us`, labelled with the clicks by `cutoff_us`. Remove the matured ones."""
        if self.get_first_us() > through_us:
            return None
        all_rows = self._concat_metadata()
        rows = all_rows[: all_rows.time_us.searchsorted(through_us, "right")]
        labels = rows.click_us <= cutoff_us
        self._apply_budget(rows, labels)
        coverage = delays.compute_cdf(cutoff_us - rows.time_us, cutoff_us)
        matured_count = int(np.count_nonzero(coverage >= _MATURED_COVERAGE))

        in_sample, keep_mask = np.zeros(len(all_rows), np.bool_), all_rows.compute_eligible_mask()
        in_sample[: len(rows)] = (rows.draw < np.where(labels, rows.positive_rate, rows.negative_rate)) & (coverage > 0)
        keep_mask[:matured_count] = False
        features = self._select_features(in_sample)
        remaining = replace(all_rows[keep_mask], **vars(self._select_features(keep_mask)))
        self._chunks = [remaining] if len(remaining) else []
        self._prune_threshold = len(remaining) + 3 * self._budget

        indices = np.flatnonzero(in_sample)
        if not len(indices):
            return None
        coverage = coverage[indices]
        bias = np.column_stack([coverage * rows.positive_rate[indices] / rows.negative_rate[indices], coverage])
        sample = Sample(**vars(features), labels=labels[indices], label_bias=bias)
        clicks = np.flatnonzero(sample.labels)
        start_by_clicks = clicks[-_RECENT_CLICKS - 1] + 1 if len(clicks) > _RECENT_CLICKS else 0
        recent_start = min(start_by_clicks, indices.searchsorted(rows.time_us.searchsorted(cutoff_us - recent_us)))
        return TrainingSet(sample, int(indices.searchsorted(matured_count)), int(recent_start), self._is_downsampled)

    def _apply_budget(self, rows: OfflineRows, labels: BoolArray) -> None:
        """Lower the sampling rates of `rows` to fit the budget. Half of it is reserved for the rarer positives."""
        positives = rows.draw[labels & (rows.draw < rows.positive_rate)]
        negatives = rows.draw[~labels & (rows.draw < rows.negative_rate)]
        quota = min(len(positives), max(self._budget // 2, self._budget - len(negatives)))
        np.minimum(rows.positive_rate, _find_max_rate(positives, quota), out=rows.positive_rate)
        np.minimum(rows.negative_rate, _find_max_rate(negatives, self._budget - quota), out=rows.negative_rate)
        self._is_downsampled |= len(positives) + len(negatives) > self._budget


def _find_max_rate(draws: FloatArray, quota: int) -> float:
    """Return the highest sampling rate that selects at most `quota` of `draws`."""
    return float(np.partition(draws, quota)[quota]) if len(draws) > quota else 1.0


class OfflineLog:
    """Lags serving by `--offline-lag`. All impressions up to a method's `now_us` must have been served."""

    def __init__(
        self, spec: LearningSpec, seed: int, origin_us: int, delays: DelayEstimate, reservoir: Reservoir
    ) -> None:
        """Continue from copies of the warm-up's `delays` and `reservoir`."""
        self._spec, self._seed, self._origin_us = spec, seed, origin_us
        self._delays, self._reservoir = copy(delays), reservoir.copy_with_budget(spec.train_rows)
        self._unwritten: tuple[Batch, ServingFrame] | None = None

    def get_cutoff_us(self, now_us: int) -> int:
        """Return the time up to which the log is complete at `now_us`. It always includes the warm-up."""
        return max(now_us - self._spec.offline_lag_us, self._origin_us - 1)

    def load_batch(self, batch: Batch, frame: ServingFrame) -> None:
        if self._spec.retrain_every_us or self._spec.late_clicks != "drop":  # otherwise the log is never read
            self._unwritten = batch, frame

    def advance(self, now_us: int) -> None:
        """Write the impressions up to `now_us`."""
        if not self._unwritten:
            return
        spec, (batch, frame) = self._spec, self._unwritten
        stop = int(batch.time_us.searchsorted(now_us, "right"))
        self._unwritten = (batch[stop:], frame[stop:]) if stop < len(batch) else None
        batch, frame = batch[:stop], frame[:stop]
        self._delays.add_clicks(batch, frame)
        if spec.retrain_every_us:
            rows = OfflineRows.from_batch(batch, frame, self._seed, spec.negative_rate)
            # An excluded row gets a draw above every rate, which is cheaper than copying the other rows.
            rows.draw[:] += ~(frame.shown & draw_sample_masks(spec, self._seed, batch)[0])
            cutoff_us = self.get_cutoff_us(now_us)
            self._reservoir.add_rows(rows, cutoff_us - spec.window_us, cutoff_us)

    def estimate_coverage(self, now_us: int) -> float:
        """Return the fraction of clicks that arrive within the window."""
        self.advance(now_us)
        return float(self._delays.compute_cdf(np.array([self._spec.window_us]), self.get_cutoff_us(now_us))[0])

    def get_due_us(self) -> int:
        """Return the earliest time at which `pop_training_set` can return rows."""
        first_us = min(self._reservoir.get_first_us(), int(self._unwritten[0].time_us[0]) if self._unwritten else NEVER)
        return max(first_us + self._spec.window_us, self._origin_us) + self._spec.offline_lag_us

    def pop_training_set(self, now_us: int) -> TrainingSet | None:
        """Return the impressions whose window had closed at the log's cutoff."""
        self.advance(now_us)
        cutoff_us = self.get_cutoff_us(now_us)
        if cutoff_us < self._origin_us:
            return None
        return self._reservoir.pop_training_set(cutoff_us - self._spec.window_us, cutoff_us, self._delays)
