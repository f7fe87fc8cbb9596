"""Adapts a user-defined model to the model contract: a batch model, a river classifier or a scikit-learn one.

A plug-in does not correct for sampling or late clicks. So its examples are always downsampled to the class ratio that
`--negative-rate` implies, and its scores are corrected for that ratio.
"""

import sys
from copy import copy, deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from simulator.errors import InputError
from simulator.events import Batch, BoolArray, FloatArray, IntArray
from simulator.models.contract import (
    MIN_SCORE,
    Examples,
    FeatureLayout,
    Features,
    PluginRows,
    TrainingSet,
    fit_logit_shift,
    gather_features,
)
from simulator.models.raw_columns import RawColumnCodec
from simulator.models.river import RiverAdapter
from simulator.plugins import PluginSpec


class Plugin:
    def __init__(self, spec: PluginSpec) -> None:
        self.spec = spec
        model = self.spec.create()
        self.columns: tuple[str, ...] | None = None  # the raw log columns that the model reads
        self._uses_arrow = getattr(model, "log_format", "pandas") == "arrow"
        requested = getattr(model, "log_columns", None)
        if hasattr(model, "predict_proba_one") and hasattr(model, "learn_one"):
            model, requested = RiverAdapter(model), None
        elif hasattr(model, "predict_proba") and not hasattr(model, "learn"):
            requested = getattr(model, "feature_names_in_", None) if requested is None else requested
            model = _SklearnAdapter(model)
        self.model, self.learns = model, callable(getattr(model, "learn", None))
        if not callable(getattr(model, "predict", None)):
            raise InputError(
                f"The model {spec} must be a fitted scikit-learn classifier or a river classifier, or have the "
                "methods predict(rows) and learn(rows, clicked)."
            )
        if requested is not None:
            self.columns = tuple(dict.fromkeys(map(str, [requested] if isinstance(requested, str) else requested)))
        elif not self.learns:
            raise InputError(
                f"The model {spec} has no learn method, so it must read raw log columns, but it names none. Fit it "
                'on a DataFrame, or give it an attribute such as log_columns = ["site", "price"].'
            )

    def build_table(self, columns: dict[str, Any], row_count: int) -> Any:
        """Return Arrow `columns` in the model's `log_format`."""
        table = pa.table(columns) if columns else pa.table({"": pa.nulls(row_count)}).select([])
        return table if self._uses_arrow else table.to_pandas(use_threads=False)

    def predict(self, rows: Any, row_count: int) -> FloatArray:
        scores = self.spec.call(lambda: np.asarray(self.model.predict(rows), np.float64))
        if scores.shape != (row_count,):
            raise InputError(
                f"The model {self.spec} returned shape {scores.shape} for {row_count} rows. "
                "predict(rows) must return one probability for each row."
            )
        if not (valid_mask := (scores >= 0) & (scores <= 1)).all():
            raise InputError(f"The model {self.spec} returned {scores[~valid_mask][0]}, which is not a probability.")
        return scores

    def score_batch(self, batch: Batch) -> FloatArray:
        """Predict from the batch's raw columns."""
        columns = {name: batch.get_column(name) for name in self.columns or ()}
        return self.predict(self.build_table(columns, len(batch)), len(batch))

    def learn(self, rows: Any, clicked: BoolArray) -> None:
        self.spec.call(self.model.learn, rows, clicked)


class _SklearnAdapter(NamedTuple):
    classifier: Any

    def predict(self, table: Any) -> Any:
        probabilities = np.asarray(self.classifier.predict_proba(table))
        return probabilities[:, 1] if probabilities.shape[1:] == (2,) else probabilities


class PluginInfo(NamedTuple):
    learns: bool
    columns: tuple[str, ...] | None


def describe_plugin(spec: PluginSpec) -> PluginInfo:
    """Cached until the factory changes, since a sweep calls this for each of its runs."""
    if spec.source.endswith(".py") and Path(spec.source).is_file():
        return _describe_version(spec, Path(spec.source).read_bytes())
    return _describe_version(spec, getattr(sys.modules.get(spec.source), spec.factory, None))


@lru_cache(256)
def _describe_version(spec: PluginSpec, version: object) -> PluginInfo:
    plugin = Plugin(spec)
    return PluginInfo(plugin.learns, plugin.columns)


_MAX_LEARN_ROWS = 4096  # in one call of the plug-in's `learn`
_PROBE_ROWS = 256


class PluginModel:
    """As in the built-in LR, a retrain continues from a copy that is trained on matured offline labels only."""

    def __init__(
        self, spec: PluginSpec, negative_rate: float, layout: FeatureLayout, codec: RawColumnCodec | None = None
    ) -> None:
        self._plugin, self._layout, self._codec = Plugin(spec), layout, codec
        self._gain = 1 / negative_rate
        # A no-op `learn` acquires no sampling bias, so scores are corrected only after training has changed one.
        self._has_learned = False
        self._probe: tuple[Features, FloatArray] | None = None  # a few rows, and their scores before any training
        self._remainders = np.full(2, 0.5)  # the fractions of a negative and a positive that downsampling carries over
        self._matured: Self | None = None

    def _build_input(self, features: Features, rows: IntArray) -> Any:
        names = self._layout.numeric
        if not self._codec:
            return PluginRows(features.ids[rows], features.values[rows, : len(names)], self._layout.categories, names)
        assert features.raw_cells is not None
        columns = self._codec.decode_cells(features.raw_cells[rows])
        for index, name in enumerate(names):
            columns[name] = pa.array(features.values[rows, index], from_pandas=True)
        return self._plugin.build_table(columns, len(rows))

    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        if not len(rows):
            return np.empty(0)
        scores = self._plugin.predict(self._build_input(features, rows), len(rows))
        if self._has_learned:
            scores = scores / (scores + self._gain * (1 - scores))
        return np.clip(scores, MIN_SCORE, 1 - MIN_SCORE)

    def learn(self, examples: Examples) -> None:
        label_bias = np.broadcast_to(examples.label_bias, (len(examples.rows), 2))
        for start in range(0, len(label_bias), _MAX_LEARN_ROWS):
            block = slice(start, start + _MAX_LEARN_ROWS)
            rows, labels, (gain, coverage) = examples.rows[block], examples.labels[block], label_bias[block].T
            odds_ratio = self._gain / gain  # the target odds of a positive label, over the odds in these examples
            if (immature_mask := coverage < 0.99).any():
                scores = self.predict(examples.features, rows[immature_mask])
                odds_ratio[immature_mask] *= (1 - coverage[immature_mask] * scores) / (1 - scores)
            if (keep_mask := self._downsample(labels, odds_ratio)).any():
                self._train_batch(examples.features, rows[keep_mask], labels[keep_mask])

    def _train_batch(self, features: Features, rows: IntArray, labels: BoolArray) -> None:
        if self._gain != 1 and not self._probe:
            probe_rows = rows[:_PROBE_ROWS]
            self._probe = gather_features([(features, probe_rows)]), self.predict(features, probe_rows)
        self._plugin.learn(self._build_input(features, rows), labels)
        self._detect_learning()

    def _detect_learning(self) -> None:
        if self._probe and not self._has_learned:
            features, initial_scores = self._probe
            self._has_learned = not np.array_equal(initial_scores, self.predict(features, np.arange(len(features))))

    def _downsample(self, labels: BoolArray, odds_ratio: FloatArray) -> BoolArray:
        """Return the mask of a systematic sample that multiplies the odds of a positive label by `odds_ratio`."""
        keep_mask = np.empty(len(labels), np.bool_)
        for label, keep_rate in enumerate((1 / odds_ratio, odds_ratio)):
            cumulative = np.cumsum([self._remainders[label], *np.minimum(keep_rate[labels == label], 1)])
            keep_mask[labels == label] = np.diff(np.floor(cumulative)) > 0
            self._remainders[label] = cumulative[-1] % 1
        return keep_mask

    def copy(self) -> Self:
        clone = copy(self)
        clone._plugin, clone._remainders = self._plugin.spec.call(deepcopy, self._plugin), self._remainders.copy()
        return clone

    def retrain(self, training: TrainingSet, live: Self) -> Self:
        sample = training.sample
        matured = (self._matured or self).copy()
        if not self._matured and isinstance(matured._plugin.model, RiverAdapter):
            matured._plugin.model.fit_scaling(sample.values[:, : len(self._layout.numeric)])
        matured.learn(sample[: training.matured_count].examples)
        model = matured.copy()
        model._matured = matured
        model.learn(sample[training.matured_count :].examples)
        model._detect_learning()
        model._recalibrate(sample[training.recent_start :].examples)
        return model

    def _recalibrate(self, recent: Examples) -> None:
        """Refit the intercept as the built-in models do, if the plug-in has the method `shift_log_odds`."""
        model = self._plugin.model
        if shift := getattr(model.classifier if isinstance(model, RiverAdapter) else model, "shift_log_odds", None):
            scores = self.predict(recent.features, recent.rows)
            self._plugin.spec.call(shift, fit_logit_shift(np.log(scores / (1 - scores)), recent))

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        return {}
