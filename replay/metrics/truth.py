"""The expected results of an arm in a synthetic world, where each ad's true click probability is known."""

import numpy as np

from replay.metrics.registry import DELIVERY_METRICS, to_finite
from replay.metrics.resampling import equalize_volume
from replay.metrics.schema import Volume
from simulator.events import FloatArray, ServingResult


class ExpectedSums:
    """The columns ROWS to REVENUE, with click probabilities in place of clicks."""

    def __init__(self, pricing: str) -> None:
        self.sums, self.marginal_sums = np.zeros((1, 4)), np.zeros(4)
        self._is_cpc = pricing == "cpc"

    def add_batch(self, served: ServingResult, probability: FloatArray, value: FloatArray) -> None:
        if_shown = np.array([np.ones(len(value)), probability, value * (probability if self._is_cpc else 1)])
        self.sums += [len(value), *(if_shown @ served.shown)]
        self.marginal_sums += [served.near_threshold.sum(), *(if_shown @ served.near_threshold)]


@np.errstate(all="ignore")
def compute_true_changes(
    treatment: list[ExpectedSums], baseline: list[ExpectedSums], volume: Volume
) -> dict[str, float | None]:
    """Return the changes in CTR, clicks and revenue, averaged over the seeds."""
    equalized = []
    for pair in zip(treatment, baseline, strict=True):
        sums, marginal = np.array([run.sums for run in pair]), np.array([run.marginal_sums for run in pair])
        equalized.append(equalize_volume(sums, marginal, volume))
    treatment_sums, baseline_sums = np.stack(equalized, axis=1)
    return {
        metric.change_key: to_finite(np.mean(metric.compute(treatment_sums) / metric.compute(baseline_sums)) - 1)
        for metric in DELIVERY_METRICS
    }
