"""Adapts a river classifier to the batch model interface."""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np

from simulator.events import BoolArray, FloatArray, ensure_capacity
from simulator.models.contract import PluginRows, Values

# These treat an absent key as missing and not as 0, so to them the one-hot feature {"site=17": 1.0} is a constant.
_DENSE_MODULES = ("river.tree", "river.forest", "river.naive_bayes.gaussian", "river.preprocessing.scale")
_PRIOR_CLICKS = 2.0  # smooths a category value's click rate towards the overall rate


class RiverAdapter:
    """Numeric features are passed as standardized logarithms, since few river classifiers handle unscaled values."""

    def __init__(self, classifier: Any) -> None:
        memo: dict[int, Any] = {}  # `deepcopy` fills it with every object inside a pipeline or an ensemble
        self.classifier = deepcopy(classifier, memo)
        modules = (base.__module__ for component in memo.values() for base in type(component).__mro__)
        self._uses_target_encoding = any(module.startswith(_DENSE_MODULES) for module in modules)
        self._counts = np.zeros((0, 2))  # rows and clicks, for each column's missing value and then for each id
        self._totals = np.array([2.0, 1.0])
        self._center: Any = 0.0
        self._scale: Any = 1.0

    def fit_scaling(self, values: Values) -> None:
        logs = np.ma.masked_invalid(_compute_signed_log(values))
        self._center, self._scale = logs.mean(axis=0).filled(0), (1 / logs.std(axis=0)).filled(1)

    def _iter_features(self, rows: PluginRows, clicked: BoolArray | None = None) -> Iterator[dict[str, float]]:
        """Yield a dict for each row. Its label updates the target encoding only afterwards, so that it cannot leak."""
        names = rows.categories
        values = (_compute_signed_log(rows.values) - self._center) * self._scale
        for row, (ids, numbers) in enumerate(zip(rows.ids.tolist(), values.tolist(), strict=True)):
            # In a list's later columns, id 0 is padding and not a missing value.
            present = [(k, id_) for k, id_ in enumerate(ids) if id_ or not k or names[k] != names[k - 1]]
            features = {name: x for name, x in zip(rows.quantities, numbers, strict=True) if x == x}
            if not self._uses_target_encoding:
                yield {f"{names[k]}={id_}": 1.0 for k, id_ in present} | features
                continue
            slots = [len(names) + id_ if id_ else k for k, id_ in present]
            yield self._encode_click_rates([names[k] for k, _ in present], slots) | features
            if clicked is not None:
                self._counts = ensure_capacity(self._counts, max(slots, default=0) + 1)
                self._counts[slots] += (1, clicked[row])
                self._totals += (1, clicked[row])

    def _encode_click_rates(self, names: list[str], slots: list[int]) -> dict[str, float]:
        """Map each column to log(its value's click rate / the overall rate), summed over the values of a list."""
        log_ratios, overall_rate = dict.fromkeys(names, 0.0), self._totals[1] / self._totals[0]
        for name, slot in zip(names, slots, strict=True):
            shown, clicks = self._counts[slot].tolist() if slot < len(self._counts) else (0, 0)
            log_ratios[name] += math.log((clicks + _PRIOR_CLICKS) / (shown * overall_rate + _PRIOR_CLICKS))
        return log_ratios

    def predict(self, rows: PluginRows) -> list[float]:
        # An untrained classifier returns an empty dict.
        predictions = map(self.classifier.predict_proba_one, self._iter_features(rows))
        return [by_class.get(True, 0.0) if by_class else 0.5 for by_class in predictions]

    def learn(self, rows: PluginRows, clicked: BoolArray) -> None:
        for features, label in zip(self._iter_features(rows, clicked), clicked.tolist(), strict=True):
            self.classifier.learn_one(features, label)


def _compute_signed_log(values: Values) -> FloatArray:
    return np.sign(values) * np.log1p(np.abs(values.astype(np.float64)))
