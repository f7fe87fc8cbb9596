"""Gradient descent with the five learning-rate schedules of He et al. (2014), and FTRL-Proximal."""

import numpy as np

from simulator.kernel import kernel
from simulator.models.linear import ACCUMULATOR, MIN_RATE, WEIGHT, Block, Linear, WeightTable, forward

FTRL_L1 = 0.1
_L1_RESIDUAL = 2  # the table column with the part of the accumulated gradient that the L1 penalty cancels


class PerWeight(Linear):
    """Rate α / n, where n counts the examples that have the weight's feature."""

    DEFAULT_RATE = 0.01
    POWER = 1.0  # the exponent of n: 1, 0.5 or 0
    PER_WEIGHT_COUNT = True  # if False, n is the count of the bias, which every example has

    def train_block(self, block: Block) -> None:
        _train_by_count(self.table, self.rate, self.POWER, self.PER_WEIGHT_COUNT, block)


class PerWeightSqrt(PerWeight):
    """Rate α / √n."""

    POWER = 0.5


class Global(PerWeight):
    """Rate α / √t, where t counts all examples."""

    POWER = 0.5
    PER_WEIGHT_COUNT = False


class Constant(PerWeight):
    """Rate α."""

    DEFAULT_RATE = 0.0005
    POWER = 0.0


class PerCoordinate(Linear):
    """Rate α / (1 + √Σg²), summed over the weight's gradients g."""

    DEFAULT_RATE = 0.1
    DTYPE = np.float32

    def train_block(self, block: Block) -> None:
        _train_per_coordinate(self.table, self.rate, block)


class Ftrl(Linear):
    """FTRL-Proximal, with β = 1, a small L1 penalty and no L2 penalty."""

    DEFAULT_RATE = 0.1
    COLUMN_COUNT = 3

    def train_block(self, block: Block) -> None:
        _train_ftrl(self.table, self.rate, block)


@kernel
def _train_by_count(table: WeightTable, rate: float, power: float, per_weight_count: bool, block: Block) -> None:
    slots, inputs = block[:2]
    for i in range(len(slots)):
        error = forward(table, block, i)[0]
        for k in range(slots.shape[1]):
            table[slots[i, k], ACCUMULATOR] += inputs[i, k] != 0
            count = max(table[slots[i, k if per_weight_count else 0], ACCUMULATOR], 1)
            decay = count if power == 1 else np.sqrt(count) if power else 1.0
            table[slots[i, k], WEIGHT] -= max(rate / decay, MIN_RATE) * error * inputs[i, k]


@kernel
def _train_per_coordinate(table: WeightTable, rate: float, block: Block) -> None:
    slots, inputs = block[:2]
    steps = np.empty(slots.shape[1], np.float32)
    for i in range(len(slots)):
        error = np.float32(forward(table, block, i)[0])
        for k in range(len(steps)):
            table[slots[i, k], ACCUMULATOR] = steps[k] = table[slots[i, k], ACCUMULATOR] + (error * inputs[i, k]) ** 2
        # This loop does not access the table, so that its square roots and divisions are vectorized.
        for k in range(len(steps)):
            steps[k] = max(np.float32(rate) / (np.float32(1) + np.sqrt(steps[k])), np.float32(MIN_RATE))
        for k in range(len(steps)):
            table[slots[i, k], WEIGHT] -= steps[k] * error * inputs[i, k]


@kernel
def _train_ftrl(table: WeightTable, rate: float, block: Block) -> None:
    slots, inputs = block[:2]
    for i in range(len(slots)):
        error = forward(table, block, i)[0]
        for k in range(slots.shape[1]):
            slot, gradient = slots[i, k], error * inputs[i, k]
            table[slot, ACCUMULATOR] += gradient * gradient
            inverse_rate = (1 + np.sqrt(table[slot, ACCUMULATOR])) / rate
            total = table[slot, WEIGHT] * inverse_rate + table[slot, _L1_RESIDUAL] - gradient
            table[slot, _L1_RESIDUAL] = min(max(total, -FTRL_L1), FTRL_L1)
            table[slot, WEIGHT] = (total - table[slot, _L1_RESIDUAL]) / inverse_rate
