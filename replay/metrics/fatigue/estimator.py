"""Samples one pass of a log, then estimates the fatigue curve and each arm's fatigue adjustment."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from replay.logs.summary import LogSummary
from replay.metrics.aggregates import BUCKET_COUNT
from replay.metrics.fatigue.fit import EXPOSURE_KNOTS, FatigueFit, KnotPositions, fit_fatigue, locate_on_knots
from replay.metrics.fatigue.histories import HALF_LIVES_US, MAX_POSITIONS, Exposure, UserHistories
from replay.metrics.fatigue.sample import UserSample
from replay.metrics.schema import Estimate, Fatigue, FatigueLimitation, FatiguePoint
from simulator.durations import SECOND
from simulator.events import Batch, BoolArray, FloatArray, IntArray, Schema
from simulator.kernel import kernel
from simulator.specs import ArmSpec

_MIN_EXPECTED_CLICKS = 20  # at a position, for it to be in the curve
_MIN_FIT_CLICKS = 1000  # below which the prior dominates the fit
_MAX_ERROR_RATIO = 2  # limits both an interval's upper bound over its lower, and `error_inflation`


class FatigueEstimator:
    """The fit depends only on the log, so arms from different passes are comparable."""

    def __init__(self, log: LogSummary, schema: Schema, segment_counts: Sequence[int] = ()) -> None:
        """`segment_counts` has the number of segments of each column."""
        columns = [index for index, name in enumerate(schema.categories) if name in log.features]
        self._sample = UserSample(log.impressions, log.clicks, columns, len(segment_counts))
        self._segment_counts, self._has_value = segment_counts, schema.has_value
        self._scored_from_us, self._scored_click_count = np.iinfo(np.int64).max, 0

    def add_warmup_batch(self, batch: Batch) -> None:
        self._sample.add_batch(batch, {}, [])

    def add_batch(self, batch: Batch, shown: Mapping[ArmSpec, BoolArray], segments: list[NDArray[np.int32]]) -> None:
        self._scored_from_us = min(self._scored_from_us, int(batch.time_us[0]))
        self._scored_click_count += int(np.count_nonzero(batch.user[batch.clicked]))
        self._sample.add_batch(batch, shown, segments)

    def estimate_fatigue(self) -> Fatigue:
        fatigue = Fatigue(
            curve=_compute_curve(self._histories, self._fit),
            half_life_seconds=None,
            clicks_compared=self._fit.click_count,
            limit=None,
            sampled_share=self._sample.share,
        )
        point = fatigue.reference_point
        half_life = _estimate_half_life(self._fit) if point and point.measured.sign < 0 else None
        limitation = _find_limitation(self._histories, self._fit, point)
        return fatigue.model_copy(update={"half_life_seconds": half_life, "limit": limitation})

    def compute_adjustment(self, arm: ArmSpec) -> FloatArray:
        """Return the clicks and revenue that reduced exposure adds, of shape (1 + segments, buckets, 2), total first.

        Each bucket includes its users' influence on the fit, so the jackknife refits the curve to first order.
        """
        shown = self._sample.collect_shown(arm)[self._histories.order]
        arm_exposure = self._histories.compute_exposure(self._scored_click_mask, shown)
        clicks = self._sample.rows[self._histories.order[self._scored_click_mask]]
        # Each click counts in the total and in one segment of each column, weighted by the inverse sampling rate.
        starts = 1 + np.cumsum([0, *self._segment_counts])
        segments = np.column_stack([np.zeros(len(clicks), np.int64), clicks.segments + starts[:-1]])
        weight = shown[self._scored_click_mask] * (self._scored_click_count / max(len(clicks), 1))
        amounts = np.column_stack([weight, weight * clicks.value if self._has_value else weight])

        by_bucket, gradients = [], []
        for curve in self._fit.curves:
            under_arm = locate_on_knots(arm_exposure[curve.half_life_index], EXPOSURE_KNOTS)
            logged = locate_on_knots(self._logged_exposure[curve.half_life_index], EXPOSURE_KNOTS)
            sums, gradient = _reweight_clicks(
                curve.coefficients, under_arm, logged, clicks.bucket, segments, starts[-1], amounts
            )
            by_bucket.append(sums.reshape(BUCKET_COUNT, -1))
            gradients.append(gradient.reshape(len(EXPOSURE_KNOTS), -1))
        influence = self._fit.compute_influence([sums.sum(axis=0) for sums in by_bucket], gradients)
        return (self._fit.average_curves(by_bucket) + influence).reshape(BUCKET_COUNT, -1, 2).swapaxes(0, 1)

    @cached_property
    def _histories(self) -> UserHistories:
        return UserHistories(self._sample.rows)

    @cached_property
    def _fit(self) -> FatigueFit:
        return fit_fatigue(self._sample.rows, self._sample.scorer.collect_scores(), self._histories.extract_visits())

    @cached_property
    def _scored_click_mask(self) -> BoolArray:
        return self._histories.clicked & (self._sample.rows.time_us[self._histories.order] >= self._scored_from_us)

    @cached_property
    def _logged_exposure(self) -> Exposure:
        return self._histories.compute_exposure(self._scored_click_mask)


@kernel
def _reweight_clicks(
    coefficients: FloatArray,
    under_arm: KnotPositions,
    logged: KnotPositions,
    bucket: NDArray[np.int16],
    segments: IntArray,
    segment_count: int,
    amounts: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Weight each click by its rate under the arm over its logged rate. Return the sums of the excess, and gradient."""
    sums, gradient = np.zeros((BUCKET_COUNT, segment_count, 2)), np.zeros((len(coefficients), segment_count, 2))
    for click in range(len(bucket)):
        if under_arm[click] == logged[click]:
            continue
        arm_knot, logged_knot = int(under_arm[click]), int(logged[click])
        knots = (arm_knot, arm_knot + 1, logged_knot, logged_knot + 1)
        arm_fraction, logged_fraction = np.float64(under_arm[click] - arm_knot), np.float64(logged[click] - logged_knot)
        factors, log_weight = (1 - arm_fraction, arm_fraction, logged_fraction - 1, -logged_fraction), 0.0
        for term in range(4):
            log_weight += coefficients[knots[term]] * factors[term]
        weight = np.exp(log_weight)
        for segment in segments[click]:
            for amount in range(2):
                sums[bucket[click], segment, amount] += (weight - 1) * amounts[click, amount]
                for term in range(4):
                    gradient[knots[term], segment, amount] += weight * factors[term] * amounts[click, amount]
    return sums, gradient


def _compute_curve(histories: UserHistories, fit: FatigueFit) -> list[FatiguePoint]:
    rows, clicks = histories.by_position[:MAX_POSITIONS].T
    ctr = clicks / rows.clip(min=1)
    positions = np.flatnonzero(rows * ctr[0] >= _MIN_EXPECTED_CLICKS)
    gradients, basis = [], np.eye(len(EXPOSURE_KNOTS))
    for curve in fit.curves:
        decayed = np.exp2(-np.arange(len(rows)) * histories.mean_gap_us / HALF_LIVES_US[curve.half_life_index])
        exposure = (np.cumsum(decayed) - 1)[positions]
        gradients.append(np.array([np.interp(exposure, EXPOSURE_KNOTS, spline) - spline[0] for spline in basis]))
    effects = [curve.coefficients @ gradient for curve, gradient in zip(fit.curves, gradients, strict=True)]
    effect = fit.average_curves(effects)
    margin = 1.96 * np.linalg.norm(fit.compute_influence(effects, gradients), axis=0)
    changes = np.expm1([effect, effect - margin, effect + margin])
    return [
        FatiguePoint(ad=index + 1, raw=ctr[index] / ctr[0] - 1, measured=Estimate(value=value, low=low, high=high))
        for index, value, low, high in zip(positions, *changes, strict=True)
    ]


def _estimate_half_life(fit: FatigueFit) -> Estimate:
    """Each fitted half-life represents the interval up to the geometric midpoints with its neighbours."""
    log_seconds = np.log(HALF_LIVES_US[[curve.half_life_index for curve in fit.curves]] / SECOND)
    probabilities = np.array([curve.probability for curve in fit.curves])
    edges = (log_seconds[:, None] + np.log(HALF_LIVES_US[1] / HALF_LIVES_US[0]) * np.array([-0.5, 0.5])).ravel()
    cdf = np.append(0, np.cumsum(probabilities)).repeat(2)[1:-1]
    low, high = np.exp(np.interp([0.025, 0.975], cdf, edges))
    return Estimate(value=np.exp(log_seconds @ probabilities), low=low, high=high)


def _find_limitation(histories: UserHistories, fit: FatigueFit, point: FatiguePoint | None) -> FatigueLimitation | None:
    rows, clicks = histories.by_position.sum(axis=0)
    if not rows:
        return "no_users"
    if fit.click_count >= _MIN_FIT_CLICKS:
        is_imprecise = point and 1 + (point.measured.high or 0) > _MAX_ERROR_RATIO * (1 + (point.measured.low or 0))
        return "even_pace" if is_imprecise and fit.error_inflation > _MAX_ERROR_RATIO else None
    if fit.click_count >= clicks / 4 or not clicks:
        return "few_clicks"
    return "coarse_times" if histories.tied_share > 0.75 else "short_sessions"
