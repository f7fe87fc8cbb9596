"""Drift detectors, which compare labels with their expected clicks."""

import math
from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

import numpy as np
lazy from river import drift

from simulator.events import BoolArray, FloatArray
from simulator.kernel import kernel

# One CUSUM test each for an outage, a halving and a doubling. Clicks come in bursts, so a rise needs more evidence.
_RATIOS = (0.1, 0.5, 2.0)
_THRESHOLDS = (18.0, 17.0, 30.0)
_LOG_RATIOS = tuple(map(math.log, _RATIOS))
_STABLE_THRESHOLD = 3.0

_MIN_BLOCK_CLICKS = 4.0  # expected clicks in each observation of a river detector
_MAX_OBSERVATIONS = 20  # in one update
_PRIMING_OBSERVATIONS = [0.5, 1.5] * 250  # with the mean and the variance of a fault-free joiner's


class Detector(ABC):
    """Stores its evidence by audit period, so that it can discard the periods in which an audit finds no fault."""

    def __init__(self) -> None:
        self._periods: list[Any] = []

    @abstractmethod
    def update(self, expected: FloatArray, labels: BoolArray) -> bool:
        """Add `labels` and their `expected` clicks, and return whether drift is detected."""

    @abstractmethod
    def end_period(self) -> None:
        """Append to `_periods` the evidence since the last call."""

    @abstractmethod
    def _rebuild_state(self) -> None:
        """Recompute the state from `_periods` alone."""

    def discard_periods(self, keep_count: int) -> None:
        """Discard all but the last `keep_count` periods. Call it only at the end of a period."""
        del self._periods[: max(len(self._periods) - keep_count, 0)]
        self._rebuild_state()


class Cusum(Detector):
    """For each test, holds a cumulative sum of log-likelihood ratios and the minimum of that sum."""

    def __init__(self) -> None:
        super().__init__()
        self._state = np.zeros((3, len(_RATIOS)))  # the sums; their minima in this period; their minima before it

    @property
    def is_stable(self) -> bool:
        tests = self._state.T.tolist()
        return all(total - min(minimum, earlier) < _STABLE_THRESHOLD for total, minimum, earlier in tests)

    def update(self, expected: FloatArray, labels: BoolArray) -> bool:
        return _update_cusum(self._state, expected, labels)

    def end_period(self) -> None:
        sums, minima, earlier = self._state.tolist()
        self._periods.append(minima)
        self._state[1:] = sums, list(map(min, minima, earlier, strict=True))

    def _rebuild_state(self) -> None:
        self._state[2] = list(map(min, zip(self._state[0].tolist(), *self._periods, strict=True)))


class RiverDetector(Detector):
    """Feeds a river detector the ratio of actual to expected clicks in each block of labels.

    These detectors learn their baseline from their input, so each is primed with fault-free observations.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._primed: Any = (
            drift.ADWIN(clock=1) if name == "adwin" else drift.PageHinkley(min_instances=5, delta=0.3, threshold=10)
        )
        for ratio in _PRIMING_OBSERVATIONS:
            self._primed.update(ratio)
        self._ratios: list[float] = []
        self._remainder = np.zeros(2)  # expected and actual clicks that do not yet fill a block
        self._rebuild_state()

    def update(self, expected: FloatArray, labels: BoolArray) -> bool:
        block_clicks = max(_MIN_BLOCK_CLICKS, expected.sum() / _MAX_OBSERVATIONS)
        sums = self._remainder[:, None] + np.cumsum([expected, labels], axis=1)
        consumed = np.zeros(2)
        while (end := sums[0].searchsorted(consumed[0] + block_clicks)) < len(expected):
            self._ratios.append((sums[1, end] - consumed[1]) / (sums[0, end] - consumed[0]))
            self._observe_ratio(self._ratios[-1])
            consumed = sums[:, end]
        self._remainder = sums[:, -1] - consumed
        return self._drifted

    def _observe_ratio(self, ratio: float) -> None:
        self._detector.update(ratio)
        self._drifted |= self._detector.drift_detected

    def end_period(self) -> None:
        self._periods.append(self._ratios)
        self._ratios = []

    def _rebuild_state(self) -> None:
        self._detector, self._drifted = deepcopy(self._primed), False
        for ratios in self._periods:
            for ratio in ratios:
                self._observe_ratio(ratio)


@kernel
def _update_cusum(state: FloatArray, expected: FloatArray, labels: BoolArray) -> bool:
    alarm = False
    for test in range(len(_RATIOS)):
        total, minimum, earlier = state[0, test], state[1, test], state[2, test]
        for i in range(len(labels)):
            total += labels[i] * _LOG_RATIOS[test] - (_RATIOS[test] - 1) * expected[i]
            minimum = min(minimum, total)
            alarm |= total - min(minimum, earlier) > _THRESHOLDS[test]
        state[0, test], state[1, test] = total, minimum
    return alarm
