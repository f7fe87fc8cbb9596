"""A linear layer that learns online. Each optimizer is a subclass of it, registered in optimizers/."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from simulator.events import BoolArray, FloatArray, IntArray, ensure_capacity
from simulator.kernel import inline, kernel
from simulator.models.contract import MAX_LOGIT, Examples, FeatureLayout, Features, Ids, Sample, Values, fit_logit_shift

WeightTable = NDArray[np.floating]
Slots = NDArray[np.uint32]

# The table's columns. ACCUMULATOR grows with a weight's examples, in a unit that each optimizer defines.
WEIGHT, ACCUMULATOR = 0, 1
MIN_RATE = 1e-5  # from He et al. (2014)

# A numeric feature's slots: its slope, missing, zero, and for each sign two bins an octave from 2**-12 to 2**40.
_BINS_PER_SIGN = 104
NUMERIC_SLOTS = 3 + 2 * _BINS_PER_SIGN
_CENTER, _SCALE, _BINNED = range(3)
_MAX_BLOCK_INPUTS = 2**15  # inputs that are expanded at once, so that they stay in the CPU cache

# An optimizer's input: the table slots and the input values of each example, the labels, the label bias, the base
# logits and the layer's intercept. A named tuple is slower to pass to a kernel.
Block = tuple[Slots, Values, BoolArray, FloatArray, FloatArray, float]


class Linear(ABC):
    """A row's inputs are the bias, a slope and a bin for each numeric feature, and a weight for each category column.

    The table's slots are the bias, those of the numeric features, one for each category column's missing value, an
    empty one for padding, and then one for each id. The last slot is empty too, and is read for unseen ids.
    """

    DEFAULT_RATE: ClassVar[float]  # the default of --learning-rate
    COLUMN_COUNT: ClassVar[int] = 2  # of the table
    DTYPE: ClassVar[type[np.floating]] = np.float64  # float32 is faster, but loses tiny steps and large counts
    SPARSE_ONLY: ClassVar[bool] = False  # whether it suits sparse ids only, and so no head over extracted features

    def __init__(self, rate: float | None, layout: FeatureLayout, binned: bool = True) -> None:
        self.rate, self.layout = rate or self.DEFAULT_RATE, layout
        numeric_count, columns = len(layout.numeric), np.arange(len(layout.categories))
        self.input_count = 1 + 2 * numeric_count + len(columns)
        self._block_rows = _MAX_BLOCK_INPUTS // self.input_count + 1
        self.missing_base = 1 + numeric_count * NUMERIC_SLOTS
        self.id_base = self.missing_base + len(columns)  # an id's slot is this plus the id
        self.table: WeightTable = np.zeros((self.id_base + 2, self.COLUMN_COUNT), self.DTYPE)
        # The slot of id 0 in each column. In a list's later columns, id 0 is padding and not a missing value.
        self._missing = np.where(layout.first_columns == columns, self.missing_base + columns, self.id_base)
        # Slope inputs are 0 until `fit_scaling` is called.
        self._scaling = np.tile(np.array([0, 0, binned], np.float32), (numeric_count, 1))
        # Kept out of the table, so that the bias stays near 0, where float32 resolves small steps.
        self.intercept = 0.0

    @abstractmethod
    def train_block(self, block: Block) -> None:
        """Update the table with each example in order."""

    def copy(self) -> Self:
        clone = copy(self)
        clone.table = self.table.copy()
        return clone

    def fit_scaling(self, values: Values) -> None:
        self._scaling = self._scaling.copy()
        for column, scaling in enumerate(self._scaling):
            observed = values[:: len(values) // 20_000 + 1, column].astype(np.float64)
            observed = observed[~np.isnan(observed)]
            if len(observed) and observed.std() > 1e-30:
                scaling[[_CENTER, _SCALE]] = observed.mean(), 0.5 / observed.std()

    def initialize(self, sample: Sample, base_logit: float) -> None:
        """Prepare for the first build, on `sample`."""
        self.fit_scaling(sample.values)
        self.intercept += base_logit

    def update_priors(self, sample: Sample) -> None:  # noqa: B027
        """A hook that each build calls after the layer has learned `sample`."""

    def recalibrate(self, examples: Examples, logits: FloatArray) -> None:
        """Refit the intercept on `examples`. After a pass, the bias has the noise of the last few clicks."""
        self.add_logits(examples.features, examples.rows, logits)
        self.intercept += fit_logit_shift(logits, examples)

    def add_logits(self, features: Features, rows: IntArray, out: FloatArray, activate: bool = False) -> FloatArray:
        """Add each row's logit to `out`. With `activate`, apply the sigmoid to the sums."""
        ids, values = features.ids, features.values
        _add_logits(self.table, self.intercept, self._scaling, self._missing, ids, values, rows, out, activate)
        return out

    def learn(self, examples: Examples, logits: FloatArray) -> FloatArray:
        """Take one step for each example, on top of `logits`. Adds to `logits` the layer's output before each step."""
        features, rows, labels, label_bias = examples
        if len(rows) > self._block_rows:
            for block in self.split_blocks(len(rows)):
                self.learn(examples.select(block), logits[block])
            return logits
        slots, inputs, max_slot = self.expand_inputs(features, rows)
        self.table = ensure_capacity(self.table, max_slot + 2)
        self.train_block((slots, inputs, labels, label_bias, logits, self.intercept))
        return logits

    def split_blocks(self, row_count: int) -> list[slice]:
        return [slice(start, start + self._block_rows) for start in range(0, row_count, self._block_rows)]

    def expand_inputs(self, features: Features, rows: IntArray) -> tuple[Slots, Values, int]:
        """Return the slot and the value of each input of each row, and the maximum slot, which may exceed the table."""
        return _expand_inputs(self._scaling, self._missing, features.ids, features.values, rows)

    def compute_importance(self, features: Features) -> FloatArray:
        """Return the mean absolute deviation of each column's contribution to the logit."""
        slots, inputs, _ = self.expand_inputs(features, np.arange(len(features)))
        terms = self.table[np.minimum(slots, len(self.table) - 1), WEIGHT].astype(np.float64) * inputs
        id_start = 1 + 2 * len(self._scaling)
        return compute_deviations(np.hstack([terms[:, id_start:], terms[:, 1:id_start:2] + terms[:, 2:id_start:2]]))

    def compute_slopes(self) -> FloatArray:
        """Return the change in the logit for one unit of each numeric feature."""
        return self.table[1 : self.missing_base : NUMERIC_SLOTS, WEIGHT].astype(np.float64) * self._scaling[:, _SCALE]


def compute_deviations(matrix: NDArray[np.floating]) -> FloatArray:
    """Return the mean absolute deviation of each column."""
    return np.abs(matrix - matrix.mean(axis=0)).mean(axis=0)


def _build_bin_table() -> NDArray[np.uint8]:
    """A float32's first ten bits are its sign and its half-octave. Zero has none set, and NaN all but the sign."""
    negative, half_octave = np.divmod(np.arange(1024), 512)
    bins = 3 + np.clip(half_octave - 2 * (127 - 12), 0, _BINS_PER_SIGN - 1) + _BINS_PER_SIGN * negative
    return np.select([half_octave >= 510, half_octave == 0], [1, 2], bins).astype(np.uint8)


_BIN_BY_LEADING_BITS = _build_bin_table()


@inline
def _encode_numeric(values: Values, row: Any, column: int, scaling: Values) -> tuple[Any, Any, Any]:
    """Return a numeric feature's slope slot, bin slot and standardized value."""
    slope_slot, value = np.uint64(1 + column * NUMERIC_SLOTS), np.float32(values[row, column])
    scaled = (value - scaling[column, _CENTER]) * scaling[column, _SCALE]
    scaled = np.float32(0) if np.isnan(scaled) else scaled
    bin_offset = _BIN_BY_LEADING_BITS[value.view(np.uint32) >> np.uint32(22)]
    return slope_slot, slope_slot + bin_offset, min(max(scaled, np.float32(-1.5)), np.float32(1.5))


@inline
def _get_id_slot(ids: Ids, row: Any, column: int, missing: IntArray, id_base: int) -> Any:
    id_, missing_slot = ids[row, column], missing[column]
    return np.uint64(id_base + id_ if id_ else missing_slot)


@inline
def scalar_sigmoid(logit: float) -> float:
    return 1 / (1 + np.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT)))


@inline
def compute_probabilities(logit: float, label_bias: FloatArray, i: int) -> tuple[float, float]:
    """Return the click probability of example `i`, and the probability that its label is positive."""
    inverse_odds, row = np.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT)), min(i, len(label_bias) - 1)
    return 1 / (1 + inverse_odds), label_bias[row, 0] / (label_bias[row, 0] + 1 - label_bias[row, 1] + inverse_odds)


@inline
def forward(table: WeightTable, block: Block, i: int) -> tuple[float, float, float]:
    """Add the layer's output to the logit of example `i` in `block`.

    Returns the gradient of the log loss with respect to that logit, the score, and the probability of a positive label.
    """
    slots, inputs, labels, label_bias, logits, intercept = block
    logit = np.float32(0)
    for k in range(slots.shape[1]):
        logit += table[slots[i, k], WEIGHT] * inputs[i, k]
    logits[i] += intercept + logit
    score, probability = compute_probabilities(logits[i], label_bias, i)
    return probability - labels[i], score, probability


@kernel
def _expand_inputs(
    scaling: Values, missing: IntArray, ids: Ids, values: Values, rows: IntArray
) -> tuple[Slots, Values, int]:
    id_start, id_base = 1 + 2 * len(scaling), 1 + len(scaling) * NUMERIC_SLOTS + len(missing)
    slots = np.empty((len(rows), id_start + len(missing)), np.uint32)
    inputs, max_slot = np.empty(slots.shape, np.float32), np.uint64(0)
    for i in range(len(rows)):
        row, slots[i, 0], inputs[i, 0] = np.uint64(rows[i]), 0, 1
        for column in range(len(scaling)):
            k = np.uint64(1 + 2 * column)
            slots[i, k], slots[i, k + np.uint64(1)], inputs[i, k] = _encode_numeric(values, row, column, scaling)
            inputs[i, k + np.uint64(1)] = scaling[column, _BINNED]
        for column in range(len(missing)):
            k, slot = np.uint64(id_start + column), _get_id_slot(ids, row, column, missing, id_base)
            slots[i, k], inputs[i, k] = slot, slot != np.uint64(id_base)
            max_slot = max(max_slot, slot)
    return slots, inputs, int(max_slot)


@kernel
def _add_logits(
    table: WeightTable,
    intercept: float,
    scaling: Values,
    missing: IntArray,
    ids: Ids,
    values: Values,
    rows: IntArray,
    out: FloatArray,
    activate: bool,
) -> None:
    id_base, last_slot = 1 + len(scaling) * NUMERIC_SLOTS + len(missing), np.uint64(len(table) - 1)
    for i in range(len(rows)):
        row, logit = np.uint64(rows[i]), table[0, WEIGHT]
        for column in range(len(missing)):
            logit += table[min(_get_id_slot(ids, row, column, missing, id_base), last_slot), WEIGHT]
        for column in range(len(scaling)):
            slope_slot, bin_slot, scaled = _encode_numeric(values, row, column, scaling)
            logit += table[bin_slot, WEIGHT] + table[slope_slot, WEIGHT] * scaled
        out[i] += intercept + logit
    if activate:
        for i in range(len(rows)):
            out[i] = scalar_sigmoid(out[i])
