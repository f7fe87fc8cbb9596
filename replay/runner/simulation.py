"""One pass over a log, which serves any number of arms."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from replay.logs.threads import prefetch_items
from replay.metrics.aggregates import MetricAggregates
from replay.metrics.recorder import MetricsRecorder
from replay.metrics.schema import Fatigue
from replay.runner.source import ReplaySource
from simulator.arm import Arm
from simulator.events import Batch, FloatArray, ServingResult, UserModel
from simulator.models.contract import FeatureLayout
from simulator.models.inputs import ModelInputs
from simulator.serving.features import FEEDBACK_FEATURES, FEEDBACK_WIDTH
from simulator.sessions import SessionsByGap, SessionTracker
from simulator.specs import ArmSpec, WarmupSpec
from simulator.training.records import TrainingRecords
from simulator.training.warmup import Checkpoint, Warmup

type BatchCallback = Callable[[ArmSpec, Batch, ServingResult], None]

_PREFETCH_BATCHES = 6
# Per-user tables fragment the heap as they grow. Releasing that memory is slow, so it is done only for a log with
# many users, once every `_TRIM_INTERVAL` batches.
_TRIM_MIN_USERS, _TRIM_INTERVAL = 1_000_000, 16


@dataclass(frozen=True)
class Outcome:
    aggregates: MetricAggregates
    records: TrainingRecords | None
    is_warmup_trained: bool
    layout: FeatureLayout
    importance: dict[str, FloatArray]
    show_rate: float
    threshold: float | None  # the pacer's final threshold
    fatigue: Fatigue | None  # of the log, if the pass estimated it


def get_pass_key(spec: ArmSpec) -> object:
    """Arms with equal keys can share a pass. A paced arm must run after its volume reference."""
    return spec.warmup.seed, spec.warmup.end_us, spec.metrics, bool(spec.volume_reference)


def _create_inputs(source: ReplaySource, spec: WarmupSpec) -> ModelInputs:
    return ModelInputs(spec, source.schema, FEEDBACK_FEATURES[: FEEDBACK_WIDTH[spec.feedback]])


def train_warmup(source: ReplaySource, spec: WarmupSpec) -> Checkpoint:
    """Train the warm-up model of `spec`, for use by several passes."""
    inputs = _create_inputs(source, spec)
    warmup = Warmup(spec, inputs, source.start_us, None)
    for batch, sessions in _read_batches(source, spec, [spec.session_gap_us] if spec.feedback else []):
        if batch.time_us[0] > spec.end_us:
            break
        warmup.add_batch(_create_view(inputs, spec, batch, sessions))
    return warmup.finish()


def run_pass(
    source: ReplaySource,
    specs: Sequence[ArmSpec],
    *,
    checkpoints: dict[WarmupSpec, Checkpoint] | None = None,
    show_rates: Mapping[ArmSpec, float] | None = None,
    create_user_model: Callable[[], UserModel] | None = None,
    callback: BatchCallback | None = None,
    report_rows: Callable[[int], None] | None = None,
    threaded: bool = False,
) -> dict[ArmSpec, Outcome]:
    """Simulate `specs`, which must have equal `get_pass_key`.

    `checkpoints` holds trained warm-up models; missing ones are added to it. `show_rates` has those of the volume
    references. `create_user_model` creates reactive users for each arm. `callback` receives every scored batch in
    order, and `report_rows` each batch's row count. With `threaded`, reading and recording overlap with serving.
    """
    arms = _ArmGroup(source, specs, {} if checkpoints is None else checkpoints, show_rates or {}, create_user_model)
    users_react = create_user_model is not None
    recorder = MetricsRecorder(
        specs, source.schema, source.summary, source.end_us, users_react=users_react, read_batches=source.batches
    )
    metrics_gap_us = specs[0].metrics.session_gap_us
    arm_gaps_us = [spec.warmup.session_gap_us for spec in specs if spec.warmup.feedback or spec.delivery]
    batches = _read_batches(source, specs[0].warmup, [metrics_gap_us, *arm_gaps_us])
    recording: Future[None] | None = None
    if threaded:
        batches = prefetch_items(batches, _PREFETCH_BATCHES)
    with closing(batches), ThreadPoolExecutor(1) as thread:
        for batch_count, (batch, sessions) in enumerate(batches, 1):
            batch = replace(batch, session=sessions[metrics_gap_us])
            if batch.time_us[0] <= specs[0].warmup.end_us:
                arms.warm_up(batch, sessions)
                record = partial(recorder.add_warmup_batch, batch)
            else:
                served = arms.serve(batch, sessions)
                record = partial(recorder.add_batch, batch, served)
                if callback:
                    for spec in specs:
                        callback(spec, batch, served[spec])
            if recording:
                recording.result()
            recording = thread.submit(record) if threaded else record()
            if report_rows:
                report_rows(len(batch))
            if batch_count % _TRIM_INTERVAL == 0 and source.summary.users > _TRIM_MIN_USERS:
                pa.default_memory_pool().release_unused()
        if recording:
            recording.result()
    return arms.finish(recorder.compute_aggregates(), recorder.estimate_fatigue())


def _read_batches(
    source: ReplaySource, spec: WarmupSpec, session_gaps_us: Iterable[int]
) -> Generator[tuple[Batch, SessionsByGap]]:
    """Yield batches that lie wholly inside or after the warm-up, with assumed delays drawn, and their sessions."""
    tracker = SessionTracker(session_gaps_us)
    for batch in source.batches():
        if source.assumed_delay:
            batch = source.assumed_delay.assign_delays(spec.seed, batch)
        split_index = int(batch.time_us.searchsorted(spec.end_us, "right"))
        for part in filter(len, (batch[:split_index], batch[split_index:])):
            yield part, tracker.assign_sessions(part)


def _create_view(inputs: ModelInputs, spec: WarmupSpec, batch: Batch, sessions: SessionsByGap) -> Batch:
    """Return `batch` with the model inputs and the sessions of `spec`."""
    return replace(inputs.transform_batch(batch), session=sessions.get(spec.session_gap_us))


class _ArmGroup:
    """The arms of one pass, served one after another: they make many small calls, so threads would gain nothing."""

    def __init__(
        self,
        source: ReplaySource,
        specs: Sequence[ArmSpec],
        checkpoints: dict[WarmupSpec, Checkpoint],
        show_rates: Mapping[ArmSpec, float],
        create_user_model: Callable[[], UserModel] | None,
    ) -> None:
        create_users: Callable[[], UserModel | None] = create_user_model or (lambda: None)
        self._inputs = {
            warmup: checkpoints[warmup].inputs if warmup in checkpoints else _create_inputs(source, warmup)
            for warmup in dict.fromkeys(spec.warmup for spec in specs)
        }
        self._checkpoints = checkpoints
        self._warmups = {
            warmup: Warmup(warmup, inputs, source.start_us, create_users())
            for warmup, inputs in self._inputs.items()
            if warmup not in checkpoints
        }
        self._arms: dict[ArmSpec, Arm] = {}
        for spec in specs:
            paced_spec, schema = _resolve_pacing(spec, show_rates), self._inputs[spec.warmup].schema
            self._arms[spec] = Arm(paced_spec, schema, source.start_us, source.end_us, create_users())
        self._offered_count, self._shown_counts = 0, dict.fromkeys(specs, 0)

    def warm_up(self, batch: Batch, sessions: SessionsByGap) -> None:
        views = {warmup: _create_view(inputs, warmup, batch, sessions) for warmup, inputs in self._inputs.items()}
        for spec, warmup in self._warmups.items():
            warmup.add_batch(views[spec])
        for arm_spec, arm in self._arms.items():
            arm.warm_up(views[arm_spec.warmup])

    def serve(self, batch: Batch, sessions: SessionsByGap) -> dict[ArmSpec, ServingResult]:
        if not self._offered_count:  # the warm-up has just ended
            for warmup in list(self._warmups):
                self._checkpoints[warmup] = self._warmups.pop(warmup).finish()
            for spec, arm in self._arms.items():
                arm.start(self._checkpoints[spec.warmup])
        self._offered_count += len(batch)
        views = {warmup: _create_view(inputs, warmup, batch, sessions) for warmup, inputs in self._inputs.items()}
        served: dict[ArmSpec, ServingResult] = {}
        # Frozen arms with the same model and no feedback have the same scores.
        frozen_scores: dict[WarmupSpec, FloatArray] = {}
        for spec, arm in self._arms.items():
            shares_scores = not (spec.learning or spec.warmup.feedback)
            served[spec] = arm.serve(views[spec.warmup], frozen_scores.get(spec.warmup) if shares_scores else None)
            self._shown_counts[spec] += int(np.count_nonzero(served[spec].shown))
            if shares_scores:
                frozen_scores[spec.warmup] = served[spec].score
        return served

    def finish(self, aggregates: Mapping[ArmSpec, MetricAggregates], fatigue: Fatigue | None) -> dict[ArmSpec, Outcome]:
        outcomes = {}
        for spec, arm in self._arms.items():
            checkpoint = self._checkpoints[spec.warmup]
            outcomes[spec] = Outcome(
                aggregates=aggregates[spec],
                importance=arm.server.compute_importance(),
                records=arm.finish(),
                is_warmup_trained=checkpoint.is_trained,
                layout=checkpoint.inputs.layout,
                show_rate=self._shown_counts[spec] / self._offered_count,
                threshold=arm.server.finish(),
                fatigue=fatigue,
            )
        return outcomes


def _resolve_pacing(spec: ArmSpec, show_rates: Mapping[ArmSpec, float]) -> ArmSpec:
    if not (spec.delivery and spec.volume_reference):
        return spec
    keep = max(show_rates[spec.volume_reference], 1e-9)
    return replace(spec, delivery=replace(spec.delivery, keep=keep, volume_of=None))
