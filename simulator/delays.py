"""Click delays for logs that record whether an ad was clicked but not when."""

import math
from copy import replace
from dataclasses import dataclass

lazy import numpy as np

from simulator.durations import MAX_DURATION, format_duration, parse_duration
from simulator.errors import InputError
from simulator.parsing import parse_parameters
lazy from simulator.events import Batch
lazy from simulator.random import draw_uniform

DEFAULT_CLICK_DELAY = "lognormal:median=25s,sigma=2"


@dataclass(frozen=True)
class ClickDelay:
    """A log-normal delay distribution. A `sigma` of 0 makes the delay constant."""

    median_us: int
    sigma: float

    @classmethod
    def parse(cls, text: str) -> ClickDelay:
        try:
            kind, parameters = parse_parameters(text, DEFAULT_CLICK_DELAY, repeatable=("median", "sigma"))
            if kind != "lognormal":
                return cls(parse_duration(text), 0.0)
            delay = cls(parse_duration(parameters.pop("median", "25s")), float(parameters.pop("sigma", 2)))
            if parameters or not (math.isfinite(delay.sigma) and delay.sigma >= 0):
                raise ValueError(text)
        except ValueError:
            raise InputError(
                f"--click-delay {text!r} is neither a duration, such as 30s, nor of the form {DEFAULT_CLICK_DELAY}."
            ) from None
        return delay

    def assign_delays(self, seed: int, batch: Batch) -> Batch:
        """Return a copy of `batch` with a random `delay_us` for each click."""
        keys = batch.key[batch.clicked]
        radius = np.sqrt(-2 * np.log(draw_uniform(seed, "delay", keys)))  # the Box-Muller transform
        normal = radius * np.cos(2 * np.pi * draw_uniform(seed, "delay angle", keys))
        delay_us = np.zeros(len(batch), np.int64)
        delay_us[batch.clicked] = np.minimum(self.median_us * np.exp(np.minimum(self.sigma * normal, 50)), MAX_DURATION)
        return replace(batch, delay_us=delay_us)

    def __str__(self) -> str:
        median = format_duration(self.median_us)
        return f"lognormal:median={median},sigma={self.sigma:g}" if self.sigma else median
