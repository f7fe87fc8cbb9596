"""The full histories of a bounded share of users, selected by hash and therefore the same in every pass.

Each sampled ad gets an *ad score*: the contribution of its own features to the log odds of a click. Without that
covariate, better ads early in a session would be attributed to fatigue.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from replay.metrics.aggregates import compute_buckets
from simulator.durations import MINUTE
from simulator.events import Batch, BoolArray, Columns, FloatArray, IntArray
from simulator.kernel import kernel
from simulator.specs import ArmSpec

# A sample is a tenth of the log, or fewer rows if they hold enough clicks, within these bounds.
MIN_ROWS, MAX_ROWS, _TARGET_CLICKS = 400_000, 1_000_000, 20_000
_CAPACITY_FACTOR = 1.5  # a few very active users can exhaust the capacity, which truncates the sample

_WEIGHT_COUNT = 2**18
_WEIGHT_PRECISION = 15.0  # of the prior on one value's log odds
_PROBE_ROWS = 20_000  # scanned to detect counter columns
_VISIT_GAP_US = 15 * MINUTE


@dataclass(frozen=True)
class SampledRows(Columns):
    time_us: IntArray
    user: NDArray[np.int32]
    session: NDArray[np.int32]
    bucket: NDArray[np.int16]
    clicked: BoolArray
    value: FloatArray
    segments: NDArray[np.int8]  # (rows, columns); -1 in the warm-up


class UserSample:
    """Receives every batch in order. Batch boundaries do not affect the sample."""

    def __init__(self, row_count: int, click_count: int, columns: Sequence[int], segment_column_count: int) -> None:
        target_rows = max(min(row_count // 10, _TARGET_CLICKS * row_count // max(click_count, 1), MAX_ROWS), MIN_ROWS)
        self.share = min(target_rows / max(row_count, 1), 1.0)
        self._remaining_count = int(_CAPACITY_FACTOR * target_rows)
        self._segment_column_count = segment_column_count
        self.scorer = CrossFittedScorer((click_count + 1) / (row_count + 2), np.array(columns, np.int64))
        self._chunks: list[SampledRows] = []
        self._shown: dict[ArmSpec, list[BoolArray]] = {}

    def add_batch(self, batch: Batch, shown: Mapping[ArmSpec, BoolArray], segments: list[NDArray[np.int32]]) -> None:
        sampled_mask = (batch.user != 0) & (batch.cluster.astype(np.uint32) < self.share * 2**32)
        rows = np.flatnonzero(sampled_mask)[: self._remaining_count]
        self._remaining_count -= len(rows)
        time_us, user = batch.time_us[rows], batch.user[rows]
        cluster, clicked = batch.cluster[rows], batch.clicked[rows]
        fold = (cluster >> np.uint64(32) & np.uint64(1)).astype(np.uint8)
        self.scorer.add_ads(SampledAds(time_us, user, fold, clicked, batch.ids.take(rows, axis=0)))
        segment_indices = np.full((len(rows), self._segment_column_count), -1, np.int8)
        for column, indices in enumerate(segments):
            segment_indices[:, column] = indices[rows]
        bucket = compute_buckets(cluster).astype(np.int16)
        session = batch.get_sessions()[rows]
        self._chunks.append(SampledRows(time_us, user, session, bucket, clicked, batch.value[rows], segment_indices))
        for arm, decisions in shown.items():
            self._shown.setdefault(arm, []).append(decisions[rows])

    @cached_property
    def rows(self) -> SampledRows:  # read only after the last batch
        self._chunks = [SampledRows.concat(self._chunks)]
        return self._chunks[0]

    def collect_shown(self, arm: ArmSpec) -> BoolArray:
        """Return whether `arm` showed each sampled row. Every warm-up row counts as shown."""
        scored = self._shown[arm]
        return np.concatenate([np.ones(sum(map(len, self._chunks)) - sum(map(len, scored)), np.bool_), *scored])


@dataclass(frozen=True)
class SampledAds(Columns):
    time_us: IntArray
    user: NDArray[np.int32]
    fold: NDArray[np.uint8]  # 0 or 1, by user
    clicked: BoolArray
    ids: NDArray[np.int32]


class CrossFittedScorer:
    """Each of two folds of users trains a logistic regression that scores the other fold.

    A score is thus independent of its own user's clicks, which would bias the fit, and of every arm's model.
    """

    def __init__(self, ctr: float, columns: IntArray) -> None:
        self._intercept, self._columns = np.log(ctr / (1 - ctr)), columns
        self._weights = np.zeros((_WEIGHT_COUNT, 2, 2), np.float32)
        self._pending: list[SampledAds] = []
        self._scores: list[NDArray[np.float32]] = []

    def add_ads(self, ads: SampledAds) -> None:
        self._pending.append(ads)
        if self._scores or sum(map(len, self._pending)) >= _PROBE_ROWS:
            self._score_pending()

    def collect_scores(self) -> NDArray[np.float32]:
        self._score_pending()
        return np.concatenate(self._scores)

    def _score_pending(self) -> None:
        if not self._scores:
            probe = SampledAds.concat([ads[:_PROBE_ROWS] for ads in self._pending])[:_PROBE_ROWS]
            self._columns = _drop_counter_columns(probe, self._columns)
        while self._pending:
            ads = self._pending.pop(0)
            scores = _score_and_train(self._weights, self._intercept, ads.ids, self._columns, ads.fold, ads.clicked)
            self._scores.append(scores)


def _drop_counter_columns(ads: SampledAds, columns: IntArray) -> IntArray:
    """A column that counts the user's ads would absorb the fatigue effect. Its transitions are one-way, as 2 to 3."""
    order = np.argsort(ads.user, kind="stable")
    order = order[(np.diff(ads.user[order], prepend=-1) != 0) | (np.diff(ads.time_us[order], prepend=0) != 0)]
    consecutive_mask = (np.diff(ads.user[order]) == 0) & (np.diff(ads.time_us[order]) <= _VISIT_GAP_US)
    earlier, later = ads.ids[order[:-1][consecutive_mask]], ads.ids[order[1:][consecutive_mask]]

    def is_counter(before: IntArray, after: IntArray) -> bool:
        changed_mask = before != after
        transitions, counts = np.unique(before[changed_mask] << 32 | after[changed_mask], return_counts=True)
        reverse = transitions << 32 | transitions >> 32
        index = transitions.searchsorted(reverse).clip(max=len(transitions) - 1)
        one_way_mask = counts >= 5 + 10 * np.where(transitions[index] == reverse, counts[index], 0)
        return bool(counts[one_way_mask].sum() > max(counts.sum() / 2, 50))

    return columns[[not is_counter(*(ids[:, index].astype(np.int64) for ids in (earlier, later))) for index in columns]]


@kernel
def _score_and_train(
    weights: NDArray[np.float32],
    intercept: float,
    ids: NDArray[np.int32],
    columns: IntArray,
    fold: NDArray[np.uint8],
    clicked: BoolArray,
) -> NDArray[np.float32]:
    """`weights` holds, for each hashed value and fold, a weight and its accumulated curvature."""
    scores = np.empty(len(fold), np.float32)
    for row in range(len(fold)):
        own_fold, own_logit, other_logit = fold[row], np.float32(intercept), np.float32(0)
        for column in columns:
            slot = ids[row, column] & (_WEIGHT_COUNT - 1)
            own_logit += weights[slot, own_fold, 0]
            other_logit += weights[slot, 1 - own_fold, 0]
        scores[row] = other_logit
        probability = 1 / (1 + np.exp(-own_logit))
        for column in columns:
            slot = ids[row, column] & (_WEIGHT_COUNT - 1)
            if slot:
                weights[slot, own_fold, 1] += probability * (1 - probability)
                precision = weights[slot, own_fold, 1] + _WEIGHT_PRECISION
                weights[slot, own_fold, 0] += (clicked[row] - probability) / precision
    return scores
