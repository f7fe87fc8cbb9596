"""Runs one plan, or the many plans of a sweep, on a log."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

lazy from loky import cpu_count  # unlike os.process_cpu_count, it respects a container's quota

from replay.process import load_libraries
from replay.results.run import RunResult
from replay.runner.assembly import assemble_result
from replay.runner.plan import Plan, build_plan
from replay.runner.scheduler import PassJob, Scheduler, SharedLog, partition_for_latency, partition_for_throughput
from replay.runner.simulation import BatchCallback, Outcome, run_pass
from replay.runner.source import ReplaySource
from replay.scenario import Scenario
from replay.workers.executor import Executor, JobFailure, ProcessExecutor, create_scratch_directory, run_job
from simulator.errors import InputError
from simulator.events import UserModel
from simulator.specs import ArmSpec
lazy from replay.logs import Log
lazy from replay.provenance import compute_plugin_digests
lazy from replay.runner.predictions import open_prediction_writer
lazy from replay.workers.cluster import ClusterExecutor

type Progress = Callable[[int, int], None]  # called with the completed work and the total

MIN_PARALLEL_ROWS = 150_000  # a smaller log is replayed before a worker has started
MAX_PARALLEL_USERS = 2_000_000  # each process holds state for every user, which takes gigabytes beyond this


def replay_log(
    log: Log, scenario: Scenario, *, predictions: str | PathLike[str] | None = None, progress: Progress | None = None
) -> RunResult:
    plan = build_plan(log, scenario)
    source = ReplaySource.from_log(plan.log, plan.specs)
    with open_prediction_writer(predictions, plan) if predictions else nullcontext() as callback:
        return assemble_result(source.summary, plan, run_plan(source, plan, callback=callback, progress=progress))


def run_plan(
    source: ReplaySource,
    plan: Plan,
    *,
    create_user_model: Callable[[], UserModel] | None = None,
    callback: BatchCallback | None = None,
    progress: Progress | None = None,
) -> dict[ArmSpec, Outcome]:
    """Simulate the arms in this process and, on a long log, in workers too. `progress` counts rows."""
    # A callback cannot leave this process, and a plug-in may have been defined in it.
    is_transferable = not (create_user_model or callback or plan.scenario.plugins)
    is_large = source.summary.impressions >= MIN_PARALLEL_ROWS and source.summary.users <= MAX_PARALLEL_USERS
    passes = partition_for_latency(plan.specs, cpu_count() if is_transferable and is_large else 1)
    partitions = [partition for pass_partitions in passes for partition in pass_partitions]
    worker_count = max(map(len, passes)) - 1
    completed_rows = 0

    def report_rows(row_count: int) -> None:
        nonlocal completed_rows
        completed_rows += row_count * (1 + scheduler.submitted_job_count)  # workers advance at about the same rate
        if progress:
            progress(completed_rows, source.summary.impressions * len(partitions))

    run_local_pass = partial(run_pass, create_user_model=create_user_model, callback=callback, report_rows=report_rows)

    def run_inline(job: PassJob) -> dict[ArmSpec, Outcome]:
        return run_local_pass(source, job.specs, show_rates=job.show_rates, threaded=not worker_count)

    with ExitStack() as stack:
        log, executor = SharedLog(source), None
        if worker_count:
            directory = stack.enter_context(create_scratch_directory())
            executor = stack.enter_context(closing(_start_processes(directory, worker_count, [plan.scenario])))
            if not source.is_portable:
                log = SharedLog.spool(source, directory)
                source = log.open(directory)
        scheduler = Scheduler(log, partitions, executor, run_inline=run_inline, fail_fast=True)
        return cast(dict[ArmSpec, Outcome], dict(scheduler.run_jobs()))


def run_plans(
    plans: Sequence[Plan], *, workers: int | None = None, cluster: str | None = None, progress: Progress | None = None
) -> Generator[tuple[int, dict[ArmSpec, Outcome] | JobFailure]]:
    """Yield each plan's index and outcomes when its last arm completes. Close the generator to stop early.

    An arm that several plans have is simulated once. `progress` counts arms.
    """
    plan_specs = [plan.specs for plan in plans]
    plan_indices: dict[ArmSpec, list[int]] = defaultdict(list)
    for index, specs in enumerate(plan_specs):
        for spec in specs:
            plan_indices[spec].append(index)
    if not plan_indices:
        return
    worker_count = min(workers or cpu_count(), len(plan_indices))
    partial_outcomes: dict[int, dict[ArmSpec, Any]] = defaultdict(dict)
    with create_scratch_directory() as directory, ExitStack() as stack:
        executor = _start_executor(directory, worker_count, cluster, [plan.scenario for plan in plans])
        if executor:
            stack.callback(executor.close)
        scheduler = Scheduler(
            SharedLog.spool(ReplaySource.from_log(plans[0].log, plan_indices), directory),
            partition_for_throughput(list(plan_indices), executor.slots if executor else 1),
            executor,
            run_inline=None if executor else partial(run_job, directory=directory),
            checkpoint_directory=directory,
        )
        for completed_count, (spec, outcome) in enumerate(scheduler.run_jobs(), 1):
            for index in plan_indices[spec]:
                partial_outcomes[index][spec] = outcome
                if len(partial_outcomes[index]) == len(plan_specs[index]):
                    outcomes = partial_outcomes.pop(index)
                    failures = [outcomes[spec] for spec in plan_specs[index] if isinstance(outcomes[spec], JobFailure)]
                    yield index, failures[0] if failures else outcomes
            if progress:
                progress(completed_count, len(plan_indices))


def _start_executor(
    directory: Path, worker_count: int, cluster: str | None, scenarios: Sequence[Scenario]
) -> Executor | None:
    """Start the workers of a sweep. Return None if its jobs run in this process."""
    plugins = list({plugin for scenario in scenarios for plugin in scenario.plugins})
    local_plugins = [plugin for plugin in plugins if plugin.is_process_local]
    if cluster:
        if local_plugins:
            raise InputError(f"A cluster cannot load {local_plugins[0]}. Put it in a file that every worker has.")
        return ClusterExecutor(directory, cluster, {plugin: compute_plugin_digests(plugin) for plugin in plugins})
    # A plug-in gets a new process even with one worker, so that the source on disk is what runs.
    if local_plugins or (worker_count == 1 and not plugins):
        return None
    return _start_processes(directory, worker_count, scenarios)


def _start_processes(directory: Path, worker_count: int, scenarios: Sequence[Scenario]) -> ProcessExecutor:
    """Start workers that import the libraries of `scenarios` while this process reads the log."""
    if any(scenario.plugins for scenario in scenarios):
        return ProcessExecutor(directory, worker_count, preload=None)
    models = {model for scenario in scenarios for model in scenario.models}
    return ProcessExecutor(directory, worker_count, preload=partial(load_libraries, models, PassJob.__module__))
