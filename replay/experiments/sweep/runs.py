"""The runs of a sweep, their storage, and their grouping into candidates."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Literal
from zipfile import BadZipFile

import numpy as np

from replay.experiments.sweep.schema import Cost, SettingValues, format_settings
from replay.files import atomic_write_path
from replay.metrics.aggregates import MetricAggregates
from replay.metrics.arms import compute_arm_metrics
from replay.metrics.comparisons import compare_arms
from replay.metrics.schema import ArmMetrics, Comparison
from replay.provenance import compute_plugin_digests, get_code_versions
from replay.results.run import RunResult
from replay.runner.assembly import is_volume_matched
from replay.runner.plan import Plan
from replay.runner.source import get_required_columns
from replay.scenario import ArmSettings
from simulator.models.cost import estimate_scoring_cost
from simulator.serving.features import FEEDBACK_WIDTH
from simulator.specs import ArmSpec
lazy from replay.logs import Log

type AggregatesBySeed = dict[int, MetricAggregates]


@dataclass(frozen=True)
class PlannedRun:
    vary: SettingValues
    plan: Plan
    arm: str  # the evaluated arm: the last one that `vary` names, or else the last of all

    @property
    def baseline(self) -> str:
        return self.plan.scenario.arms[0]

    @property
    def settings(self) -> ArmSettings:
        return self.plan.scenario.of(self.arm)

    def get_spec(self, arm: str | None = None) -> ArmSpec:
        return self.plan.arms[arm or self.arm][0]

    def get_values(self, names: Iterable[str]) -> SettingValues:
        return {name: self.vary[name] for name in names}


@dataclass(frozen=True)
class CompletedRun(PlannedRun):
    result: RunResult
    aggregates: dict[str, AggregatesBySeed]  # of the evaluated arm and the baseline, for comparisons across runs

    @property
    def baseline_comparison(self) -> Comparison:
        comparisons = {(comparison.arm, comparison.against): comparison for comparison in self.result.comparisons}
        return comparisons[self.arm, self.baseline]


class RunStore:
    """Saves completed runs in `directory`, so that a sweep can resume. If it is None, nothing is saved."""

    def __init__(self, directory: str | PathLike[str] | None, log: Log) -> None:
        self._directory, self._log, self._compute_fingerprint = directory, log, cache(log.compute_fingerprint)

    def save(self, run: CompletedRun) -> None:
        """Save `run` as plain arrays. Loading a pickle from an untrusted directory would execute its code."""
        if not (path := self._compute_path(run)):
            return
        arrays = {
            f"{arm}.{seed}.{name}": value
            for arm, by_seed in run.aggregates.items()
            for seed, aggregates in by_seed.items()
            for name, value in vars(aggregates).items()
        }
        result = np.frombuffer(run.result.model_dump_json().encode(), np.uint8)
        with atomic_write_path(path) as temporary_path:
            np.savez_compressed(temporary_path, result=result, **arrays)

    def load(self, run: PlannedRun) -> CompletedRun | None:
        """Return the saved `run`, or None if its file is missing or corrupt."""
        if not (path := self._compute_path(run)):
            return None
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file))
            result = RunResult.model_validate_json(arrays.pop("result").tobytes())
        except OSError, EOFError, KeyError, ValueError, BadZipFile, zlib.error:
            return None
        by_arm: dict[str, AggregatesBySeed] = {}
        for key, array in arrays.items():
            arm, seed, name = key.split(".")
            aggregates = by_arm.setdefault(arm, {}).setdefault(int(seed), MetricAggregates.__new__(MetricAggregates))
            setattr(aggregates, name, array if array.ndim else array.item())
        return CompletedRun(run.vary, run.plan, run.arm, result, by_arm)

    def _compute_path(self, run: PlannedRun) -> Path | None:
        """Return a path named by a digest of all inputs of `run`, or None if it cannot be saved."""
        log, scenario = run.plan.log, run.plan.scenario
        if not self._directory or any(plugin.is_process_local for plugin in scenario.plugins):
            return None
        # The log's fingerprint covers only the features that it was read with.
        columns = set[str]().union(*get_required_columns(log, run.plan.specs))
        extra_columns = tuple(sorted(columns.difference(self._log.summary.features)))
        content = self._log.fingerprint, self._compute_fingerprint(extra_columns) if extra_columns else None
        settings = log.summary.model_dump(), repr(log.assumed_delay), scenario.model_dump(), run.arm
        plugin_digests = [compute_plugin_digests(plugin) for plugin in scenario.plugins]
        key = json.dumps([content, settings, get_code_versions(), plugin_digests], sort_keys=True)
        return Path(self._directory, "runs", f"{sha256(key.encode()).hexdigest()[:32]}.npz")


def list_varied_names(runs: list[CompletedRun]) -> list[str]:
    """Return the `--vary` names that have more than one value in `runs`."""
    return [name for name in (runs[0].vary if runs else ()) if len({run.vary[name] for run in runs}) > 1]


def group_runs(runs: Iterable[tuple[int, CompletedRun]], names: list[str]) -> list[dict[int, CompletedRun]]:
    """Group `(index, run)` pairs by their values for `names`."""
    groups: dict[str, dict[int, CompletedRun]] = {}
    for index, run in runs:
        groups.setdefault(format_settings(run.get_values(names)), {})[index] = run
    return list(groups.values())


@dataclass(frozen=True)
class Candidate:
    """One of the settings that a sweep compares, with its runs, which differ only in seed."""

    vary: SettingValues
    runs: dict[int, CompletedRun]  # by index in the sweep

    @property
    def first_run(self) -> CompletedRun:
        return next(iter(self.runs.values()))

    def get_aggregates(self, arm: str | None = None) -> AggregatesBySeed:
        """Return the aggregates of `arm`, by default the evaluated arm, from all runs."""
        return {seed: sums for run in self.runs.values() for seed, sums in run.aggregates[arm or run.arm].items()}

    @cached_property
    def metrics(self) -> ArmMetrics:
        return compute_arm_metrics(list(self.get_aggregates().values()))

    @cached_property
    def cost(self) -> Cost:
        arms = [run.result.arms[run.arm] for run in self.runs.values()]
        training_costs = {
            name: round(fmean(getattr(arm.training, name, 0) for arm in arms))
            for name in ("publishes", "retrains", "rows_trained")
        }
        joiner_size = max(arm.joiner.peak_size if arm.joiner else 0 for arm in arms)
        warmup = self.first_run.get_spec().warmup
        feature_count = len(warmup.features) + FEEDBACK_WIDTH[warmup.feedback]
        work_per_row = estimate_scoring_cost(warmup.model, warmup.hyperparameters, feature_count)
        return Cost(**training_costs, joiner_size=joiner_size, work_per_row=work_per_row)

    @property
    def coverage(self) -> float | None:
        joiners = [run.result.arms[run.arm].joiner for run in self.runs.values()]
        coverages = [joiner.coverage for joiner in joiners if joiner and joiner.coverage is not None]
        return fmean(coverages) if coverages else None

    def is_volume_matched(self, other: Candidate) -> bool:
        return is_volume_matched(self.first_run.get_spec(), other.first_run.get_spec())

    def compare_with(self, other: Candidate) -> Comparison:
        """Compare on the seeds that the two share, or on all seeds if they share none."""
        sides = self.get_aggregates(), other.get_aggregates()
        shared_seeds = sorted(sides[0].keys() & sides[1].keys())
        treatment, baseline = ([side[seed] for seed in shared_seeds or side] for side in sides)
        name, other_name = format_settings(self.vary), format_settings(other.vary)
        return compare_arms(name, other_name, treatment, baseline, equal_volume=self.is_volume_matched(other))

    def compare_with_baseline(self, half: Literal[0, 1] | None = None) -> Comparison:
        """Compare the evaluated arm with the first arm of its runs, on all users or on one `half` of them."""
        run = self.first_run
        if half is None and len(self.runs) == 1:
            return run.baseline_comparison
        treatment, baseline = (list(self.get_aggregates(arm).values()) for arm in (run.arm, run.baseline))
        equal_volume = is_volume_matched(run.get_spec(), run.get_spec(run.baseline))
        return compare_arms(run.arm, run.baseline, treatment, baseline, equal_volume=equal_volume, half=half)
