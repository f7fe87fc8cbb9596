"""Runs the simulator on arrays, without reading or writing files."""

from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from replay.logs import LogSummary
from replay.runner.plan import build_plan
from replay.runner.simulation import run_pass
from replay.runner.source import ReplaySource
from replay.scenario import Scenario
from simulator.durations import SECOND
from simulator.events import Impressions, Schema
from simulator.random import draw_uniform
from simulator.serving.encoder import Encoder

START_US = 1_700_000_000 * SECOND


def hash_ids(name, numbers):
    """Hash `numbers` to ids. 0, which means missing, stays 0."""
    numbers = np.asarray(numbers, np.uint64)
    return np.where(
        numbers > 0, (draw_uniform(0, name, numbers) * 2**52).astype(np.uint64) << np.uint64(11) | numbers, 0
    )


def make_impressions(time_us, delay_us, user=None, ad=None, dwell_us=None, quantity=None):
    """A negative delay means no click. Times are offsets from `START_US`."""
    row_count = len(time_us)
    user = hash_ids("user", np.ones(row_count) if user is None else user)
    ad = hash_ids("ad", np.ones(row_count) if ad is None else ad)
    delay_us = np.asarray(delay_us, np.int64)
    return Impressions(
        time_us=START_US + np.asarray(time_us, np.int64),
        key=hash_ids("id", np.arange(1, row_count + 1)),
        user=user,
        clicked=delay_us >= 0,
        delay_us=np.maximum(delay_us, 0),
        ad_type=ad,
        dwell_us=np.full(row_count, -1) if dwell_us is None else np.asarray(dwell_us, np.int64),
        value=np.zeros(row_count),
        categories=np.asfortranarray(np.column_stack([user, ad])),
        numeric=np.asarray(np.zeros(row_count) if quantity is None else quantity, np.float32)[:, None],
    )


def make_tied_log(seed, rows=300, seconds=400, users=6, ctr=0.35):
    """Use integer seconds and few users, so that impressions, clicks, closes and ticks often coincide."""
    rng = np.random.default_rng(seed)
    ad = rng.integers(0, 5, rows)
    return make_impressions(
        time_us=np.sort(rng.integers(0, seconds, rows)) * SECOND,
        delay_us=np.where(rng.random(rows) < ctr * (0.4 + 0.3 * ad), rng.integers(0, 25, rows) * SECOND, -1),
        user=rng.integers(0, users + 1, rows),
        ad=ad,
        dwell_us=rng.integers(-1, 20, rows).clip(-1) * SECOND,
        quantity=np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
    )


def make_stationary_log(seed, rows, hours, ctr, median_delay_s=25, users=2000):
    """The CTR depends only on the ad, and does not drift."""
    rng = np.random.default_rng(seed)
    ad = rng.integers(1, 21, rows)
    clicked = rng.random(rows) < ctr * ad / 10.5
    delay_us = rng.lognormal(np.log(median_delay_s * SECOND), 1.5, rows)
    time_us = np.sort(rng.integers(0, hours * 3600 * SECOND, rows))
    return make_impressions(time_us, np.where(clicked, delay_us, -1), rng.integers(1, users + 1, rows), ad)


def make_summary(log):
    features = ["user_id", "ad", "quantity"]
    counts = {"impressions": len(log), "clicks": int(log.clicked.sum()), "users": len(np.unique(log.user))}
    return LogSummary(**counts, features=features, click_times="logged")


def make_source(log, chunk_rows=None, has_dwell=False):
    time_us = log.time_us
    boundaries = np.unique(time_us.searchsorted(time_us[:: chunk_rows or len(log)]))

    def iter_batches():
        return map(Encoder().encode, (log[start:stop] for start, stop in pairwise([*boundaries, len(log)])))

    schema = Schema(("user_id", "ad"), ("quantity",), has_dwell=has_dwell)
    return ReplaySource(make_summary(log), schema, int(time_us[0]), int(time_us[-1]), None, iter_batches)


def make_plan(log, **settings):
    fake_log = SimpleNamespace(
        start_us=int(log.time_us[0]),
        end_us=int(log.time_us[-1]),
        get_time_at_rank=lambda rank: int(log.time_us[rank]),
        summary=make_summary(log),
        resolve_features=tuple,
        validation_errors=(),
    )
    fake_log.exclude_leaks = lambda *_: fake_log
    return build_plan(fake_log, Scenario(**{"model": "lr", "fault_cost": "off"} | settings))


@dataclass
class ArmTrace:
    time_us: np.ndarray
    score: np.ndarray
    shown: np.ndarray
    clicked: np.ndarray
    records: object

    def compute_calibration(self, rows=slice(None)):
        return self.score[rows].sum() / self.clicked[rows].sum()

    def compute_log_loss(self, rows=slice(None)):
        return -np.log(np.where(self.clicked, self.score, 1 - self.score))[rows].mean()


def simulate_arms(log, chunk_rows=None, has_dwell=False, threads=1, **settings):
    """Return an `ArmTrace` for each arm."""
    plan = make_plan(log, **settings)
    chunks = {spec: [] for spec in plan.specs}
    outcomes = run_pass(
        make_source(log, chunk_rows, has_dwell),
        plan.specs,
        callback=lambda spec, batch, served: chunks[spec].append((batch.time_us, *served[:3])),
        threaded=threads > 1,
    )
    return {
        arm: ArmTrace(*map(np.concatenate, zip(*chunks[spec], strict=True)), outcomes[spec].records)
        for arm, (spec,) in plan.arms.items()
    }
