"""Warm-up: every ad is shown and none is scored. At its end, a model is trained on the clicks that have arrived."""

from dataclasses import dataclass

import numpy as np

from simulator.durations import DAY
from simulator.events import Batch, UserModel
from simulator.models.contract import Model, Sample, compute_label_probabilities
from simulator.models.inputs import ModelInputs, create_model
from simulator.serving.server import FeatureState
from simulator.specs import WarmupSpec
from simulator.training.offline import DelayEstimate, OfflineRows, Reservoir

_RATIO_CLICKS = 200


@dataclass(frozen=True)
class Checkpoint:
    """The initial state of an arm. Arms share it, and none may modify it."""

    origin_us: int  # the first instant after the warm-up, from which tick intervals count
    inputs: ModelInputs
    model: Model
    is_trained: bool  # in the warm-up or externally
    delays: DelayEstimate
    reservoir: Reservoir  # the rows whose labels have not matured
    click_count: int  # in the last rows of the warm-up, at most _RATIO_CLICKS
    click_ratio: float  # of actual to expected clicks in those rows


class Warmup:
    def __init__(self, spec: WarmupSpec, inputs: ModelInputs, first_us: int, user_model: UserModel | None) -> None:
        self._spec, self._state = spec, FeatureState(spec, inputs.schema, user_model)
        self._inputs, self._model = inputs, create_model(spec, inputs.layout, inputs.codec)
        self._reservoir, self._delays = Reservoir(spec.max_rows), DelayEstimate(first_us)

    def add_batch(self, batch: Batch) -> None:
        if not self._inputs.learns:
            return
        frame = self._state.show_all(batch, self._state.create_frame(batch))
        self._delays.add_clicks(batch, frame)
        rows = OfflineRows.from_batch(batch, frame, self._spec.seed)
        self._reservoir.add_rows(rows, self._spec.end_us, self._spec.end_us)

    def finish(self) -> Checkpoint:
        model, end_us, clicks, ratio = self._model, self._spec.end_us, 0, 1.0
        # A frozen model serves at every hour, so it is recalibrated on at least a full day.
        if training := self._reservoir.pop_training_set(end_us, end_us, self._delays, recent_us=DAY):
            model = model.retrain(training, model)
            clicks, ratio = _compute_click_ratio(model, training.sample)
        is_trained = training is not None or not self._inputs.learns
        return Checkpoint(end_us + 1, self._inputs, model, is_trained, self._delays, self._reservoir, clicks, ratio)


def _compute_click_ratio(model: Model, sample: Sample) -> tuple[int, float]:
    clicks = np.flatnonzero(sample.labels)
    latest = sample[clicks[-_RATIO_CLICKS - 1] + 1 :] if len(clicks) > _RATIO_CLICKS else sample
    expected = compute_label_probabilities(model.predict(latest, np.arange(len(latest))), latest.label_bias).sum()
    click_count = min(len(clicks), _RATIO_CLICKS)
    return click_count, float(click_count / expected)
