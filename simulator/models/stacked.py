"""A linear head on the features of an extractor that each retrain refits, with or without a base LR."""

from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from simulator.events import BoolArray, FloatArray, IntArray
from simulator.kernel import kernel
from simulator.models.contract import Examples, FeatureLayout, Features, TrainingSet, fit_base_logit, fit_step_size
from simulator.models.extractors.contract import Extractor, FitExtractor, FittingRows, create_head
from simulator.models.linear import WEIGHT, Linear
from simulator.models.lr import LogisticRegression
from simulator.specs import Hyperparameters

_HELD_OUT_FRACTION = 0.15
_NEGATIVES_PER_CLICK = 5
_SHRINKAGE_PRIOR = 10.0  # the L2 penalty that pulls a new head's shrinkage factor towards 0
_MIN_SHRINKAGE = 0.1  # with a smaller factor, an extractor contributes too little to be run


class StandaloneModel:
    """An extractor and its head, with no base model. It predicts 0.5 until the first build."""

    def __init__(
        self, parameters: Hyperparameters, layout: FeatureLayout, fit_extractor: FitExtractor, online: bool
    ) -> None:
        self._parameters, self._layout, self._fit_extractor, self._online = parameters, layout, fit_extractor, online
        self._retained: FittingRows | None = None
        self._extractor = Extractor()
        self._head = create_head(parameters)

    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        return self._extractor.predict(self._head, features, rows, np.zeros(len(rows)))

    def learn(self, examples: Examples) -> None:
        if self._online:
            logits = np.zeros(len(examples.rows))
            self._head.learn(self._extractor.extract_examples(examples, logits), logits)

    def copy(self) -> Self:
        clone = copy(self)
        clone._head = self._head.copy()
        return clone

    def retrain(self, training: TrainingSet, live: Self) -> Self:
        model, max_rows = copy(self), self._parameters.tree_rows
        rows, model._retained = _select_rows(training, np.zeros(len(training.sample)), 0, self._retained, max_rows)
        base_logit = fit_base_logit(rows)
        rows = replace(rows, logits=np.full(len(rows), base_logit))
        model._extractor = self._fit_extractor(self._parameters, self._layout, rows)
        model._head = model._extractor.fit_head(self._parameters, rows)
        model._head.intercept += base_logit
        recent = training.sample[training.recent_start :].examples
        logits = np.zeros(len(recent.rows))
        model._head.recalibrate(model._extractor.extract_examples(recent, logits), logits)
        return model

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        return self._extractor.compute_importance(self._head, features)


class ResidualModel:
    """An LR on all ids, and an extractor and head that are fitted to its residuals."""

    def __init__(self, parameters: Hyperparameters, layout: FeatureLayout, fit_extractor: FitExtractor) -> None:
        self._layout, self._fit_extractor, self._lr = layout, fit_extractor, LogisticRegression(parameters, layout)
        # `learning_rate` applies to the head only if the head has the LR's optimizer.
        self._parameters = replace(parameters, learning_rate=None) if self._lr.layer.SPARSE_ONLY else parameters
        self._retained: FittingRows | None = None
        self._extractor = Extractor()
        self._head: Linear | None = None  # None before the first build, and below _MIN_SHRINKAGE
        # Online, the head's negatives are downsampled to the gain of the rows that it was fitted on.
        self._gain, self._remainder = 1.0, 0.0

    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        logits = self._lr.layer.add_logits(features, rows, np.zeros(len(rows)), not self._head)
        return self._extractor.predict(self._head, features, rows, logits) if self._head else logits

    def learn(self, examples: Examples) -> None:
        logits = self._lr.layer.learn(examples, np.zeros(len(examples.rows)))
        if self._head:
            indices, self._remainder = _downsample(examples.labels, examples.label_bias, self._gain, self._remainder)
            if len(indices):
                sampled, logits = examples.select(indices), logits[indices]
                sampled = Examples(*sampled[:-1], np.maximum(sampled.label_bias, (self._gain, 0)))
                self._head.learn(self._extractor.extract_examples(sampled, logits), logits)

    def copy(self) -> Self:
        clone = copy(self)
        clone._lr, clone._head = self._lr.copy(), self._head and self._head.copy()
        return clone

    def retrain(self, training: TrainingSet, live: Self) -> Self:
        model, forecasts = copy(self), np.zeros(len(training.sample))
        model._lr = self._lr.retrain(training, live._lr, forecasts)
        # A new LR's early residuals contain effects that it soon learns, which the head must not add a second time.
        start = 0 if self._lr.is_built else len(forecasts) // 4
        rows, model._retained = _select_rows(training, forecasts, start, self._retained, self._parameters.tree_rows)
        split = len(rows) - int(_HELD_OUT_FRACTION * len(rows))
        model._extractor = self._fit_extractor(self._parameters, self._layout, rows[:split])
        head = model._extractor.fit_head(self._parameters, rows[:split])
        model._head = _shrink_head(head, model._extractor, rows[split:])
        model._gain = float(np.median(rows.label_bias[:, 0]))
        if model._head:
            recent = training.sample[training.recent_start :].examples
            logits = model._lr.layer.add_logits(recent.features, recent.rows, np.zeros(len(recent.rows)))
            model._head.recalibrate(model._extractor.extract_examples(recent, logits), logits)
        return model

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        return self._lr.compute_importance(features) | self._extractor.compute_importance(self._head, features)


def _select_rows(
    training: TrainingSet, logits: FloatArray, start: int, retained: FittingRows | None, max_rows: int
) -> tuple[FittingRows, FittingRows]:
    """Return the latest rows with negatives downsampled, and the matured ones among them, for the next build."""
    rows = FittingRows(**vars(training.sample), logits=logits)[start:]
    clicks, negatives = np.flatnonzero(rows.labels), np.flatnonzero(~rows.labels)
    kept_negatives = negatives[_sample_evenly(len(negatives), max(_NEGATIVES_PER_CLICK * len(clicks), max_rows // 20))]
    indices = np.sort(np.concatenate([clicks, kept_negatives]))
    indices = indices[_sample_evenly(len(indices), max_rows)]
    sampled = rows[indices]
    sampled.label_bias[:, 0] *= max(len(negatives), 1) / max(len(kept_negatives), 1)
    latest = FittingRows.concat([retained, sampled])[-max_rows:] if retained else sampled
    return latest, latest[: len(latest) - np.count_nonzero(indices >= training.matured_count - start)]


def _sample_evenly(length: int, max_count: int) -> IntArray:
    return np.linspace(0, length, min(length, max_count), endpoint=False).astype(np.int64)


def _shrink_head(head: Linear, extractor: Extractor, held_out: FittingRows) -> Linear | None:
    """Scale the weights of `head` by a shrinkage factor fitted on `held_out`, then train on `held_out`."""
    examples = extractor.extract_examples(held_out.examples, held_out.logits)
    outputs = head.add_logits(examples.features, examples.rows, np.zeros(len(held_out)))
    outputs -= outputs.mean() if len(outputs) else 0
    shrinkage = min(fit_step_size(held_out.logits, outputs, held_out.labels, held_out.label_bias, _SHRINKAGE_PRIOR), 1)
    if shrinkage < _MIN_SHRINKAGE:
        return None
    head.table[:, WEIGHT] *= shrinkage
    head.rate *= shrinkage
    head.learn(examples, held_out.logits.copy())
    return head


@kernel
def _downsample(labels: BoolArray, label_bias: FloatArray, gain: float, remainder: float) -> tuple[IntArray, float]:
    """Return the indices of all positives, and of a systematic sample of negatives that raises the gain to `gain`.

    `remainder` is the fraction of a negative that is carried from call to call.
    """
    indices, count = np.empty(len(labels), np.int64), 0
    for i in range(len(labels)):
        if not labels[i]:
            remainder += min(label_bias[min(i, len(label_bias) - 1), 0] / gain, 1.0)
            if remainder < 1:
                continue
            remainder -= 1
        indices[count] = i
        count += 1
    return indices[:count], remainder
