"""Models that never learn: a logged score, a saved LightGBM model, or a fitted plug-in. Each row is scored once."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import lightgbm

from simulator.durations import format_time
from simulator.errors import InputError
from simulator.events import Batch, FloatArray, IntArray
from simulator.models.contract import Examples, Features, TrainingSet
from simulator.models.plugin import Plugin, describe_plugin
from simulator.plugins import PluginSpec
from simulator.specs import LightGbmFile, LoggedColumn, ModelSpec


def create_scorer(model: ModelSpec) -> Callable[[Batch], FloatArray] | None:
    """Return the function that computes a batch's fixed scores, or None if `model` learns."""
    match model:
        case LoggedColumn(name):
            return partial(_read_logged_scores, name)
        case LightGbmFile(path):
            return SavedBooster.load(path).score_batch
        case PluginSpec() if not describe_plugin(model).learns:
            return Plugin(model).score_batch
    return None


def _read_logged_scores(name: str, batch: Batch) -> FloatArray:
    column = batch.get_column(name)
    prefix = f"The model column:{name} needs a click probability from 0 to 1 for every impression, but {name}"
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or column.null_count):
        raise InputError(f"{prefix} has the type {column.type}. Name a numeric column, or convert it with --sql.")
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise InputError(
            f"{prefix} is missing for the impression at {format_time(batch.time_us[row])}. Exclude such rows with "
            "--since, --where or --sql, or fill them in."
        )
    scores = np.from_dlpack(column).astype(np.float64, copy=False)
    if not (valid_mask := (scores >= 0) & (scores <= 1)).all():
        row = int(valid_mask.argmin())
        raise InputError(
            f"{prefix} is {scores[row]:g} for the impression at {format_time(batch.time_us[row])}. If it holds "
            "percentages or log-odds, convert them with --sql."
        )
    return scores


class FixedScores:
    """Serves the `fixed_score` that `ModelInputs` computed for each row."""

    def predict(self, features: Features, rows: IntArray) -> FloatArray:
        assert features.fixed_score is not None
        return features.fixed_score.take(rows)

    def learn(self, examples: Examples) -> None:
        raise TypeError("An arm with fixed scores has no trainer.")

    def retrain(self, training: TrainingSet, live: Self) -> Self:
        return self

    def copy(self) -> Self:
        return self

    def compute_importance(self, features: Features) -> dict[str, FloatArray]:
        return {}


_PROBABILITY_OBJECTIVES = ("binary", "cross_entropy")


class SavedBooster:
    @staticmethod
    def load(path: str) -> SavedBooster:
        try:
            return _parse_booster(path, Path(path).expanduser().read_text(encoding="utf-8"))
        except OSError as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}.") from error
        except (ValueError, lightgbm.basic.LightGBMError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path} is not a LightGBM text model. Write one with Booster.save_model().") from error

    def __init__(self, path: str, text: str) -> None:
        # LightGBM aborts the process on some truncated files.
        if "\nend of trees\n" not in text:
            raise ValueError("the model text is truncated")
        self._name, self._booster = f"The model lightgbm:{path}", lightgbm.Booster(model_str=text)
        self.columns = tuple(self._booster.feature_name())
        header = dict(re.findall(r"^(objective|feature_infos)=(.*)$", text, re.MULTILINE))
        # For each feature: "none", "[min:max]" if it is numeric, or its category codes joined by colons.
        self._feature_infos = header["feature_infos"].split()
        if (objective := header.get("objective", "custom").split()[0]) not in _PROBABILITY_OBJECTIVES:
            raise InputError(
                f"{self._name} has the objective {objective}, so its scores are not click probabilities. Train it "
                "with objective='binary', or wrap it in a plug-in that converts them."
            )
        if self.columns[0] == "Column_0":
            raise InputError(
                f"{self._name} has no feature names, so its input columns are unknown. Train it on a DataFrame, or "
                "with feature_name=[...], using the log's column names."
            )

    def score_batch(self, batch: Batch) -> FloatArray:
        columns = [batch.get_column(name) for name in self.columns]
        categories = self._match_categories(columns)
        matrix = np.empty((len(batch), len(columns)), order="F")
        for index, column in enumerate(columns):
            numbers = _encode_categories(column, categories[index]) if index in categories else column
            matrix[:, index] = numbers.to_numpy(zero_copy_only=False)
        return self._booster.predict(matrix, num_threads=1)

    def _match_categories(self, columns: list[pa.Array]) -> dict[int, list[Any]]:
        """Map column indices to the file's category lists. It stores those in order, but without their features."""
        lists = self._booster.pandas_categorical or []
        is_text = [not (pa.types.is_integer(c.type) or pa.types.is_floating(c.type)) for c in columns]
        # An unordered categorical is stored as codes, or as "none". Only an ordered one looks numeric.
        for ordered in (False, True):
            # matches[n] holds up to two assignments of the first n lists to columns, which is enough to show ambiguity.
            matches: list[list[list[int]]] = [[[]], *([] for _ in lists)]
            for index, info in enumerate(self._feature_infos):
                previous = matches
                matches = [[] if is_text[index] else old for old in previous]  # only a numeric column can be skipped
                for n, values in enumerate(lists):
                    if (ordered or "[" not in info) and _can_be_codes(info, len(values)):
                        extended = [[*match, index] for match in previous[n]]
                        matches[n + 1] = (extended + matches[n + 1])[:2]
            if len(matches[-1]) == 1:
                return dict(zip(matches[-1][0], lists, strict=True))
            if matches[-1]:
                names = ", ".join(self.columns[index] for index in sorted(set(matches[-1][0]) ^ set(matches[-1][1])))
                raise InputError(
                    f"{self._name} does not record which of {names} were pandas categoricals. Train it with every "
                    "categorical feature as an unordered pandas category, or wrap it in a plug-in."
                )
        text_names = ", ".join(name for name, text in zip(self.columns, is_text, strict=True) if text)
        raise InputError(
            f"{self._name} was trained on numbers for a column that is not numeric in the log, among: {text_names}. "
            "Train it with those as pandas categoricals, or wrap it in a plug-in that applies the same encoding."
        )


_parse_booster = lru_cache(8)(SavedBooster)


def _can_be_codes(feature_info: str, category_count: int) -> bool:
    codes = [] if feature_info == "none" else map(float, feature_info.strip("[]").split(":"))
    return all(code.is_integer() and -1 <= code < category_count for code in codes)


def _encode_categories(column: pa.Array, categories: list[Any]) -> pa.Array:
    """Return each value's index in `categories`, or null. Types vary by file format, so 17, 17.0 and "17" match."""
    exact = {value: code for code, value in enumerate(categories)}
    both_text = pa.types.is_string(column.type) and all(isinstance(value, str) for value in categories)
    coerced = {} if both_text else {_coerce_value(value): code for code, value in enumerate(categories)}
    encoded = column.dictionary_encode()
    codes = [exact.get(value, coerced.get(_coerce_value(value))) for value in encoded.dictionary.to_pylist()]
    return pa.array(codes, pa.float64()).take(encoded.indices)


def _coerce_value(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for number_type in (int, float):
        try:
            return number_type(value)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(value.lower(), value)
