"""Serving: feedback features, then the model, then the policy."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from simulator.events import Batch, BoolArray, FloatArray, IntArray, Schema, ServingResult, UserModel
from simulator.faults.injection import FaultyStream
from simulator.models.contract import Features, Model, Values
from simulator.serving.delivery import Delivery, create_delivery
from simulator.serving.features import COMMIT, FEEDBACK_FEATURES, OBSERVE, FeedbackState
from simulator.specs import DeliverySpec, WarmupSpec

_RECENT_ROWS = 2048
_MAX_NARROW_ROWS, _MIN_NARROW_WAVES = 4, 6  # at least 6 waves of at most 4 rows are faster to serve speculatively
_MAX_SPECULATED_WAVES = 64


@dataclass(frozen=True)
class ServingFrame(Features):
    """A batch's features as one arm served them, with the feedback features last, and its decisions and outcomes."""

    shown: BoolArray
    clicked: BoolArray
    score: FloatArray


class FeatureState:
    """One arm's per-user state: the feedback features that its model reads, and its user model."""

    def __init__(self, spec: WarmupSpec, schema: Schema, user_model: UserModel | None) -> None:
        self.schema, self.session_gap_us, self.user_model = schema, spec.session_gap_us, user_model
        self.feedback = FeedbackState(schema.has_dwell, schema.user_count) if spec.feedback else None

    def create_frame(self, batch: Batch) -> ServingFrame:
        values = batch.numeric
        if self.feedback:
            values = np.zeros((len(batch), values.shape[1] + len(FEEDBACK_FEATURES)), np.float32)
            values[:, : batch.numeric.shape[1]] = batch.numeric
        shown, clicked, score = np.ones(len(batch), np.bool_), batch.clicked.copy(), np.zeros(len(batch))
        return ServingFrame(
            batch.ids, values, shown, clicked, score, raw_cells=batch.raw_cells, fixed_score=batch.fixed_score
        )

    def show_all(self, batch: Batch, frame: ServingFrame, stream: FaultyStream | None = None) -> ServingFrame:
        if self.user_model:
            frame.clicked[:] = self.user_model.simulate_clicks(batch, np.arange(len(batch)), frame.shown)
        if self.feedback:
            self.feedback.replay_batch(batch, frame.shown, frame.clicked, frame.values, stream)
        return frame


class Server:
    """Serves a batch one interval at a time. `model` may be changed between intervals."""

    model: Model

    def __init__(self, state: FeatureState, delivery: DeliverySpec | None, seed: int) -> None:
        self._state = state
        self._delivery = delivery and create_delivery(delivery, state.schema, state.session_gap_us, seed)
        # A policy may read feedback features that the arm's model does not.
        self._feedback = state.feedback
        if self._delivery and self._delivery.reads_feedback and not state.feedback:
            self._feedback = FeedbackState(state.schema.has_dwell, state.schema.user_count)
        self._recent: ServingFrame | None = None
        self.served_count = 0

    def warm_up(self, batch: Batch) -> ServingFrame:
        """Show every ad of a warm-up batch."""
        frame = self._state.show_all(batch, self._state.create_frame(batch))
        if self._delivery:
            values = self._get_feedback_values(frame)
            if self._feedback and not self._state.feedback:
                self._feedback.replay_batch(batch, frame.shown, frame.clicked, values)
            result = ServingResult(frame.score, frame.shown, frame.clicked, np.zeros(len(batch), np.bool_))
            self._delivery.load_batch(batch, result, values, FaultyStream.create_fault_free(batch))
            self._delivery.warm_up(_RECENT_ROWS)
        self.store_recent_rows(frame)
        return frame

    def store_recent_rows(self, frame: ServingFrame) -> None:
        """Keep the last rows, from which the pacer's first threshold and the feature importance are computed."""
        frame = frame[-_RECENT_ROWS:]
        self._recent = ServingFrame.concat([self._recent, frame] if self._recent else [frame])[-_RECENT_ROWS:]

    def compute_importance(self) -> dict[str, FloatArray]:
        assert self._recent
        return self.model.compute_importance(self._recent)

    def start(self, model: Model) -> None:
        self.model = model
        if self._delivery and self._recent:
            self._delivery.start(model.predict(self._recent, np.arange(len(self._recent))))

    def finish(self) -> float | None:
        """Return the pacer's median threshold, if there is one."""
        return self._delivery.finish() if self._delivery else None

    def load_batch(
        self, batch: Batch, frame: ServingFrame, stream: FaultyStream | None = None, scores: FloatArray | None = None
    ) -> ServingResult:
        """Bind the next batch. `serve_through` fills in the result. `scores` are a frozen model's, if precomputed."""
        self._batch, self._frame, self._rows, self.served_count = batch, frame, np.arange(len(batch)), 0
        self._is_prescored = scores is not None and not self._state.feedback
        self._scores = scores if scores is not None and self._is_prescored else frame.score
        result = ServingResult(self._scores, frame.shown, frame.clicked, np.zeros(len(batch), np.bool_))
        if not self._delivery:
            self._state.show_all(batch, frame, stream)
            return result
        values, stream = self._get_feedback_values(frame), stream or FaultyStream.create_fault_free(batch)
        if self._feedback:
            self._feedback.load_batch(batch, frame.shown, frame.clicked, values, stream)
        self._delivery.load_batch(batch, result, values, stream)
        return result

    def _get_feedback_values(self, frame: ServingFrame) -> Values:
        """Return the matrix whose last columns receive the feedback features, if the model or the policy reads them."""
        if self._feedback is self._state.feedback:
            return frame.values
        return np.empty((len(frame), len(FEEDBACK_FEATURES)), np.float32)

    def serve_through(self, now_us: int) -> None:
        """Serve every impression with a timestamp up to and including `now_us`."""
        delivery, start = self._delivery, self.served_count
        self.served_count = end = int(self._batch.time_us.searchsorted(now_us, "right"))
        if end > start and not self._is_prescored and not (delivery and self._state.feedback):
            self._scores[start:end] = self.model.predict(self._frame, self._rows[start:end])
        while delivery and start < end:
            stop = delivery.find_period_end(start, end)
            if self._state.user_model or delivery.needs_waves(scores_use_feedback=bool(self._state.feedback)):
                self._serve_waves(delivery, *delivery.waves.split(start, stop))
            else:
                delivery.decide_rows(self._rows[start:stop])
                self._score_rows(self._rows[start:stop], OBSERVE | COMMIT)
            delivery.record_decisions(start, stop)
            start = stop

    def _score_rows(self, rows: IntArray, steps: int) -> None:
        """Apply the feedback `steps` to `rows`, and compute their scores if those depend on feedback features."""
        if self._feedback:
            self._feedback.process_rows(rows, steps)
        if self._state.feedback:
            self._scores[rows] = self.model.predict(self._frame, rows)

    def _serve_waves(self, delivery: Delivery, rows: IntArray, bounds: list[int]) -> None:
        frame, feedback, user_model = self._frame, self._feedback, self._state.user_model
        speculation_end = len(bounds) - _MIN_NARROW_WAVES if delivery.can_speculate and not user_model else 0
        for index in range(len(bounds) - 1):
            wave = rows[bounds[index] : bounds[index + 1]]
            if index < speculation_end and len(wave) <= _MAX_NARROW_ROWS and feedback:
                return self._serve_speculatively(delivery, feedback, rows, bounds[index:])
            self._score_rows(wave, OBSERVE)
            delivery.decide_wave(wave)
            if user_model:
                frame.clicked[wave] = user_model.simulate_clicks(self._batch, wave, frame.shown[wave])
            if feedback:
                feedback.process_rows(wave, COMMIT)
            delivery.commit_wave(wave)

    def _serve_speculatively(
        self, delivery: Delivery, feedback: FeedbackState, rows: IntArray, bounds: list[int]
    ) -> None:
        """Decide many waves at once, using features computed from assumed decisions.

        The results are valid up to and including the first wave with a mismatch. The rest are the next assumption.
        """
        shown, first_wave, wave_count = self._frame.shown, 0, len(bounds) - 1
        while first_wave < wave_count:
            end_wave = min(first_wave + _MAX_SPECULATED_WAVES, wave_count)
            speculated = rows[bounds[first_wave] : bounds[end_wave]]
            assumed = shown[speculated]
            feedback.preview_rows(speculated)
            self._score_rows(speculated, 0)
            delivery.decide_wave(speculated)
            mismatch = shown[speculated] != assumed
            first_mismatch = int(mismatch.argmax())
            if mismatch[first_mismatch]:
                end_wave = bisect_right(bounds, bounds[first_wave] + first_mismatch)
            feedback.process_rows(rows[bounds[first_wave] : bounds[end_wave]], OBSERVE | COMMIT)
            first_wave = end_wave
