"""The interface between the engine and a model, and the label-bias arithmetic that all models share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from simulator.events import BoolArray, Columns, FloatArray, IntArray

# One row for each impression. Ids number category values from 1, with 0 for missing. Values are NaN where missing.
Ids = NDArray[np.int32]
Values = NDArray[np.float32]
RawCells = NDArray[np.int64]

MAX_LOGIT = 25.0  # logits are clipped to this magnitude, so that the log loss is always finite
MIN_SCORE = np.exp(-MAX_LOGIT)
_INTERCEPT_PRIOR = 10.0  # the weight, in clicks, of the current intercept in a recalibration


@dataclass(frozen=True)
class FeatureLayout:
    """The names of the columns that a model may read. `Values` may have further columns, which it must ignore."""

    categories: tuple[str, ...]
    numeric: tuple[str, ...]

    @property
    def first_columns(self) -> IntArray:
        """For each category column, the index of the first one of that name. A list-valued feature has several."""
        return np.array([self.categories.index(name) for name in self.categories], np.int64)


class PluginRows(NamedTuple):
    """The input of a user-defined batch model."""

    ids: Ids  # a column for each of `categories`; values are numbered from 1 across all columns, and 0 is missing
    values: Values  # a column for each of `quantities`; NaN is missing
    categories: tuple[str, ...]
    quantities: tuple[str, ...]


@dataclass(frozen=True)
class Features(Columns):
    """The input of a model, with one row for each impression."""

    ids: Ids
    values: Values
    _: KW_ONLY
    raw_cells: RawCells | None = None  # the `log_columns` of a learning plug-in, encoded by `RawColumnCodec`
    fixed_score: FloatArray | None = None  # the score of a model that does not learn, computed when the row is read


def gather_features(selections: Sequence[tuple[Features, IntArray]]) -> Features:
    """Copy the rows of each (features, row indices) pair into one `Features`, without the fields of a subclass."""
    columns = {}
    for name in _FEATURE_FIELDS:
        if getattr(selections[0][0], name) is not None:
            arrays = [getattr(features, name).take(rows, axis=0) for features, rows in selections]
            columns[name] = np.concatenate(arrays)
    return Features(**columns)


_FEATURE_FIELDS = tuple(field.name for field in fields(Features))


class Examples(NamedTuple):
    """Labelled `rows` of `features`, in training order.

    Sampling and late clicks bias the labels: an ad with click probability p has a positive label with odds
    `gain * p / (1 - coverage * p)`. `label_bias` holds (gain, coverage) for each example, or one pair for all. A model
    corrects for it, so that its scores always estimate p.
    """

    features: Features
    rows: IntArray
    labels: BoolArray
    label_bias: FloatArray

    def select(self, index: slice | IntArray) -> Examples:
        features, rows, labels, label_bias = self
        return Examples(features, rows[index], labels[index], label_bias[index] if len(label_bias) > 1 else label_bias)


@dataclass(frozen=True)
class Sample(Features):
    """Features with their labels, oldest first."""

    labels: BoolArray
    label_bias: FloatArray

    @property
    def examples(self) -> Examples:
        return Examples(self, np.arange(len(self)), self.labels, self.label_bias)


@dataclass(frozen=True)
class TrainingSet:
    """The rows of the offline log whose labels had not matured at the previous retrain."""

    sample: Sample
    matured_count: int  # the leading rows whose labels are final; the next retrain receives the others again
    recent_start: int  # the index of the first row that is recent enough to recalibrate on
    is_downsampled: bool  # whether the row budget has ever excluded examples that the live model learned


class Model(Protocol):
    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        """Return the click probabilities of `rows`. It must be pure and row-wise."""

    def learn(self, examples: Examples) -> None: ...

    def retrain(self, training: TrainingSet, live: Self) -> Self:
        """Return the next build, without modifying this one. `live` is the model that is serving."""

    def copy(self) -> Self:
        """Return a model that learns independently of this one."""

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        """Map each measure ("weight", "gain") to a value for each column of the layout, evaluated on `features`."""


def sigmoid(logits: FloatArray) -> FloatArray:
    return 1 / (1 + np.exp(-np.clip(logits, -MAX_LOGIT, MAX_LOGIT)))


def compute_label_probabilities(scores: FloatArray, label_bias: FloatArray) -> FloatArray:
    """Return the probability of a positive label, given the true click probabilities in `scores`."""
    positive = label_bias[:, 0] * scores
    return positive / (positive + 1 - label_bias[:, 1] * scores)


def compute_label_logits(logits: FloatArray, label_bias: FloatArray) -> FloatArray:
    probability = np.clip(compute_label_probabilities(sigmoid(logits), label_bias), 1e-12, 1 - 1e-12)
    return np.log(probability / (1 - probability))


def fit_step_size(
    logits: FloatArray, direction: FloatArray | float, labels: BoolArray, label_bias: FloatArray, prior: float = 0.05
) -> float:
    """Return the multiple of `direction` that, added to `logits`, fits `labels` best. `prior` is an L2 penalty."""
    step = 0.0
    for _ in range(30):
        expected = compute_label_probabilities(sigmoid(logits + step * direction), label_bias)
        slope = np.sum(direction * (labels - expected)) - prior * step
        delta = float(np.clip(slope / (np.sum(direction**2 * expected * (1 - expected)) + prior), -1.5, 1.5))
        step += delta
        if abs(delta) < 1e-3:
            break
    return step


def fit_logit_shift(logits: FloatArray, examples: Examples) -> float:
    """Return the constant to add to `logits`, so that they predict as many clicks as `examples` has."""
    return fit_step_size(logits, 1.0, examples.labels, examples.label_bias, _INTERCEPT_PRIOR)


def fit_base_logit(sample: Sample) -> float:
    """Return the constant logit that fits the labels of `sample` best."""
    negative_weight = np.sum(sample.label_bias[:, 0], where=~sample.labels)
    initial = float(np.log((np.count_nonzero(sample.labels) + 0.5) / (negative_weight + 0.5)))
    return initial + fit_step_size(np.full(len(sample), initial), 1.0, sample.labels, sample.label_bias)
