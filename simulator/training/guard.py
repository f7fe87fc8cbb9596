"""The guard compares the joiner's labels with the expected clicks, and audits them against the delayed offline log."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simulator.durations import MINUTE
from simulator.events import BoolArray, FloatArray
from simulator.kernel import kernel
from simulator.models.contract import Model
from simulator.specs import LearningSpec
from simulator.training.detectors import Cusum, Detector, RiverDetector
from simulator.training.joiner import LabelBatch

_DECAY_CLICKS = 200.0  # the level's time constant in expected clicks, short enough to track daily seasonality
_PRIOR_CLICKS = 30.0  # the maximum weight of the initial level
_AGREEMENT_CLICKS = 25.0  # on which the joiner and the offline log must agree after a mismatch
_STRIDE_CLICKS = 0.1  # expected among the labels that share one score, which adds about as much variance
_MAX_STRIDE = 16

GUARD_CHECK_INTERVAL_US = MINUTE
_AUDIT_INTERVAL_US = 10 * MINUTE
_VALIDATION_PERIOD_US = 30 * MINUTE  # a snapshot becomes trusted if the labels are stable this long after it
_COMPARISON_ROWS = 512  # on which an old and a new trusted model are compared
_MAX_RECENT_BATCHES = 16  # each keeps a join buffer in memory


@dataclass
class AuditPeriod:
    """A summary of the labels that the guard checked between two audits."""

    end_us: int
    score_sum: float  # of the trusted model
    clicks: float  # in the offline log
    has_mismatch: bool  # whether any label differs from the offline log
    agrees: bool  # whether the labels since the last mismatch amount to _AGREEMENT_CLICKS


class Audit:
    """Estimates the level: the ratio of the clicks that should join to the trusted model's scores."""

    def __init__(self, level: float, clicks: float, lag_us: int) -> None:
        self._lag_us, self._clicks = lag_us, min(clicks, _PRIOR_CLICKS)
        self._score_sum = self._clicks / level if level else 0.0
        self._sums = np.zeros(4)  # this period's scores, clicks and wrong labels; the clicks since a wrong label
        self._label_count = 0
        self._is_suspect = False
        self.pending: deque[AuditPeriod] = deque()  # periods that the offline log has not yet reached
        # Where clicks are rare, `stride` consecutive labels share one score, which saves predictions.
        self.stride = 1

    @property
    def _level(self) -> float:
        return self._clicks / self._score_sum if self._clicks else 0.0

    @property
    def has_level(self) -> bool:
        return self._clicks >= _PRIOR_CLICKS / 2

    def record_labels(self, batch: LabelBatch, scores: FloatArray) -> FloatArray:
        """Return the expected clicks of each label of `batch`. `scores` has one entry for every `stride` labels."""
        expected = np.empty(len(batch.rows))
        self._label_count += len(expected)
        _accumulate_labels(self._sums, self._level, self.stride, scores, batch.labels, batch.wrong_mask, expected)
        return expected

    def rescale(self, ratio: float) -> None:
        """Keep the expected clicks constant when a new trusted model multiplies the scores by `ratio`."""
        self._score_sum *= ratio
        self._sums[0] *= ratio
        for period in self.pending:
            period.score_sum *= ratio

    def reset_agreement(self) -> None:
        self._sums[3] = 0
        for period in self.pending:
            period.agrees = False

    def end_period(self, now_us: int) -> None:
        score_sum, clicks, wrong_count, agreed = self._sums.tolist()
        self.pending.append(AuditPeriod(now_us, score_sum, clicks, wrong_count > 0, agreed >= _AGREEMENT_CLICKS))
        self.stride = int(min(max(_STRIDE_CLICKS * self._label_count / score_sum, 1), _MAX_STRIDE))
        self._sums[:3] = self._label_count = 0

    def iter_results(self, now_us: int) -> Iterator[tuple[bool, bool]]:
        """Consume each period that the offline log has reached. Yield whether it agrees and whether it is clean."""
        while self.pending and self.pending[0].end_us <= now_us - self._lag_us:
            period = self.pending.popleft()
            decay = math.exp(-self._level * period.score_sum / _DECAY_CLICKS) if self._clicks > _PRIOR_CLICKS else 1.0
            self._clicks = decay * self._clicks + period.clicks
            self._score_sum = decay * self._score_sum + period.score_sum
            is_clean = not (self._is_suspect or period.has_mismatch)
            self._is_suspect = not (is_clean or period.agrees)
            yield period.agrees, is_clean


@kernel
def _accumulate_labels(
    sums: FloatArray,
    level: float,
    stride: int,
    scores: FloatArray,
    labels: BoolArray,
    wrong_mask: BoolArray,
    expected: FloatArray,
) -> None:
    score_sum, agreed = sums[0], sums[3]
    clicks = wrong_count = score_index = use_count = 0
    for i in range(len(labels)):
        expected[i] = level * scores[score_index]
        score_sum += scores[score_index]
        clicks += labels[i] != wrong_mask[i]
        wrong_count += wrong_mask[i]
        # Expected clicks count too. Otherwise a real drop to zero clicks would never reach agreement.
        agreed = 0.0 if wrong_mask[i] else agreed + (labels[i] + expected[i] / 8)
        score_index, use_count = (score_index + 1, 0) if use_count + 1 == stride else (score_index, use_count + 1)
    sums[0], sums[1], sums[2], sums[3] = score_sum, sums[1] + clicks, sums[2] + wrong_count, agreed


class Snapshot(NamedTuple):
    model: Model
    learned_us: int  # `model` has learned the labels emitted up to this time


@dataclass
class Trip:
    at_us: int
    trusted_us: int  # the `learned_us` of the snapshot that serving rolled back to
    resumed_us: int | None = None


class Guard:
    """Expects the trusted model's score times a level, which starts as the window's coverage.

    Only the joiner's labels can trip it. Only the offline log can change the level, mark a period as clean, or resume
    training, because the joiner's labels cannot distinguish lost clicks from a real drop in CTR.
    """

    def __init__(self, spec: LearningSpec, initial: Snapshot, level: float, clicks: float) -> None:
        self._detector_name, self._audit = spec.guard, Audit(level, clicks, spec.offline_lag_us)
        # With `emit_on_click`, a false positive is learned a full window before the guard receives it.
        self._validation_period_us = _VALIDATION_PERIOD_US + (spec.window_us if spec.emit_on_click else 0)
        self._promote_us = initial.learned_us + 1 + _VALIDATION_PERIOD_US
        self._next_audit_us: int | None = None
        self._recent: list[LabelBatch] = []
        self.trusted = self._candidate = initial
        self.trips: list[Trip] = []
        self.tripped = False
        self._reset_detectors()

    def _reset_detectors(self) -> None:
        """The last detector raises the alarm. The CUSUM always decides whether a snapshot can be trusted."""
        self._cusum = Cusum()
        self._detectors: list[Detector] = [self._cusum]
        if self._detector_name != "cusum":
            self._detectors.append(RiverDetector(self._detector_name))

    def check_labels(self, now_us: int, batch: LabelBatch, live: Model, learned_us: int) -> bool:
        """Return whether `batch` trips the guard. `live` is serving, and has learned the labels up to `learned_us`."""
        audit, alarm = self._audit, False
        self._recent.append(batch)
        if len(self._recent) > _MAX_RECENT_BATCHES:
            self._compact_recent()
        scores = self.trusted.model.predict(batch.features, batch.rows[:: audit.stride].copy())
        expected = audit.record_labels(batch, scores)
        if audit.has_level and not self.tripped:
            for detector in self._detectors:
                alarm = detector.update(expected, batch.labels)
        if alarm:
            self._trip(now_us)
        elif self._next_audit_us is None:
            self._next_audit_us = now_us + _AUDIT_INTERVAL_US
        elif now_us >= self._next_audit_us:
            self._run_audit(now_us)
        if now_us >= self._promote_us and not self.tripped and self._cusum.is_stable:
            self.promote_snapshot(self._candidate, now_us, live, learned_us)
        return alarm

    def _trip(self, now_us: int) -> None:
        self.trips.append(Trip(now_us, self.trusted.learned_us))
        self.tripped, self._candidate, self._next_audit_us = True, self.trusted, now_us + _AUDIT_INTERVAL_US
        self._audit.reset_agreement()
        self._reset_detectors()

    def _run_audit(self, now_us: int) -> None:
        self._next_audit_us = now_us + _AUDIT_INTERVAL_US
        self._audit.end_period(now_us)
        for detector in self._detectors:
            detector.end_period()
        for agrees, is_clean in self._audit.iter_results(now_us):
            if self.tripped and agrees:
                self.trips[-1].resumed_us, self.tripped = now_us, False
            if is_clean:
                for detector in self._detectors:
                    detector.discard_periods(keep_count=len(self._audit.pending))

    def promote_snapshot(self, snapshot: Snapshot, now_us: int, live: Model, learned_us: int) -> None:
        """Make `snapshot` the rollback target, and start the validation period of a copy of `live`."""
        if self._recent and snapshot is not self.trusted:
            recent = self._compact_recent()
            new, old = (s.model.predict(recent.features, recent.rows).sum() for s in (snapshot, self.trusted))
            self._audit.rescale(new / old)
        self.trusted = self._candidate = snapshot
        self._promote_us = now_us + self._validation_period_us
        if snapshot.learned_us < learned_us:
            self._candidate = Snapshot(live.copy(), learned_us)

    def _compact_recent(self) -> LabelBatch:
        """Reduce `_recent` to one batch of its last _COMPARISON_ROWS labels, and return that batch."""
        batches, remaining_count = [], _COMPARISON_ROWS
        while self._recent and remaining_count:
            batches.append(self._recent.pop().select(np.s_[-remaining_count:]))
            remaining_count -= len(batches[-1].rows)
        self._recent = [LabelBatch.concat(batches[::-1])]
        return self._recent[0]
