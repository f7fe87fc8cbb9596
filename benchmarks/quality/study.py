"""Compares models on one log. Each uses the best of three settings, tuned on rows that are not scored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from replay import Scenario, read_log
from replay.experiments.generate import generate_table
from replay.metrics.aggregates import MetricAggregates
from replay.metrics.arms import compute_arm_metrics
from replay.metrics.comparisons import compare_arms
from replay.runner.plan import build_plan, compute_warmup_end_us
from replay.runner.simulation import run_pass
from replay.runner.source import ReplaySource
from simulator.specs import ArmSpec

GENERATOR_SETTINGS = {"rows": 500_000, "days": 14, "ctr": 0.05, "quantities": 2}


class Study:
    """Tuning uses the rows from 50% to 70% of a real log, or of a generated log with a different seed."""

    def __init__(self, path: str | None) -> None:
        self.name = path or "generated"
        self._log = read_log(path or generate_table(seed=1, **GENERATOR_SETTINGS))
        self._tuning_log = self._log if path else read_log(generate_table(seed=900, **GENERATOR_SETTINGS))
        self._simulate_cached = cache(self._simulate)

    def _simulate(self, spec: ArmSpec, is_tuning: bool) -> MetricAggregates:
        log = self._tuning_log if is_tuning else self._log
        source = full_source = ReplaySource.from_log(log.exclude_leaks())
        if is_tuning:
            end_us = compute_warmup_end_us(log, "70%")
            source = replace(
                full_source,
                batches=lambda: filter(len, (batch[batch.time_us <= end_us] for batch in full_source.batches())),
            )
        return run_pass(source, [spec])[spec].aggregates

    def evaluate(self, scenario: Scenario, arm: str) -> MetricAggregates:
        return self._simulate_cached(build_plan(self._log, scenario).arms[arm][0], False)

    def select_best(self, candidates: Sequence[Scenario], arm: str) -> Scenario:
        def compute_tuning_ne(scenario: Scenario) -> float:
            spec = build_plan(self._tuning_log, scenario.having(warmup="50%")).arms[arm][0]
            return compute_arm_metrics([self._simulate_cached(spec, True)]).ne

        return min(candidates, key=compute_tuning_ne) if len(candidates) > 1 else candidates[0]


def format_metrics(aggregates: MetricAggregates, baseline: MetricAggregates) -> str:
    """Format NE, AUC, and the change in NE from `baseline` with its paired interval."""
    metrics, interval = compute_arm_metrics([aggregates]), ""
    if aggregates is not baseline:
        change = compare_arms("", "", [aggregates], [baseline], equal_volume=False).ne_change
        interval = f"{change.value:+.2%} [{100 * change.low:+.2f}, {100 * change.high:+.2f}]"
    return f"{metrics.ne:.4f} | {metrics.auc:.3f} | {interval}"
