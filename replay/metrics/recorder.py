"""Accumulates each arm's aggregates over one pass of a log. Sums that arms have in common are computed once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import reduce

import numpy as np

from replay.logs.summary import LogSummary
from replay.metrics.accumulation import CellLayout, DeliverySums, ScoreSums
from replay.metrics.aggregates import BUCKET_COUNT, REACHED, MetricAggregates
from replay.metrics.fatigue.estimator import FatigueEstimator
from replay.metrics.ignored import IgnoredAdCounter, SessionEventTracker
from replay.metrics.schema import Fatigue
from replay.metrics.segmenting import Segmenter
from simulator.events import Batch, Schema, ServingResult
from simulator.specs import ArmSpec


class MetricsRecorder:
    """Call `add_warmup_batch` and then `add_batch` for the batches in time order, and finally `compute_aggregates`."""

    def __init__(
        self,
        specs: Sequence[ArmSpec],
        schema: Schema,
        log: LogSummary,
        end_us: int,
        *,
        users_react: bool,
        read_batches: Callable[[], Iterable[Batch]],
    ) -> None:
        """`read_batches` is called for an extra scan of the log, only if there are segments."""
        warmup, metrics = specs[0].warmup, specs[0].metrics
        self._segmenter = Segmenter(metrics.by, read_batches, warmup.end_us)
        self._layout = CellLayout(warmup.end_us + 1, end_us, self._segmenter.segment_counts)
        self._event_tracker, self._logged_counter = SessionEventTracker(), IgnoredAdCounter()
        self._arm_counters: dict[ArmSpec, IgnoredAdCounter] = {}
        cell_count, has_value = self._layout.cell_count, schema.has_value
        self._scores = dict.fromkeys(specs, ScoreSums(cell_count))
        self._delivery = {spec: DeliverySums(cell_count, pricing=spec.pricing, has_value=has_value) for spec in specs}
        corrected = metrics.fatigue_correction and not users_react and any(spec.delivery for spec in specs)
        self._estimator = FatigueEstimator(log, schema, self._segmenter.segment_counts) if corrected else None

    def add_warmup_batch(self, batch: Batch) -> None:
        if self._estimator:
            self._estimator.add_warmup_batch(batch)
        events = self._event_tracker.collect_events(batch, batch.clicked)
        self._logged_counter.compute_levels(batch, events, np.ones(len(batch), np.bool_), batch.clicked)

    def add_batch(self, batch: Batch, served: Mapping[ArmSpec, ServingResult]) -> None:
        if not self._arm_counters:  # the warm-up shows every ad, so each arm's counts start as the log's
            self._arm_counters = {spec: deepcopy(self._logged_counter) for spec in served if spec.delivery}
        ever_clicked = reduce(np.logical_or, (result.clicked for result in served.values()), batch.clicked)
        events = self._event_tracker.collect_events(batch, ever_clicked)
        logged = self._logged_counter.compute_levels(batch, events, np.ones(len(batch), np.bool_), batch.clicked)
        segments = self._segmenter.assign_segments(batch, batch.get_sessions() > 1)
        cells = self._layout.assign_cells(batch, segments)
        if self._estimator:
            shown = {spec: result.shown for spec, result in served.items() if spec.delivery}
            self._estimator.add_batch(batch, shown, segments)
        for sums, result in self._fork_score_sums(served):
            sums.add_batch(batch, cells, result, logged)
        for spec, result in served.items():
            counter = self._arm_counters.get(spec)
            levels = counter.compute_levels(batch, events, result.shown, result.clicked) if counter else logged
            self._delivery[spec].add_batch(batch, cells, result, levels, logged)

    def compute_aggregates(self) -> dict[ArmSpec, MetricAggregates]:
        return {spec: self._build_aggregates(spec) for spec in self._delivery}

    def estimate_fatigue(self) -> Fatigue | None:
        return self._estimator.estimate_fatigue() if self._estimator else None

    def _fork_score_sums(self, served: Mapping[ArmSpec, ServingResult]) -> list[tuple[ScoreSums, ServingResult]]:
        """Return each distinct `ScoreSums`. Arms share one until their scores or labels differ, and then copy it."""
        forks_by_sums: dict[ScoreSums, list[tuple[ScoreSums, ServingResult]]] = {}
        for spec, result in served.items():
            shared = self._scores[spec]
            forks = forks_by_sums.setdefault(shared, [])
            sums = next((sums for sums, other in forks if _has_same_scores(result, other)), None)
            if not sums:
                sums = deepcopy(shared) if forks else shared
                forks.append((sums, result))
            self._scores[spec] = sums
        return [fork for forks in forks_by_sums.values() for fork in forks]

    def _build_aggregates(self, spec: ArmSpec) -> MetricAggregates:
        scores, delivery = self._scores[spec], self._delivery[spec]
        by_cell = scores.by_cell.copy()
        by_cell[:, : REACHED + 1] += delivery.by_cell
        by_bucket, by_span, by_segment = self._layout.split_table(by_cell)
        marginal, _, segment_marginal = self._layout.split_table(delivery.marginal_sums)
        adjustments = np.zeros((1 + len(by_segment), BUCKET_COUNT, 2))
        if self._estimator and spec.delivery:
            adjustments = self._estimator.compute_adjustment(spec) * [1, spec.pricing == "cpc"]
        return MetricAggregates(
            pricing=delivery.pricing,
            has_value=delivery.has_value,
            day_count=self._layout.day_count,
            user_count=int(scores.offered_mask.sum()),
            reached_user_count=int(delivery.reached_mask.sum()),
            by_bucket=by_bucket,
            marginal_sums=marginal.sum(axis=0),
            fatigue_adjustment=adjustments[0],
            start_us=self._layout.start_us,
            span_us=self._layout.span_us,
            by_span=by_span,
            by_level=delivery.by_level,
            by_delay=delivery.by_delay,
            by_score=scores.by_score,
            by_knot=scores.by_knot,
            by_logged_level=scores.by_logged_level,
            click_transitions=delivery.click_transitions,
            segment_labels=np.array(self._segmenter.labels, np.str_).reshape(-1, 3),
            by_segment=by_segment,
            segment_marginal_sums=segment_marginal.sum(axis=1),
            segment_adjustments=adjustments[1:],
        )


def _has_same_scores(first: ServingResult, second: ServingResult) -> bool:
    same_scores = first.score is second.score or np.array_equal(first.score, second.score)
    return same_scores and np.array_equal(first.clicked, second.clicked)
