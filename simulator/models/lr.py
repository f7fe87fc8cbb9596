"""Logistic regression on every id and numeric feature."""

from copy import copy
from itertools import pairwise
from typing import Self

import numpy as np

from simulator.events import FloatArray, IntArray, ensure_capacity
from simulator.kernel import kernel
from simulator.models.contract import Examples, FeatureLayout, Features, Ids, Sample, TrainingSet, fit_base_logit
from simulator.models.linear import ACCUMULATOR, Linear, WeightTable
from simulator.models.optimizers import get_optimizer
from simulator.specs import Hyperparameters

_FORECAST_BLOCK_COUNT = 64
_RARE_ID_ROWS = 10  # an id with fewer rows in a retrain's sample is rare


class LogisticRegression:
    """Keeps the serving `layer`, and a second layer that is trained on matured offline labels only.

    A retrain starts from the second, which discards the joiner's wrong labels and nothing else.
    """

    def __init__(self, parameters: Hyperparameters, layout: FeatureLayout) -> None:
        self.layer = get_optimizer(parameters.optimizer)(parameters.learning_rate, layout)
        self._matured = self.layer.copy()
        self.is_built = False

    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        return self.layer.add_logits(features, rows, np.zeros(len(rows)), True)

    def learn(self, examples: Examples) -> None:
        self.layer.learn(examples, np.zeros(len(examples.rows)))

    def copy(self) -> Self:
        clone = copy(self)
        clone.layer = self.layer.copy()
        return clone

    def retrain(self, training: TrainingSet, live: Self, forecasts: FloatArray | None = None) -> Self:
        """`forecasts`, if given, receives each row's logit from before the model learned the row's block."""
        sample, model = training.sample, copy(self)
        model._matured = self._matured.copy()
        if not self.is_built:
            model._matured.initialize(sample, fit_base_logit(sample))
            model.is_built = True
        _train_range(model._matured, sample, 0, training.matured_count, forecasts)
        model._matured.update_priors(sample[: training.matured_count])
        model.layer = layer = model._matured.copy()
        _train_range(layer, sample, training.matured_count, len(sample), forecasts)
        if training.is_downsampled:
            layer.table = ensure_capacity(layer.table, len(live.layer.table))
            _restore_rare_ids(layer.table[layer.id_base :], live.layer.table[layer.id_base :], sample.ids)
        recent = sample[training.recent_start :]
        layer.recalibrate(recent.examples, np.zeros(len(recent)))
        return model

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        return {"weight": self.layer.compute_importance(features)}


def _train_range(layer: Linear, sample: Sample, start: int, stop: int, forecasts: FloatArray | None) -> None:
    block_count = 1 if forecasts is None else _FORECAST_BLOCK_COUNT
    for low, high in pairwise([*range(start, stop, len(sample) // block_count + 1), stop]):
        examples = sample[low:high].examples
        if forecasts is not None:
            forecasts[low:high] = layer.add_logits(examples.features, examples.rows, np.zeros(high - low))
        layer.learn(examples, np.zeros(high - low))


@kernel
def _restore_rare_ids(retrained: WeightTable, live: WeightTable, ids: Ids) -> None:
    """Copy from `live` the weights of ids that are rare in the downsampled `ids`, where `live` had more examples."""
    counts = np.zeros(len(retrained), np.int32)
    for sample_id in ids.ravel():
        counts[np.uint32(sample_id)] += 1
    for id_ in range(len(live)):
        if counts[id_] < _RARE_ID_ROWS and live[id_, ACCUMULATOR] > 1.5 * retrained[id_, ACCUMULATOR]:
            for column in range(live.shape[1]):
                retrained[id_, column] = live[id_, column]
