"""Tests whether the replay of an A/B test's control group predicts the results of its treatment group.

A log contains only users who were shown an ad, so per-user metrics cover only those, in the replay too.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from replay.metrics.accumulation import DeliverySums
from replay.metrics.aggregates import BUCKET_COUNT, CLICKS, REVENUE, SHOWN, PerSeed, compute_buckets
from replay.metrics.registry import METRICS, compute_relative_change
from replay.metrics.resampling import compute_estimate, compute_p_value, resample_tables, select_significant
from replay.metrics.schema import MIN_CLICKS, Agreement, Prediction
from simulator.events import Batch, FloatArray, HashArray, ServingResult, ensure_capacity

_METRIC_NAMES = ("ads_per_user", "clicks_per_user", "ctr", "revenue_per_user")


class ObservedSums(NamedTuple):
    """The logged sums of one group of the test."""

    by_bucket: FloatArray  # the columns SHOWN to REACHED
    user_hashes: HashArray

    @classmethod
    def from_batches(cls, batches: Iterable[Batch], *, pricing: str, has_value: bool) -> Self:
        sums, hashes = DeliverySums(BUCKET_COUNT, pricing=pricing, has_value=has_value), np.zeros(1, np.uint64)
        for batch in batches:
            shown, levels = np.ones(len(batch), np.bool_), np.zeros(len(batch), np.uint8)
            cells = compute_buckets(batch.cluster).astype(np.uint32)[np.newaxis]
            sums.add_batch(batch, cells, ServingResult(np.zeros(0), shown, batch.clicked, ~shown), levels, levels)
            hashes = ensure_capacity(hashes, len(sums.reached_mask))
            hashes[batch.user] = batch.cluster
        return cls(sums.by_cell, hashes[np.flatnonzero(sums.reached_mask)])


@np.errstate(all="ignore")
def compute_agreement(
    replayed: PerSeed, control: ObservedSums, treatment: ObservedSums
) -> tuple[dict[str, Agreement], bool | None]:
    """Return the agreement of each metric, and of all jointly. `replayed` is the control under the policy.

    The prediction and the observation share the control's noise, so all three sets of sums are resampled together.
    """
    adjusted_mask = np.any([run.fatigue_adjustment.any(axis=1) for run in replayed], axis=0)
    used_mask = (control.by_bucket[:, SHOWN] + treatment.by_bucket[:, SHOWN] > 0) | adjusted_mask
    control_sums, treatment_sums = resample_tables([control.by_bucket, treatment.by_bucket], used_mask)
    plain = resample_tables([run.by_bucket for run in replayed], used_mask)
    corrected = plain.copy()
    corrected[..., CLICKS : REVENUE + 1] += resample_tables([run.fatigue_adjustment for run in replayed], used_mask)

    metrics, p_values = {}, {}
    for name in _METRIC_NAMES:
        if METRICS[name].unit == "money" and not replayed[0].has_value:
            continue
        observed, predicted, uncorrected = (
            compute_relative_change(METRICS[name].compute(sums), METRICS[name].compute(control_sums))
            for sums in (treatment_sums, corrected, plain)
        )
        can_judge = name == "ads_per_user" or not has_too_few_clicks(replayed, treatment)
        metrics[name] = Agreement(
            **dict(_build_prediction(predicted, observed, can_judge)),
            observed=compute_estimate([observed], min_value=-1),
            plain=_build_prediction(uncorrected, observed, can_judge) if adjusted_mask.any() else None,
        )
        p_values[name] = compute_p_value(list(predicted - observed))
    is_conclusive = all(agreement.agrees is not None for agreement in metrics.values())
    return metrics, not select_significant(p_values) if is_conclusive else None


def has_too_few_clicks(replayed: PerSeed, treatment: ObservedSums) -> bool:
    return any(group.by_bucket[:, CLICKS].sum() < MIN_CLICKS for group in (replayed[0], treatment))


def _build_prediction(predicted: FloatArray, observed: FloatArray, can_judge: bool) -> Prediction:
    difference = compute_estimate(list(predicted - observed))
    agrees = not difference.sign if can_judge and difference and difference.low is not None else None
    return Prediction(predicted=compute_estimate(list(predicted), min_value=-1), difference=difference, agrees=agrees)
