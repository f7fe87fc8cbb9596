"""One arm: a server, and a trainer if the arm learns."""

from simulator.events import Batch, FloatArray, Schema, ServingResult, UserModel
from simulator.faults.injection import Episodes, apply_stream_faults
from simulator.serving.server import FeatureState, Server, ServingFrame
from simulator.specs import ArmSpec
from simulator.training.records import TrainingRecords
from simulator.training.trainer import Trainer
from simulator.training.warmup import Checkpoint


class Arm:
    """Call `warm_up` with each warm-up batch, then `start`, then `serve` with each later batch, then `finish`."""

    def __init__(
        self, spec: ArmSpec, schema: Schema, first_us: int, last_us: int, user_model: UserModel | None
    ) -> None:
        self._spec, self._seed, self._last_us = spec, spec.warmup.seed, last_us
        self._state = FeatureState(spec.warmup, schema, user_model)
        self.server = Server(self._state, spec.delivery, self._seed)
        self._trainer: Trainer | None = None
        self._faults = [
            Episodes.from_fault(fault, self._seed, first_us, spec.warmup.end_us + 1, last_us)
            for fault in (spec.learning.faults if spec.learning else ())
        ]
        self._preload_batches: list[tuple[Batch, ServingFrame]] = []

    def warm_up(self, batch: Batch) -> None:
        frame = self.server.warm_up(batch)
        learning = self._spec.learning
        if learning and learning.emit_on_click:
            # Negatives are emitted a window late, so without those of the warm-up the first labels are all positive.
            start = batch.time_us.searchsorted(self._spec.warmup.end_us - learning.window_us, "right")
            if start < len(batch):
                self._preload_batches.append((batch[start:], frame[start:]))

    def start(self, checkpoint: Checkpoint) -> None:
        learning = self._spec.learning
        self.server.start(checkpoint.model.copy() if learning else checkpoint.model)
        if learning:
            self._trainer = Trainer(learning, self._seed, self._faults, self.server, checkpoint)
            while self._preload_batches:
                self._trainer.preload(*self._preload_batches.pop(0))

    def serve(self, batch: Batch, scores: FloatArray | None = None) -> ServingResult:
        """`scores`, if given, are those that another arm computed for `batch` with the same frozen model."""
        frame, last_us = self._state.create_frame(batch), int(batch.time_us[-1])
        served = self.server.load_batch(batch, frame, apply_stream_faults(self._faults, batch), scores)
        if self._trainer:
            self._trainer.run_batch(batch, frame)
        self.server.serve_through(last_us)
        self.server.store_recent_rows(frame)
        return served

    def finish(self) -> TrainingRecords | None:
        return self._trainer.finish(self._last_us) if self._trainer else None
