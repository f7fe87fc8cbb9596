"""BOPR: Bayesian online probit regression, with a Gaussian posterior for each weight. α is the prior variance."""

import math
from statistics import NormalDist

import numpy as np

from simulator.events import FloatArray, IntArray
from simulator.kernel import inline, kernel
from simulator.models.contract import Features, Sample, Values, sigmoid
from simulator.models.linear import ACCUMULATOR, WEIGHT, Block, Linear, Slots, WeightTable, compute_probabilities

_MAX_Z_SCORE = 6.5


class Bopr(Linear):
    """Weights are on the probit scale, and ACCUMULATOR is the precision gained. Only the intercept is a logit."""

    DEFAULT_RATE = 0.05
    SPARSE_ONLY = True

    def initialize(self, sample: Sample, base_logit: float) -> None:
        self.fit_scaling(sample.values)
        z_score = NormalDist().inv_cdf(float(sigmoid(np.array(base_logit))))
        self.table[0, WEIGHT] = z_score * math.sqrt(1 + self.rate * self.input_count)

    def add_logits(self, features: Features, rows: IntArray, out: FloatArray, activate: bool = False) -> FloatArray:
        out += self.intercept
        for block in self.split_blocks(len(rows)):
            slots, inputs, _ = self.expand_inputs(features, rows[block])
            _add_logits(self.table, self.rate, slots, inputs, out[block])
        return sigmoid(out) if activate else out

    def train_block(self, block: Block) -> None:
        _train_block(self.table, self.rate, block)


@inline
def _predict_row(table: WeightTable, prior: float, slots: Slots, inputs: Values, i: int) -> tuple[float, ...]:
    """Return the z-score and the standard deviation of row `i`, and the probabilities of a click and of no click."""
    mean, variance = 0.0, 1.0
    for k in range(slots.shape[1]):
        slot = min(slots[i, k], len(table) - 1)
        mean += inputs[i, k] * table[slot, WEIGHT]
        variance += inputs[i, k] ** 2 / (1 / prior + table[slot, ACCUMULATOR])
    deviation = math.sqrt(variance)
    z_score = min(max(mean / deviation, -_MAX_Z_SCORE), _MAX_Z_SCORE)
    p_click = math.erfc(-z_score / math.sqrt(2)) / 2
    return z_score, deviation, p_click, 1 - p_click


@kernel
def _add_logits(table: WeightTable, prior: float, slots: Slots, inputs: Values, out: FloatArray) -> None:
    for i in range(len(slots)):
        _, _, p_click, p_no_click = _predict_row(table, prior, slots, inputs, i)
        out[i] += math.log(p_click / p_no_click)


@kernel
def _train_block(table: WeightTable, prior: float, block: Block) -> None:
    slots, inputs, labels, label_bias, logits, intercept = block
    for i in range(len(slots)):
        z_score, deviation, p_click, p_no_click = _predict_row(table, prior, slots, inputs, i)
        logits[i] += intercept + math.log(p_click / p_no_click)
        _, p_label = compute_probabilities(logits[i], label_bias, i)
        # The first two derivatives of the label's log likelihood. With unbiased labels these are BOPR's v and w.
        density = math.exp(-(z_score**2) / 2) / math.sqrt(2 * math.pi)
        slope = density / (p_click * p_no_click)
        v = (labels[i] - p_label) * slope
        w = p_label * (1 - p_label) * slope**2 + v * (z_score + density / p_click - density / p_no_click)
        w = min(max(w, 0.0), 0.999)
        for k in range(slots.shape[1]):
            precision = 1 / prior + table[slots[i, k], ACCUMULATOR]
            step = inputs[i, k] / (precision * deviation)
            table[slots[i, k], WEIGHT] += step * v
            table[slots[i, k], ACCUMULATOR] = precision / (1 - step * inputs[i, k] / deviation * w) - 1 / prior
