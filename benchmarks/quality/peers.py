"""Compares the default model with Vowpal Wabbit, river and LightGBM.

They run as plug-ins, with the same features and labels. Each implements `shift_log_odds`, so it is also recalibrated.

Usage: python -m benchmarks.quality.peers [LOG]   Without a log it generates one. Needs the `bench` extra.
"""

import sys
from copy import copy
from functools import partial
from math import isnan
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
from river import linear_model, optim
from vowpalwabbit import Workspace

from benchmarks.quality.study import Study, format_metrics
from replay import Scenario
from simulator.models.contract import PluginRows, sigmoid


class VowpalWabbit:
    """Uses the default adaptive, normalized updates. Numeric features are log-transformed, as for river."""

    def __init__(self, rate: float) -> None:
        self._flags = f"--quiet --loss_function logistic --link logistic -b 22 -l {rate}"
        self._workspace, self._initial_logit = Workspace(self._flags), 0.0

    def shift_log_odds(self, step: float) -> None:
        self._initial_logit += step  # each example's initial prediction, which follows its label and its weight

    def _format_lines(self, rows: PluginRows) -> list[str]:
        logs = np.sign(rows.values) * np.log1p(np.abs(rows.values))
        lines = []
        for ids, values in zip(rows.ids.tolist(), logs.tolist(), strict=True):
            categorical = [f"c{id_}" for id_ in ids if id_]
            numeric = [f"q{index}:{value:.5g}" for index, value in enumerate(values) if not isnan(value)]
            lines.append(" ".join(["|", *categorical, *numeric]))
        return lines

    def predict(self, rows: PluginRows) -> list[float]:
        return [self._workspace.predict(f"1 1 {self._initial_logit} {line}") for line in self._format_lines(rows)]

    def learn(self, rows: PluginRows, clicked: np.ndarray) -> None:
        for line, label in zip(self._format_lines(rows), clicked, strict=True):
            self._workspace.learn(f"{1 if label else -1} 1 {self._initial_logit} {line}")

    def __deepcopy__(self, _: object) -> VowpalWabbit:
        clone = copy(self)
        with TemporaryDirectory() as directory:
            self._workspace.save(Path(directory, "model"))
            clone._workspace = Workspace(f"{self._flags} -i {Path(directory, 'model')}")
        return clone


class DailyLightGbm:
    """Refits on all examples so far, with ids as categories, on the first `predict` call after `learn`."""

    def __init__(self, trees: int) -> None:
        self._trees, self._batches, self._booster = trees, [], None
        self._shift = 0.0

    def shift_log_odds(self, step: float) -> None:
        self._shift += step

    def learn(self, rows: PluginRows, clicked: np.ndarray) -> None:
        self._booster = None
        self._batches = [*self._batches, np.column_stack([clicked, rows.ids, rows.values]).astype(np.float32)]

    def predict(self, rows: PluginRows) -> np.ndarray:
        if not self._batches:
            return np.full(len(rows.ids), 0.5)
        if self._booster is None:
            examples = np.concatenate(self._batches)
            data = lightgbm.Dataset(
                examples[:, 1:].copy(), examples[:, 0].copy(), categorical_feature=list(range(rows.ids.shape[1]))
            )
            settings = {"objective": "binary", "learning_rate": 0.05, "verbosity": -1, "num_threads": 1}
            self._booster = lightgbm.train(settings, data, self._trees)
        logits = self._booster.predict(np.column_stack([rows.ids, rows.values]), raw_score=True, num_threads=1)
        return sigmoid(logits + self._shift)

    def __deepcopy__(self, _: object) -> DailyLightGbm:
        return copy(self)


class RiverLr(linear_model.LogisticRegression):
    def shift_log_odds(self, step: float) -> None:
        self.intercept += step


def create_river_lr(rate: float) -> RiverLr:
    return RiverLr(optim.AdaGrad(rate), intercept_lr=0.001)


PEERS = {
    "Vowpal Wabbit": (VowpalWabbit, (0.2, 0.5, 1.5), {}),
    "river LR": (create_river_lr, (0.05, 0.15, 0.4), {}),
    "LightGBM, daily": (DailyLightGbm, (25, 60, 150), {"publish_every": "never"}),
}


def register_plugin(factory: object, setting: float) -> str:
    name = f"{factory.__name__}_{setting}"
    globals()[name] = partial(factory, setting)
    return f"{__name__}:{name}"


def main(study: Study) -> None:
    base = Scenario(keep=1, warmup="70%", guard="off")
    for arm in ("online", "feedback"):
        baseline = study.evaluate(base, arm)
        print(f"\n{study.name}, {arm}\n| model | NE | AUC | NE against gbdt-lr |")
        for model in ("gbdt-lr", "lr", "gbdt"):
            aggregates = study.evaluate(base.having(model=model), arm)
            print(f"| {model} | {format_metrics(aggregates, baseline)} |", flush=True)
        for name, (factory, settings, overrides) in PEERS.items():
            candidates = [base.having(model=register_plugin(factory, setting), **overrides) for setting in settings]
            best = study.select_best(candidates, arm)
            best_setting = best.model.rpartition("_")[2]
            print(f"| {name}, {best_setting} | {format_metrics(study.evaluate(best, arm), baseline)} |", flush=True)


if __name__ == "__main__":
    main(Study(sys.argv[1] if sys.argv[1:] else None))
