"""Partitions arms into jobs, and runs the jobs in dependency order."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from replay.runner.simulation import Outcome, get_pass_key, run_pass, train_warmup
from replay.runner.source import ReplaySource
from replay.workers.executor import Executor, JobFailure
from simulator.errors import InputError
from simulator.events import Batch
from simulator.models.inputs import can_learn
from simulator.plugins import PluginSpec
from simulator.specs import ArmSpec, WarmupSpec
from simulator.training.warmup import Checkpoint

_SPOOL_NAME = "log"


@dataclass(frozen=True)
class SharedLog:
    """A picklable log. Jobs read the spool file if `files` names it, and otherwise the original log."""

    header: ReplaySource
    files: tuple[str, ...] = ()

    @classmethod
    def spool(cls, source: ReplaySource, directory: Path) -> SharedLog:
        """Read and encode `source` once, into a file in `directory` that jobs read one batch at a time."""
        with (directory / _SPOOL_NAME).open("wb") as file:
            for batch in source.batches():
                pickle.dump(batch, file, protocol=5)
        return cls(replace(source, batches=list), (_SPOOL_NAME,))

    def open(self, directory: Path) -> ReplaySource:
        if not self.files:
            return self.header
        return replace(self.header, batches=partial(_read_batches, directory / _SPOOL_NAME))


def _read_batches(path: Path) -> Iterator[Batch]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


@dataclass(frozen=True, eq=False)
class WarmupJob:
    """Train a warm-up model that several passes share."""

    log: SharedLog
    spec: WarmupSpec

    @property
    def files(self) -> list[str]:
        return [*self.log.files]

    def run(self, directory: Path) -> bytes:
        checkpoint = train_warmup(self.log.open(directory), self.spec)
        try:
            return pickle.dumps({self.spec: checkpoint}, protocol=5)
        except pickle.PicklingError, TypeError, AttributeError:
            return pickle.dumps({})  # a plug-in that cannot be pickled is trained by each pass


@dataclass(frozen=True, eq=False)
class PassJob:
    """Simulate `specs` in one pass."""

    log: SharedLog
    specs: list[ArmSpec]
    checkpoints: Mapping[WarmupSpec, str]  # the files with its WarmupJobs' results
    show_rates: Mapping[ArmSpec, float]

    @property
    def files(self) -> list[str]:
        return [*self.log.files, *self.checkpoints.values()]

    def run(self, directory: Path) -> dict[ArmSpec, Outcome]:
        checkpoints: dict[WarmupSpec, Checkpoint] = {}
        for spec, name in self.checkpoints.items():
            if isinstance(spec.model, PluginSpec) and can_learn(spec.model):
                # Its classes must be imported before their instances can be unpickled.
                spec.model.create()
            checkpoints |= pickle.loads((directory / name).read_bytes())
        return run_pass(self.log.open(directory), self.specs, checkpoints=checkpoints, show_rates=self.show_rates)


type Partition = list[ArmSpec]  # the arms of one PassJob

_MAX_JOB_COST = 3.0  # larger jobs use more memory, and lose more work when a sweep is interrupted


def _estimate_cost(specs: Sequence[ArmSpec]) -> float:
    """Return the approximate CPU time, in units of one learning arm without feedback features."""
    return sum(0.15 + (0.85 if spec.learning else 0) + (0.8 if spec.warmup.feedback else 0) for spec in specs)


def partition_for_latency(specs: Sequence[ArmSpec], process_count: int) -> list[list[Partition]]:
    """Return, for each pass, at most `process_count` partitions of similar cost."""
    passes: dict[object, list[ArmSpec]] = defaultdict(list)
    for spec in sorted(specs, key=lambda spec: bool(spec.volume_reference)):
        passes[get_pass_key(spec)].append(spec)
    partitions = []
    for pass_specs in passes.values():
        units = [[spec] for spec in pass_specs if spec.learning]
        bins: list[Partition] = [[] for _ in range(min(process_count, max(len(units), 1)))]
        units.append([spec for spec in pass_specs if not spec.learning])  # frozen arms may share their scores
        for unit in sorted(units, key=_estimate_cost, reverse=True):
            min(bins, key=_estimate_cost).extend(unit)
        partitions.append(bins)
    return partitions


def partition_for_throughput(specs: Sequence[ArmSpec], process_count: int) -> list[Partition]:
    """Group adjacent arms into partitions that are small enough to give each process several jobs."""
    max_cost = min(_estimate_cost(specs) / (2 * process_count), _MAX_JOB_COST)
    partitions: list[Partition] = []
    open_partitions: dict[object, Partition] = {}
    for spec in specs:
        # Frozen arms of one model share their scores, so they are kept together.
        key = get_pass_key(spec), None if spec.learning else spec.warmup
        cost_limit = max_cost if spec.learning else max(max_cost, 0.5)
        if key not in open_partitions or _estimate_cost([*open_partitions[key], spec]) > cost_limit:
            open_partitions[key] = []
            partitions.append(open_partitions[key])
        open_partitions[key].append(spec)
    return partitions


class Scheduler:
    """Starts a job for each partition, in list order as far as the dependencies allow.

    With `run_inline`, this process runs jobs too. With `checkpoint_directory`, a warm-up model that several partitions
    use is trained once, by a job of its own. With `fail_fast`, a failed job raises `InputError`; otherwise only the
    arms that cause the failure, or depend on one that does, have `JobFailure` as their outcome.
    """

    def __init__(
        self,
        log: SharedLog,
        partitions: list[Partition],
        executor: Executor | None,
        *,
        run_inline: Callable[[Any], Any] | None = None,
        checkpoint_directory: Path | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._log, self._executor, self._run_inline, self._fail_fast = log, executor, run_inline, fail_fast
        self._pending = list(partitions)
        self._running: dict[Future[Any], WarmupJob | PassJob] = {}
        self._show_rates: dict[ArmSpec, float] = {}
        self._checkpoint_paths = _assign_checkpoints(partitions, checkpoint_directory) if checkpoint_directory else {}
        self._started_warmups: set[WarmupSpec] = set()
        self._saved_warmups: set[WarmupSpec] = set()

    @property
    def submitted_job_count(self) -> int:
        return len(self._running)

    def run_jobs(self) -> Iterator[tuple[ArmSpec, Outcome | JobFailure]]:
        """Yield each arm's outcome when its job completes."""
        while self._pending or self._running:
            inline_job = self._pop_ready_job() if self._run_inline else None
            while self._executor and len(self._running) < self._executor.slots and (job := self._pop_ready_job()):
                self._running[self._executor.submit(job)] = job
            if self._run_inline and inline_job:
                yield from self._handle_result(inline_job, self._run_inline(inline_job))
            # Nothing is submitted during an inline job, so every worker must be free before the next one starts.
            wait(self._running, return_when=ALL_COMPLETED if inline_job else FIRST_COMPLETED)
            for future in [future for future in self._running if future.done()]:
                yield from self._handle_result(self._running.pop(future), future.result())
            self._delete_unused_checkpoints()

    def _pop_ready_job(self) -> WarmupJob | PassJob | None:
        paths = self._checkpoint_paths
        for partition in self._pending:
            checkpoints = {spec.warmup: paths[spec.warmup].name for spec in partition if spec.warmup in paths}
            for warmup in checkpoints:
                if warmup not in self._started_warmups:
                    self._started_warmups.add(warmup)
                    return WarmupJob(self._log, warmup)
            references = {spec.volume_reference for spec in partition if spec.volume_reference}
            if checkpoints.keys() <= self._saved_warmups and references <= self._show_rates.keys():
                self._pending.remove(partition)
                return PassJob(self._log, partition, checkpoints, {spec: self._show_rates[spec] for spec in references})
        return None

    def _handle_result(self, job: WarmupJob | PassJob, result: Any) -> Iterator[tuple[ArmSpec, Outcome | JobFailure]]:
        if isinstance(result, JobFailure):
            yield from ((spec, result) for spec in self._handle_failure(job, result))
        elif isinstance(job, WarmupJob):
            self._checkpoint_paths[job.spec].write_bytes(result)
            self._saved_warmups.add(job.spec)
        else:
            self._show_rates |= {spec: outcome.show_rate for spec, outcome in result.items()}
            yield from result.items()

    def _handle_failure(self, job: WarmupJob | PassJob, failure: JobFailure) -> list[ArmSpec]:
        """Return the arms that fail with `job`, and remove them from the pending partitions."""
        if self._fail_fast:
            raise InputError(failure.error)
        if isinstance(job, PassJob) and len(job.specs) > 1:
            self._pending[:0] = [[spec] for spec in job.specs]  # retry each arm alone, to isolate the failure
            return []
        pending_specs = [spec for partition in self._pending for spec in partition]
        failed = job.specs if isinstance(job, PassJob) else [spec for spec in pending_specs if spec.warmup == job.spec]
        failed = failed + [spec for spec in pending_specs if spec.volume_reference in failed and spec not in failed]
        remaining = [[spec for spec in partition if spec not in failed] for partition in self._pending]
        self._pending = [partition for partition in remaining if partition]
        return failed

    def _delete_unused_checkpoints(self) -> None:
        partitions = [*self._pending, *(job.specs for job in self._running.values() if isinstance(job, PassJob))]
        for warmup in self._saved_warmups - {spec.warmup for partition in partitions for spec in partition}:
            self._checkpoint_paths[warmup].unlink()
            self._saved_warmups.remove(warmup)


def _assign_checkpoints(partitions: list[Partition], directory: Path) -> dict[WarmupSpec, Path]:
    """Return a path in `directory` for each trainable warm-up model that more than one partition uses."""
    counts = Counter(warmup for partition in partitions for warmup in dict.fromkeys(spec.warmup for spec in partition))
    shared = [warmup for warmup, count in counts.items() if count > 1 and can_learn(warmup.model)]
    return {warmup: directory / f"checkpoint-{index}" for index, warmup in enumerate(shared)}
