"""95% intervals from a jackknife over buckets of users, paired between arms so that shared noise cancels.

A *resampled* statistic is an array: its value on all users, followed by its leave-one-bucket-out replicates.
Showing slightly fewer ads raises CTR by itself, so paced arms are compared at equal volume.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr

from replay.metrics.aggregates import CLICKS, REVENUE, ROWS, SHOWN, MetricAggregates, PerSeed
from replay.metrics.registry import TESTED_METRICS, Metric, compute_relative_change
from replay.metrics.schema import Estimate, Volume
from simulator.events import BoolArray, FloatArray

type Pair = tuple[MetricAggregates, MetricAggregates]  # treatment and baseline, for one seed

_MIN_BUCKETS = 5
# If the few ads on which two arms differ have no click, the jackknife variance is 0. A floor of the Poisson variance
# of two clicks approximates the rule of three, the upper bound for a count of zero.
MIN_CLICK_VARIANCE = 2
# A volume gap above both limits is intentional, and too large to extrapolate from the CTR at the threshold.
_MAX_GAP_SHARE, _MAX_GAP_ADS = 0.005, 30


def resample_sums(by_bucket: NDArray[Any], used_mask: BoolArray) -> FloatArray:
    total = by_bucket.sum(axis=0, keepdims=True, dtype=np.float64)
    return np.concatenate([total, total - by_bucket[used_mask]])


def resample_tables(tables: Sequence[NDArray[Any]], used_mask: BoolArray) -> FloatArray:
    return np.array([resample_sums(table, used_mask) for table in tables])


def compute_estimate(changes: list[FloatArray], min_variance: float = 0, min_value: float = -np.inf) -> Estimate | None:
    """Return the mean of `changes`, which has one resampled change per seed. `min_value` clips its interval."""
    value = float(np.mean([change[0] for change in changes]))
    if not np.isfinite(value):
        return None
    if not (uncertainty := _compute_standard_error(changes, min_variance)):
        return Estimate(value=value, low=None, high=None)
    error, degrees_of_freedom = uncertainty
    margin = _compute_t_quantile(degrees_of_freedom) * error
    return Estimate(value=value, low=max(value - margin, min(min_value, value)), high=value + margin)


def compute_p_value(changes: list[FloatArray], min_variance: float = 0.0) -> float:
    """Test two-sided against zero. The result is below 0.05 if the interval excludes zero, and 1 if there is none."""
    value = np.mean([change[0] for change in changes])
    if not value or not (uncertainty := _compute_standard_error(changes, min_variance)):
        return 1.0
    error, degrees_of_freedom = uncertainty
    return float(2 * stdtr(degrees_of_freedom, -abs(value) / error)) if error else 0.0


def select_significant[K](p_values: dict[K, float]) -> set[K]:
    """Return the keys that are significant by Holm's method, at a family-wise error rate of 5%."""
    ranked = sorted(p_values, key=p_values.__getitem__)
    failed = (rank for rank, key in enumerate(ranked) if p_values[key] * (len(ranked) - rank) > 0.05)
    return set(ranked[: next(failed, None)])


def _compute_standard_error(changes: list[FloatArray], min_variance: float) -> tuple[float, float] | None:
    """Return the standard error and its degrees of freedom, or None if the jackknife is undefined."""
    if any(len(change) <= _MIN_BUCKETS or not np.isfinite(change).all() for change in changes):
        return None
    # Every seed replays the same users, so only the variance between seeds shrinks with the number of seeds.
    variance, variance_of_variance = np.mean([compute_jackknife_variance(change) for change in changes], axis=0)
    variance = max(variance, min_variance)
    if len(changes) > 1:
        seed_variance = np.var([change[0] for change in changes], ddof=1) / len(changes)
        variance += seed_variance
        variance_of_variance += 2 * seed_variance**2 / (len(changes) - 1)
    # Satterthwaite's degrees of freedom, which are few if a few users or seeds contribute most of the variance.
    return np.sqrt(variance), max(2 * variance**2 / variance_of_variance, 1.0) if variance_of_variance else np.inf


def compute_jackknife_variance(resampled: FloatArray) -> tuple[float, float]:
    """Return the variance of the statistic, and the variance of that estimate."""
    replicates = resampled[1:]
    bucket_count = len(replicates)
    squares = (replicates - replicates.mean()) ** 2 * ((bucket_count - 1) / bucket_count)
    return squares.sum(), max(bucket_count * squares.var(), 2 * squares.sum() ** 2 / (bucket_count - 1))


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return Student's 97.5% quantile to within 0.3%. The series avoids importing SciPy in every run."""
    return float(np.polyval([0.125, 0.2954, 0.9889, 1.5895, 2.5558, 2.8225, 2.37227, 1.959964], 1 / degrees_of_freedom))


def pair_by_seed(treatment: PerSeed, baseline: PerSeed) -> list[Pair]:
    seed_count = max(len(treatment), len(baseline))
    return [(treatment[seed % len(treatment)], baseline[seed % len(baseline)]) for seed in range(seed_count)]


@dataclass(frozen=True)
class PairedSums:
    sums: list[FloatArray]  # for each seed, of shape (treatment and baseline, replicates, columns)
    differing_ad_count: float  # a lower bound on the ads that only one arm shows
    is_cpc: bool
    has_same_pricing: bool  # the value column cannot hold both the price of a click and that of an impression
    has_value: bool

    @classmethod
    def from_pairs(cls, pairs: list[Pair], volume: Volume, corrected: bool, segment: int | None = None) -> Self:
        """Resample `segment`, or all traffic if None, at `volume`. `corrected` adds the fatigue adjustment."""
        sums, differing_counts = [], []
        for pair in pairs:
            used_masks = [(run.by_bucket[:, ROWS] > 0) | run.fatigue_adjustment.any(axis=1) for run in pair]
            used_mask = used_masks[0] | used_masks[1]
            totals = resample_tables([run.by_bucket for run in pair], used_mask)
            shares = _compute_volume_adjustments(totals, np.array([run.marginal_sums for run in pair]), volume)
            by_bucket, marginal, adjustments = zip(*(run.get_sums(segment) for run in pair), strict=True)
            pair_sums = _add_marginal_ads(resample_tables(by_bucket, used_mask), np.array(marginal), shares)
            if corrected:
                pair_sums[..., CLICKS : REVENUE + 1] += resample_tables(adjustments, used_mask)
            sums.append(pair_sums)
            differing_counts.append(np.abs(by_bucket[0][:, SHOWN] - by_bucket[1][:, SHOWN]).sum())
        treatment, baseline = pairs[0]
        is_cpc, has_same_pricing = treatment.pricing == "cpc", treatment.pricing == baseline.pricing
        return cls(sums, float(np.mean(differing_counts)), is_cpc, has_same_pricing, treatment.has_value)

    def subtract(self, segment: Self) -> Self:
        return replace(self, sums=[total - subset for total, subset in zip(self.sums, segment.sums, strict=True)])

    def compute_changes(self, metric: Metric) -> list[FloatArray]:
        """Return the resampled relative change in `metric` for each seed."""
        return [compute_relative_change(*metric.compute(pair_sums)) for pair_sums in self.sums]

    def compute_min_variance(self, metric: Metric) -> float:
        """Return the minimum variance of the change in `metric`, which is above 0 if clicks determine the metric."""
        if metric.group == "delivery" and (metric.unit != "money" or self.is_cpc):
            baseline_clicks = np.mean([baseline[0, CLICKS] for _, baseline in self.sums])
            return min(self.differing_ad_count, MIN_CLICK_VARIANCE) / baseline_clicks**2
        return 0.0

    def estimate_change(self, metric: Metric, min_value: float = -1.0) -> Estimate | None:
        if metric.unit == "money" and not (self.has_value and self.has_same_pricing):
            return None
        return compute_estimate(self.compute_changes(metric), self.compute_min_variance(metric), min_value)

    def estimate_tested_changes(self) -> dict[str, Estimate | None]:
        return {metric.change_key: self.estimate_change(metric) for metric in TESTED_METRICS}


def classify_volume(totals: FloatArray, is_paced: bool) -> Volume:
    """`totals` has the shape (seeds, 2 arms, columns)."""
    rows = totals[:, :, ROWS].clip(min=1)
    gap = np.abs(np.diff(totals[:, :, SHOWN] / rows)).max()
    if gap == 0:
        return "equal"
    return "corrected" if is_paced and gap <= max(_MAX_GAP_SHARE, _MAX_GAP_ADS / rows.max()) else "different"


def equalize_volume(sums: FloatArray, marginal: FloatArray, volume: Volume) -> FloatArray:
    """Return two arms' resampled `sums`, with each paced arm's show rate held constant as its pacer would hold it."""
    return _add_marginal_ads(sums, marginal, _compute_volume_adjustments(sums, marginal, volume))


def _compute_volume_adjustments(sums: FloatArray, marginal: FloatArray, volume: Volume) -> FloatArray:
    """Return, for each arm and replicate, the number of ads to add as a share of those at the arm's threshold."""
    show_rates, paced_mask = sums[..., SHOWN] / sums[..., ROWS], marginal[:, ROWS] > 0
    target_rates = show_rates[:, :1]
    if volume != "different":
        # An arm that follows a rule, or shows every ad, has no threshold to move, so the other arm matches its volume.
        target_rates = (target_rates if paced_mask.all() else show_rates[~paced_mask]).mean(axis=0)
    missing_ads = target_rates * sums[..., ROWS] - sums[..., SHOWN]
    return np.where(paced_mask[:, None], missing_ads / marginal[:, ROWS, None], 0)


def _add_marginal_ads(sums: FloatArray, marginal: FloatArray, shares: FloatArray) -> FloatArray:
    """Ads are added or removed at the threshold, so they have the clicks and revenue of the ads in `marginal`."""
    adjusted = sums.copy()
    adjusted[..., SHOWN : REVENUE + 1] += shares[..., None] * marginal[:, None, SHOWN:]
    return adjusted
