"""Updates the serving model. Publishes, retrains and the guard's checks are SimPy processes."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from simulator.clock import Clock, Order, Process, Tick
from simulator.durations import HOUR, NEVER
from simulator.events import Batch
from simulator.faults.injection import Episodes
from simulator.models.contract import Examples, Model
from simulator.serving.server import Server, ServingFrame
from simulator.specs import LearningSpec
from simulator.training.guard import GUARD_CHECK_INTERVAL_US, Guard, Snapshot
from simulator.training.joiner import Joiner, LabelBatch
from simulator.training.offline import OfflineLog
from simulator.training.records import FaultImpact, TrainingRecords
from simulator.training.warmup import Checkpoint


class Trainer:
    """Training is deferred until a publish, so one model object both learns and serves."""

    def __init__(
        self, spec: LearningSpec, seed: int, faults: Sequence[Episodes], server: Server, checkpoint: Checkpoint
    ) -> None:
        self._spec, self._server, self._clock = spec, server, Clock(checkpoint.origin_us)
        self._joiner = Joiner(spec, seed, faults, checkpoint.origin_us)
        self._offline = OfflineLog(spec, seed, checkpoint.origin_us, checkpoint.delays, checkpoint.reservoir)
        self._records = TrainingRecords(impacts=[FaultImpact(episodes, spec.window_us) for episodes in faults])
        self._now_us = self._learned_us = checkpoint.origin_us - 1  # `Snapshot.learned_us` of the serving model
        self._label_bias, self._bias_due_us = np.ones((1, 2)), -NEVER
        self._published: deque[LabelBatch] = deque()  # kept to be replayed on a new build when it goes live
        self._cutoffs_us: list[int] = []  # of the builds in progress
        self._log_ended = False

        self._guard: Guard | None = None
        if spec.guard != "off":
            coverage, initial = self._offline.estimate_coverage(self._now_us), Snapshot(checkpoint.model, self._now_us)
            self._guard = Guard(spec, initial, coverage * checkpoint.click_ratio, coverage * checkpoint.click_count)
            self._clock.start_process(self._run_guard(self._guard))
        if spec.publish_every_us is not None:
            self._clock.start_process(self._run_publisher(spec.publish_every_us))
        if spec.retrain_every_us is not None:
            self._clock.start_process(self._run_retrainer(spec.retrain_every_us, checkpoint.model))

    def preload(self, batch: Batch, frame: ServingFrame) -> None:
        """Load warm-up rows into the joiner. Their labels are learned, but not counted or sent to the guard."""
        self._joiner.load_batch(batch, frame)
        self._joiner.advance(int(batch.time_us[-1]))

    def run_batch(self, batch: Batch, frame: ServingFrame) -> None:
        """Run the clock to the end of `batch`, which the server must have loaded."""
        self._joiner.load_batch(batch, frame)
        self._offline.load_batch(batch, frame)
        self._run_through(int(batch.time_us[-1]))

    def _run_through(self, end_us: int) -> None:
        self._clock.run_through(end_us)
        self._advance(end_us)
        self._offline.advance(end_us)
        if not self._guard:
            self._pop_guard_labels()
        oldest_us = min(self._cutoffs_us, default=self._offline.get_cutoff_us(end_us))
        while self._published and self._published[0].emitted_us[-1] <= oldest_us:
            self._published.popleft()

    def finish(self, last_us: int) -> TrainingRecords:
        """Run the clock until every window has closed."""
        self._log_ended = True
        self._run_through(last_us + self._spec.window_us)
        self._clock.close_processes()
        self._pop_guard_labels()
        self._drop_training_labels()
        records = self._records
        records.joined, records.late, records.lost, records.peak_size = self._joiner.get_counts()
        records.trips = self._guard.trips if self._guard else []
        return records

    def _run_publisher(self, interval_us: int) -> Process:
        """Every `interval_us`, train the serving model on the labels that the joiner has emitted."""
        while True:
            now_us = yield self._clock.schedule_tick(interval_us, self._joiner.get_trainer_due_us(), Order.PUBLISH)
            self._advance(now_us)
            if batch := self._joiner.pop_training_labels():
                self._train_batch(batch)
                self._learned_us = now_us
                self._records.publishes += 1
                self._records.count_learned(batch, now_us)
                if self._spec.retrain_every_us:
                    self._published.append(batch)

    def _run_retrainer(self, interval_us: int, build: Model) -> Process:
        """Every `interval_us`, retrain the previous `build` on the offline log."""
        while not self._log_ended:
            now_us = yield self._clock.schedule_tick(interval_us, self._offline.get_due_us(), Order.RETRAIN)
            self._advance(now_us)
            if not self._log_ended and (training := self._offline.pop_training_set(now_us)):
                build = build.retrain(training, self._server.model)
                self._records.rows_trained += len(training.sample)
                self._cutoffs_us.append(self._offline.get_cutoff_us(now_us))
                self._clock.start_process(self._deploy_build(build, now_us + self._spec.retrain_takes_us))

    def _deploy_build(self, build: Model, time_us: int) -> Process:
        """At `time_us`, serve a copy of `build`, trained on the labels that were published after its cutoff."""
        now_us = yield Tick(self._clock, time_us, Order.GO_LIVE)
        self._advance(now_us)
        cutoff_us, self._server.model = self._cutoffs_us.pop(0), build.copy()
        if missed := [batch for batch in self._published if batch.emitted_us[-1] > cutoff_us]:
            self._train_batch(LabelBatch.concat(missed).select_between(cutoff_us, now_us))
        if unpublished := self._joiner.pop_training_labels(cutoff_us):  # the build has these from the offline log
            self._records.count_learned(unpublished, now_us)
        self._learned_us = max(self._learned_us, cutoff_us)
        self._records.retrains_us.append(now_us)
        if self._guard:
            self._guard.promote_snapshot(Snapshot(build, cutoff_us), now_us, self._server.model, self._learned_us)

    def _run_guard(self, guard: Guard) -> Process:
        """Check the labels that the joiner has emitted. On a trip, roll back to the trusted snapshot."""
        while True:
            due_us = self._joiner.get_guard_due_us()
            now_us = yield self._clock.schedule_tick(GUARD_CHECK_INTERVAL_US, due_us, Order.GUARD)
            self._advance(now_us)
            batch = self._pop_guard_labels()
            if batch and guard.check_labels(now_us, batch, self._server.model, self._learned_us):
                self._roll_back(guard.trusted)

    def _advance(self, now_us: int) -> None:
        """Serve the impressions up to `now_us`, and emit the labels that are due."""
        if now_us == self._now_us:
            return
        self._now_us = now_us
        self._server.serve_through(now_us)
        self._joiner.advance(now_us)
        if self._guard and self._guard.tripped:
            self._records.discarded += self._drop_training_labels()
        elif self._spec.publish_every_us is None and self._spec.retrain_every_us is None:
            self._drop_training_labels()

    def _train_batch(self, batch: LabelBatch) -> None:
        if self._now_us >= self._bias_due_us:
            self._estimate_label_bias()
        self._server.model.learn(Examples(batch.features, batch.rows, batch.labels, self._label_bias))
        self._records.rows_trained += len(batch.rows)

    def _estimate_label_bias(self) -> None:
        """Update the bias that the model corrects for, from `--negative-rate` and `--late-clicks`."""
        spec, now_us = self._spec, self._now_us
        self._bias_due_us = now_us + min((now_us - self._clock.origin_us) // 10, HOUR)
        coverage = 1.0 if spec.late_clicks == "drop" else self._offline.estimate_coverage(now_us)
        gain = coverage if spec.late_clicks == "rescale" else 1
        self._label_bias = np.array([[gain / spec.negative_rate, coverage]])

    def _pop_guard_labels(self) -> LabelBatch | None:
        if batch := self._joiner.pop_guard_labels():
            for impact in self._records.impacts:
                impact.count_emitted(batch)
        return batch

    def _drop_training_labels(self) -> int:
        batch = self._joiner.pop_training_labels()
        count = len(batch.rows) if batch else 0
        self._records.sent_label_count += count
        return count

    def _roll_back(self, trusted: Snapshot) -> None:
        self._records.discarded += self._drop_training_labels()
        self._server.model, self._learned_us = trusted.model.copy(), trusted.learned_us
        # The labels that are rolled back must not be replayed on a new build.
        retained = (batch.select_between(-NEVER, trusted.learned_us) for batch in self._published)
        self._published = deque(batch for batch in retained if len(batch.rows))
