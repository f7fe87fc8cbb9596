"""Principal components of the one-hot encoding of the most frequent category values and numeric bins."""

import numpy as np
from numpy.typing import NDArray

from simulator.events import FloatArray, IntArray
from simulator.kernel import kernel
from simulator.models.contract import FeatureLayout, Features, Values
from simulator.models.cost import COMPONENT_COUNT
from simulator.models.extractors.binner import BIN_COUNT, Binner
from simulator.models.extractors.contract import Extractor, FittingRows
from simulator.models.linear import Linear, compute_deviations
from simulator.specs import Hyperparameters

_MAX_INDICATORS = 512  # over all columns
_BLOCK_ROWS = 8192


class PcaExtractor(Extractor):
    def __init__(self, parameters: Hyperparameters, layout: FeatureLayout, rows: FittingRows) -> None:
        self._binner = Binner.fit(rows, layout, rows.logits)
        bins = self._binner.transform(rows, np.arange(len(rows)), rows.logits)[:, :-1]
        counts = np.bincount((bins + BIN_COUNT * np.arange(bins.shape[1])).ravel(), minlength=BIN_COUNT * bins.shape[1])
        frequent = np.argsort(-counts, kind="stable")[: min(_MAX_INDICATORS, np.count_nonzero(counts))]
        columns, bin_indices = np.divmod(frequent, BIN_COUNT)
        gram = np.zeros((len(frequent), len(frequent)))
        for start in range(0, len(bins), _BLOCK_ROWS):
            one_hot = (bins[start : start + _BLOCK_ROWS, columns] == bin_indices).astype(np.float32)
            gram += one_hot.T @ one_hot  # sums of 0 and 1 are exact in any order
        means = counts[frequent] / len(bins)
        variances, axes = np.linalg.eigh(gram / len(bins) - np.outer(means, means))
        axes = axes[:, variances > 1e-6][:, ::-1][:, :COMPONENT_COUNT]
        self._loadings = np.zeros((bins.shape[1], BIN_COUNT, axes.shape[1]), np.float32)
        # Rounding removes the low bits, in which linear algebra libraries differ.
        self._loadings[columns, bin_indices] = axes.round(4)

    def extract(self, features: Features, rows: IntArray, logits: FloatArray) -> Features:
        components = _project_bins(self._loadings, self._binner.transform(features, rows, logits))
        return Features(np.empty((len(rows), 0), np.int32), components)

    def compute_importance(self, head: Linear | None, features: Features) -> dict[str, FloatArray]:
        assert head, "only a ResidualModel drops its head"
        bins = self._binner.transform(features, np.arange(len(features)), np.zeros(len(features)))[:, :-1]
        weights = (self._loadings * head.compute_slopes()).sum(axis=2)
        return {"weight": compute_deviations(weights[np.arange(bins.shape[1]), bins])}


@kernel
def _project_bins(loadings: NDArray[np.float32], bins: NDArray[np.uint8]) -> Values:
    out = np.zeros((len(bins), loadings.shape[2]), np.float32)
    for i in range(len(bins)):
        for column in range(len(loadings)):
            bin_index = bins[i, column]
            for component in range(loadings.shape[2]):
                out[i, component] += loadings[column, bin_index, component]
    return out
