"""Evaluates the guard and the late-click corrections on generated logs of several sizes and CTRs.

Usage: python -m benchmarks.faults [--model NAME] [--seeds N] [--first-seed N] [STUDY]...
The studies are outages, guards, quiet, shifts and corrections.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from replay import Scenario, read_log
from replay.experiments.generate import generate_table
from replay.metrics.arms import compute_arm_metrics
from replay.runner.plan import build_plan
from replay.runner.simulation import run_pass
from replay.runner.source import ReplaySource
from simulator.delays import ClickDelay
from simulator.durations import DAY, HOUR, MINUTE

# (rows a day, CTR)
SIZES = [(20_000, 0.05), (100_000, 0.05), (250_000, 0.02), (200_000, 0.005), (300_000, 0.001)]
OUTAGE, HALF_LOSS = "click-outage:start=60h,duration=6h", "click-loss:start=52h,duration=20h,rate=0.5"
GUARDS = [
    {"guard": guard, "offline_lag": lag}
    for guard, lags in {"cusum": ("0", "1h", "6h"), "adwin": ("0", "1h"), "page-hinkley": ("0", "1h")}.items()
    for lag in lags
]


class FaultExperiment:
    """A generated log on which several variants of the online arm run in a single pass."""

    def __init__(self, model: str, size: tuple[int, float], days: int, seed: int, **world: Any) -> None:
        self.log = read_log(generate_table(size[0] * days, seed, days=days, ctr=size[1], **world))
        self._base = Scenario(arms="online", keep=1, model=model, warmup="1d", seed=seed, fault_cost="off")

    def run(self, *variants: dict[str, Any], delay: ClickDelay | None = None) -> None:
        """Simulate one arm for each dict of overrides. `delay` replaces the log's click delays."""
        self.specs = [build_plan(self.log, self._base.having(**overrides)).specs[0] for overrides in variants]
        chunks: dict[Any, list[Any]] = {spec: [] for spec in self.specs}
        outcomes = run_pass(
            replace(ReplaySource.from_log(self.log, self.specs), assumed_delay=delay),
            self.specs,
            callback=lambda spec, batch, served: chunks[spec].append([batch.time_us, served.score, served.clicked]),
        )
        self.metrics = [compute_arm_metrics([outcomes[spec].aggregates]) for spec in self.specs]
        self.records = [outcomes[spec].records for spec in self.specs]
        self._rows = [np.concatenate(chunks[spec], axis=1) for spec in self.specs]

    def sum_between(self, arm_index: int, start_us: float, stop_us: float) -> tuple[float, float]:
        """Return the sums of scores and clicks in [`start_us`, `stop_us`), measured from the first impression."""
        time_us, score, clicked = self._rows[arm_index]
        rows = (time_us >= self.log.start_us + start_us) & (time_us < self.log.start_us + stop_us)
        return score[rows].sum(), clicked[rows].sum()

    def count_clicks_to_trip(self, arm_index: int) -> float:
        """Return the clicks that the fault-free arm expects from the first bad label to the trip, or inf."""
        records = self.records[arm_index]
        first_us = records.impacts[0].first_us[0]
        trip_us = min((trip.at_us for trip in records.trips if trip.at_us >= first_us), default=np.inf)
        shift_us = self.log.start_us + 10 * MINUTE  # a label is emitted one window after its impression
        return self.sum_between(0, first_us - shift_us, trip_us - shift_us)[0] if trip_us < np.inf else np.inf


def measure_outages(model: str, seeds: range) -> Iterator[str]:
    yield "log | clicks in the outage | calibration, unguarded | loss removed | clicks to trip | for a half loss"
    for size in SIZES:
        losses, spans, delays = np.zeros(3), np.zeros(2), []
        for seed in seeds:
            experiment = FaultExperiment(model, size, 3, seed)
            experiment.run({}, {"fault": OUTAGE}, {"fault": OUTAGE, "guard": "off"}, {"fault": HALF_LOSS})
            losses += [metrics.log_loss for metrics in experiment.metrics[:3]]
            spans += experiment.sum_between(2, 60 * HOUR, 66 * HOUR)
            delays.append([experiment.count_clicks_to_trip(1), experiment.count_clicks_to_trip(3)])
        trips = map(format_delays, np.transpose(delays))
        removed = 1 - (losses[1] - losses[0]) / (losses[2] - losses[0])
        cells = [f"{spans[1] / len(seeds):,.0f}", f"{spans[0] / spans[1]:.2f}", f"{removed:.1%}", *trips]
        yield " | ".join([format_size(size), *cells])


def measure_guards(model: str, seeds: range) -> Iterator[str]:
    yield "guard | offline lag | clicks to trip | for a half loss"
    delays = []
    for size, seed in product(SIZES, seeds[:2]):
        experiment = FaultExperiment(model, size, 3, seed)
        experiment.run({}, *(guard | {"fault": fault} for guard in GUARDS for fault in (OUTAGE, HALF_LOSS)))
        delays.append([experiment.count_clicks_to_trip(arm_index) for arm_index in range(1, len(experiment.specs))])
    for guard, columns in zip(GUARDS, np.transpose(delays).reshape(len(GUARDS), 2, -1), strict=True):
        yield " | ".join([*guard.values(), *map(format_delays, columns)])


def measure_false_trips(model: str, seeds: range) -> Iterator[str]:
    changes = [*GUARDS, *({"window": window} for window in ("5s", "1m", "1h"))]
    yield " | ".join(["false trips in 15 days", *(" ".join(change.values()) for change in changes)])
    for size in SIZES:
        experiment = FaultExperiment(model, size, 16, seeds[0])
        experiment.run(*changes)
        yield f"{format_size(size)} | {' | '.join(str(len(records.trips)) for records in experiment.records)}"


def measure_ctr_shifts(model: str, seeds: range) -> Iterator[str]:
    yield "log | retrain | calibration a day after CTR halves | through a 48 h half loss | the same, unguarded"
    fault = "click-loss:start=50h,duration=48h,rate=0.5"
    for size in SIZES:
        for retrain_every in ("1d", "never"):
            sums = np.zeros((3, 2))
            for seed in seeds[:3]:
                ctr_drop = FaultExperiment(model, size, 4, seed, ctr_change=0.5, ctr_change_at="50h")
                ctr_drop.run({"retrain_every": retrain_every})
                click_loss = FaultExperiment(model, size, 5, seed)
                click_loss.run(
                    *({"retrain_every": retrain_every, "fault": fault, "guard": guard} for guard in ("cusum", "off"))
                )
                fault_sums = (click_loss.sum_between(arm_index, 50 * HOUR, 98 * HOUR) for arm_index in (0, 1))
                sums += [ctr_drop.sum_between(0, 74 * HOUR, 4 * DAY), *fault_sums]
            calibrations = (f"{expected / actual:.2f}" for expected, actual in sums)
            yield " | ".join([format_size(size), retrain_every, *calibrations])


def measure_corrections(model: str, seeds: range) -> Iterator[str]:
    yield "log | delay | calibration: drop | rescale | resend | NE gap recovered: rescale | resend"
    for size in SIZES:
        for delay, delay_spread in {"independent": 0, "by features": 1.5}.items():
            ne, calibration = np.zeros(4), np.zeros(3)
            for seed in seeds[:3]:
                experiment = FaultExperiment(model, size, 4, seed, delay_spread=delay_spread)
                experiment.run(
                    *({"window": "25s", "late_clicks": correction} for correction in ("drop", "rescale", "resend"))
                )
                ne[:3] += [metrics.ne for metrics in experiment.metrics]
                calibration += [metrics.calibration / len(seeds[:3]) for metrics in experiment.metrics]
                experiment.run({"window": "0"}, delay=ClickDelay(0, 0.0))
                ne[3] += experiment.metrics[0].ne
            recovered = (ne[1:3] - ne[0]) / (ne[3] - ne[0])
            cells = [*map("{:.3f}".format, calibration), *map("{:.0%}".format, recovered)]
            yield " | ".join([format_size(size), delay, *cells])


def format_delays(delays: np.ndarray) -> str:
    detected = delays[np.isfinite(delays)]
    return f"median {np.median(delays):.0f}, max {detected.max(initial=0):.0f}, missed {len(delays) - len(detected)}"


def format_size(size: tuple[int, float]) -> str:
    return f"{size[0]:,} a day at {size[1]:.1%}"


STUDIES = {
    "outages": measure_outages,
    "guards": measure_guards,
    "quiet": measure_false_trips,
    "shifts": measure_ctr_shifts,
    "corrections": measure_corrections,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--model", default="gbdt-lr")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    args = parser.parse_args()
    for study in args.studies:
        for line in STUDIES[study](args.model, range(args.first_seed, args.first_seed + args.seeds)):
            print(f"| {line} |", flush=True)
        print()
