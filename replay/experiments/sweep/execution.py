"""Replay a log once for each combination of settings."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from os import PathLike
from typing import Any

from replay.experiments.sweep.combinations import Combination, SettingPath, expand_grid
from replay.experiments.sweep.runs import CompletedRun, PlannedRun, RunStore
from replay.experiments.sweep.schema import FailedRun, SweepResult
from replay.experiments.sweep.selection import SelectionCriteria, build_sweep_result, validate_max_loss_runs
from replay.runner.assembly import assemble_result
from replay.runner.execution import Progress, run_plans
from replay.runner.plan import build_plan, get_score_columns
from replay.runner.simulation import Outcome
from replay.scenario import Scenario
from replay.workers.executor import JobFailure
from simulator.errors import InputError
from simulator.specs import ArmSpec
lazy from replay.logs import Log


def sweep_log(
    log: Log,
    vary: Mapping[str, Any],
    base: Scenario,
    criteria: SelectionCriteria,
    *,
    workers: int | None = None,
    cluster: str | None = None,
    out: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> SweepResult:
    if workers is not None and (cluster or workers < 1):
        raise InputError(f"--workers must be at least 1, and cannot be combined with --cluster. Got {workers}.")
    # Unless the user has defined the arms, a loss is measured against showing every ad.
    if criteria.max_loss is not None and not (base.arm and len(base.arms) > 1):
        base = base.having(arms=("static", *base.arms))
    store = RunStore(out, log)
    runs = [_plan_run(log, combination, store) for combination in _exclude_score_columns(log, expand_grid(vary, base))]
    if isinstance(runs[0], FailedRun) and all(isinstance(run, FailedRun) for run in runs):
        raise InputError(runs[0].error)
    if criteria.max_loss is not None:
        validate_max_loss_runs([run for run in runs if isinstance(run, PlannedRun)])
    pending = [(index, run) for index, run in enumerate(runs) if type(run) is PlannedRun]
    results = run_plans([run.plan for _, run in pending], workers=workers, cluster=cluster, progress=progress)
    with closing(results):
        for pending_index, outcomes in results:
            index, run = pending[pending_index]
            runs[index] = _complete_run(run, outcomes, store)
    completed = [run for run in runs if isinstance(run, CompletedRun)]
    failures = [run for run in runs if isinstance(run, FailedRun)]
    return build_sweep_result(list(runs[0].vary), completed, failures, criteria)


def _exclude_score_columns(log: Log, combinations: list[Combination]) -> Iterator[Combination]:
    """A column that one run replays as its scores must not be a default feature of the other runs."""
    scenarios = [scenario for _, scenario in combinations if isinstance(scenario, Scenario)]
    default_features = log.exclude_leaks().summary.features
    score_columns = set[str]().union(*map(get_score_columns, scenarios)).intersection(default_features)
    features = [name for name in default_features if name not in score_columns]
    for vary, scenario in combinations:
        if isinstance(scenario, Scenario) and scenario.features is None and score_columns - get_score_columns(scenario):
            scenario = scenario.having(features=features)
        yield Combination(vary, scenario)


def _plan_run(log: Log, combination: Combination, store: RunStore) -> PlannedRun | FailedRun:
    """Plan the run of `combination`. If `store` has it, return it as a `CompletedRun`."""
    vary, scenario = combination
    if isinstance(scenario, str):
        return FailedRun(vary=vary, error=scenario)
    varied_arms = {SettingPath.parse(name).arm for name in vary}
    eligible_arms = [arm for arm in scenario.arms if arm in varied_arms] or scenario.arms
    try:
        run = PlannedRun(vary, build_plan(log, scenario), eligible_arms[-1])
    except InputError as error:
        return FailedRun(vary=vary, error=str(error))
    return store.load(run) or run


def _complete_run(
    run: PlannedRun, outcomes: dict[ArmSpec, Outcome] | JobFailure, store: RunStore
) -> CompletedRun | FailedRun:
    if isinstance(outcomes, JobFailure):
        return FailedRun(vary=run.vary, error=outcomes.error)
    aggregates = {
        arm: {spec.warmup.seed: outcomes[spec].aggregates for spec in run.plan.arms[arm]}
        for arm in (run.arm, run.baseline)
    }
    result = assemble_result(run.plan.log.summary, run.plan, outcomes)
    completed = CompletedRun(run.vary, run.plan, run.arm, result, aggregates)
    store.save(completed)
    return completed
