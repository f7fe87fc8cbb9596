"""The default optimizer. It estimates the variance of each column's weights, and scales the column's steps by it.

Users differ more than regions do, so a common rate either learns a rare user too slowly or fits a rare region's noise.
"""

import numpy as np
from numpy.typing import NDArray

from simulator.events import FloatArray, IntArray, ensure_capacity
from simulator.kernel import kernel
from simulator.models.contract import FeatureLayout, Ids, Sample, Values
from simulator.models.linear import ACCUMULATOR, NUMERIC_SLOTS, WEIGHT, Block, Linear, WeightTable, forward

_TRIAL_COUNT = 2
_TRIAL_ROWS = 100_000
_PRIOR_SUPPORT = 3  # the initial variance counts as this many precisely estimated weights
# Clicks come in bursts, which inflates the apparent variance between users. Hence the upper bound.
_MIN_VARIANCE, _MAX_VARIANCE = 0.002, 0.4
_MAX_UPDATE_FACTOR = 2.5  # by which one call of `update_priors` can change a variance


class Adaptive(Linear):
    """ACCUMULATOR is a weight's posterior precision minus its prior precision."""

    DEFAULT_RATE = 0.4
    DTYPE = np.float32
    SPARSE_ONLY = True

    def __init__(self, rate: float | None, layout: FeatureLayout, binned: bool = True) -> None:
        super().__init__(rate, layout, binned)
        numeric_count = len(layout.numeric)
        # The prior variance of each input's weights. The more inputs there are, the less each can contribute.
        self._variances = self._initial = np.full(self.input_count, min(0.1, 2 / self.input_count), np.float32)
        # Numeric features tend to be correlated, and a bin only corrects its slope.
        self._initial[1 : 1 + 2 * numeric_count] *= np.tile([0.5, 0.1], numeric_count)
        # Ads and sites drift, so their steps decay slowly. The effect of a numeric feature drifts far less.
        self._floors = np.full(self.input_count, self.rate, np.float32)
        self._floors[1 : 1 + 2 * numeric_count] /= 4
        # For each slot, the input whose variance it shares. It is 0 for the bias, the slopes and the missing values,
        # which have no comparable weights to estimate a variance from, and keep the initial one.
        self._groups = np.zeros(len(self.table), np.int32)
        self._groups[1 : self.missing_base] = np.repeat(np.arange(1, numeric_count + 1) * 2, NUMERIC_SLOTS)
        self._groups[1 : self.missing_base : NUMERIC_SLOTS] = 0

    def train_block(self, block: Block) -> None:
        _train_block(self.table, self._variances, self._floors, self.missing_base, self.id_base, block)

    def initialize(self, sample: Sample, base_logit: float) -> None:
        super().initialize(sample, base_logit)
        latest = sample[-_TRIAL_ROWS:]
        for _ in range(_TRIAL_COUNT):
            trial = self.copy()
            trial.learn(latest.examples, np.zeros(len(latest)))
            trial.update_priors(latest)
            self._variances = trial._variances

    def update_priors(self, sample: Sample) -> None:
        """Estimate each column's variance from its weights, by one step of Fisher scoring."""
        previous, id_start = self._variances, 1 + 2 * len(self.layout.numeric)
        # The columns of a list-valued feature share their ids, and so their variance.
        input_groups = np.concatenate([np.arange(id_start), id_start + self.layout.first_columns])
        self._groups = ensure_capacity(self._groups, len(self.table)).copy()
        _assign_groups(self._groups[self.id_base :], sample.ids, input_groups[id_start:])
        signal, support = _compute_variance_sums(self.table, self._groups, previous)
        estimate = (signal + _PRIOR_SUPPORT * self._initial) / (support + _PRIOR_SUPPORT)
        estimate = np.clip(estimate, previous / _MAX_UPDATE_FACTOR, previous * _MAX_UPDATE_FACTOR)
        self._variances = np.clip(estimate, _MIN_VARIANCE, _MAX_VARIANCE).astype(np.float32)[input_groups]
        _rescale_weights(self.table, self._groups, previous, self._variances)


@kernel
def _train_block(
    table: WeightTable, variances: Values, floors: Values, missing_base: int, id_base: int, block: Block
) -> None:
    slots, inputs = block[:2]
    input_count, one = slots.shape[1], np.float32(1)
    precisions, steps = np.empty(input_count, np.float32), np.empty(input_count, np.float32)
    for i in range(len(slots)):
        for k in range(input_count):
            precisions[k] = table[slots[i, k], ACCUMULATOR]
        error, score, probability = forward(table, block, i)
        # This loop does not access the table, so that its square roots and divisions are vectorized.
        bias_variance = variances[0]
        for k in range(input_count):
            variance = variances[k]
            is_missing = np.uint32(slots[i, k] - missing_base) < np.uint32(id_base - missing_base)
            variance = bias_variance if is_missing else variance
            decay = one / np.sqrt(one + variance * precisions[k])
            steps[k] = variance * decay * max(decay, floors[k]) * inputs[i, k]
        logit_step = np.float32(0)
        for k in range(input_count):
            logit_step += steps[k] * inputs[i, k]
        damping = 1 / (1 + probability * (1 - probability) * logit_step)
        gradient, hessian = np.float32(error * damping), np.float32(probability * (1 - probability) * damping)
        # Steps that are symmetric in log-odds would raise the mean score of known ids above that of new ones, and the
        # bias would fall to compensate. The curvature term keeps each step symmetric in probability.
        curvature = np.float32(0.5 - score) * gradient * gradient
        for k in range(input_count):
            slot, step, value = slots[i, k], steps[k], inputs[i, k]
            table[slot, WEIGHT] -= step * (gradient + step * curvature)
            table[slot, ACCUMULATOR] += hessian * value * value


@kernel
def _assign_groups(id_groups: NDArray[np.int32], ids: Ids, column_groups: IntArray) -> None:
    for row in range(len(ids)):
        for column in range(len(column_groups)):
            id_groups[np.uint32(ids[row, column])] = column_groups[column]


@kernel
def _compute_variance_sums(table: WeightTable, groups: NDArray[np.int32], variances: Values) -> FloatArray:
    sums = np.zeros((2, len(variances)))
    for slot in range(len(table)):
        group, weight, precision = groups[slot], table[slot, WEIGHT], table[slot, ACCUMULATOR]
        if group:
            posterior_variance = 1 / (1 / variances[group] + precision)
            # With less than one expected click, a weight mostly reflects whether a click happened to occur.
            reliability = precision / (precision + 1)
            sums[0, group] += reliability * (weight**2 - precision * posterior_variance**2)
            sums[1, group] += reliability * (precision * posterior_variance) ** 2
    return sums


@kernel
def _rescale_weights(table: WeightTable, groups: NDArray[np.int32], old: Values, new: Values) -> None:
    """Convert each weight from the posterior mean under the `old` prior variances to that under the `new` ones."""
    for slot in range(len(table)):
        group, precision = groups[slot], table[slot, ACCUMULATOR]
        if group:
            table[slot, WEIGHT] *= (1 / old[group] + precision) / (1 / new[group] + precision)
