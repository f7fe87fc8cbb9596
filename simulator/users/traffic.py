"""Generates sessions and their timestamps, before any interruption by a click. They do not depend on what is shown."""

from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from simulator.durations import DAY, HOUR, SECOND
from simulator.events import Columns, FloatArray, IntArray
from simulator.users.world import World

SITE_COUNT = 300
_CHUNK_ROWS = 1 << 17
_PEAK_US = 20 * HOUR


@dataclass(frozen=True)
class Arrivals(Columns):
    """One row for each opportunity."""

    elapsed_us: IntArray  # since the start of the log
    session_start_us: IntArray
    user: IntArray
    site: IntArray
    session_effect: FloatArray  # standard normal, one for each session


class Population:
    """The users of a world, each with an activity weight and an additive effect on the log odds of a click."""

    def __init__(self, world: World, user_count: int, rng: Generator) -> None:
        self._world = world
        self._cumulative_weights = np.cumsum(rng.lognormal(0, 1.0, user_count))
        self.user_effect = world.user_spread * rng.standard_normal(user_count, np.float32)

    def iter_arrivals(self, row_count: int, rng: Generator) -> Iterator[Arrivals]:
        """Yield `row_count` rows in chunks, with strictly increasing timestamps."""
        step_count = int(self._world.days * 96) + 1
        grid_us = np.linspace(0, 2 * self._world.days * DAY, 2 * step_count + 1)
        traffic = np.cumsum(1 + self._world.daily_rhythm * compute_daily_cycle(grid_us))
        traffic = (traffic - traffic[0]) * (row_count / (traffic[step_count] - traffic[0]))
        row_to_time: Callable[..., Any] = partial(np.interp, xp=traffic, fp=grid_us)

        pending: list[Arrivals] = []  # the rows of sessions that extend beyond their chunk
        remaining, latest_us = row_count, -1
        for start in range(0, row_count, _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, row_count)
            pending.append(self._draw_arrivals(start, stop, row_to_time, rng))
            if stop == row_count:
                # A real log is truncated while users still arrive. It does not end with only its longest sessions.
                pending.append(self._draw_arrivals(stop, stop + min(row_count, _CHUNK_ROWS), row_to_time, rng))
            arrivals = Arrivals.concat(pending)
            arrivals = arrivals[np.argsort(arrivals.elapsed_us, kind="stable")]
            ready_count = remaining if stop == row_count else int(arrivals.elapsed_us.searchsorted(row_to_time(stop)))
            pending, remaining = [arrivals[ready_count:]], remaining - ready_count
            if ready_count:
                distinct_us = make_distinct(arrivals.elapsed_us[:ready_count], latest_us)
                latest_us = distinct_us[-1]
                yield replace(arrivals[:ready_count], elapsed_us=distinct_us)

    def _draw_arrivals(self, start: int, stop: int, row_to_time: Callable[..., Any], rng: Generator) -> Arrivals:
        world = self._world
        session, first_rows = _draw_sessions(world.ads_per_session, stop - start, rng)
        count = len(first_rows)
        starts_us = row_to_time(np.sort(rng.uniform(start, stop, count)))
        gaps_us = rng.lognormal(np.log(30 * SECOND), 1.0, len(session))
        user = np.searchsorted(self._cumulative_weights, rng.random(count) * self._cumulative_weights[-1])
        site, session_effect = draw_zipf(rng, SITE_COUNT, count), rng.standard_normal(count)
        if world.pace_spread:
            gaps_us *= rng.lognormal(0, world.pace_spread, count)[session]
        if world.keen_stay:
            effects = self.user_effect[user] + world.session_spread * session_effect
            assignment = _match_sessions(effects, np.bincount(session), world.keen_stay, rng)
            user, session_effect = user[assignment], session_effect[assignment]
        offsets_us = np.cumsum(gaps_us)
        return Arrivals(
            elapsed_us=((starts_us - offsets_us[first_rows])[session] + offsets_us).astype(np.int64),
            session_start_us=starts_us.astype(np.int64)[session],
            user=user[session],
            site=site[session],
            session_effect=session_effect[session],
        )


def compute_daily_cycle(elapsed_us: IntArray | FloatArray) -> FloatArray:
    """Return 1 at the peak hour, and -1 twelve hours later."""
    return np.cos((elapsed_us - _PEAK_US) * (2 * np.pi / DAY))


def draw_zipf(rng: Generator, cardinality: int, count: int) -> IntArray:
    """Return `count` draws from `range(cardinality)` that follow Zipf's law."""
    return np.exp(rng.random(count) * np.log(cardinality + 1)).astype(np.int64) - 1


def make_distinct(ordered_us: IntArray, after_us: int) -> IntArray:
    """Delay each timestamp by the minimum that makes the sequence strictly increasing, and later than `after_us`."""
    steps = np.arange(len(ordered_us))
    return np.maximum.accumulate(np.maximum(ordered_us - steps, after_us + 1)) + steps


def _match_sessions(effects: FloatArray, lengths: IntArray, correlation: float, rng: Generator) -> IntArray:
    """Return a permutation that assigns larger `effects` to larger `lengths`, with noise that gives `correlation`."""
    noise = np.sqrt(1 - correlation**2) * effects.std() * rng.standard_normal(len(effects))
    assignment = np.empty(len(lengths), np.int64)
    assignment[np.lexsort((rng.random(len(lengths)), lengths))] = np.argsort(correlation * effects + noise)
    return assignment


def _draw_sessions(mean_length: float, row_count: int, rng: Generator) -> tuple[IntArray, IntArray]:
    """Return each row's session index, and each session's first row."""
    lengths = 1 + rng.poisson((mean_length - 1) * rng.lognormal(-0.5, 1.0, row_count))
    first_rows = np.cumsum(lengths) - lengths
    first_rows = first_rows[first_rows < row_count]
    return np.repeat(np.arange(len(first_rows)), np.diff(first_rows, append=row_count)), first_rows
