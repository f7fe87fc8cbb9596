"""Seeded random worlds for the validation studies. Their parameters vary widely, and none is selected by result."""

from typing import Any

import numpy as np

from replay.experiments.simulate import WorldSimulation
from replay.metrics.comparisons import compare_arms
from replay.metrics.schema import Comparison
from replay.runner.plan import build_plan
from replay.runner.simulation import run_pass
from replay.runner.source import ReplaySource
from replay.scenario import Scenario
from simulator.users.world import World

NO_REACTION = {"fatigue": 0, "bursts": 0, "type_fatigue": 0}
NO_SIGNAL = NO_REACTION | {"user_spread": 0, "session_spread": 0}

Row = dict[str, Any]


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_world_settings(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    return {
        "days": 3,
        "ctr": sample_log_uniform(rng, 0.005, 0.2),
        "users": round(rows / sample_log_uniform(rng, 5, 100)),
        "ads_per_session": sample_log_uniform(rng, 3, 15),
        "user_spread": rng.uniform(0.3, 1.2),
        "session_spread": rng.uniform(0, 0.8),
        "fatigue": rng.uniform(0.3, 0.9),
        "patience": sample_log_uniform(rng, 2, 10),
        "recovery": f"{sample_log_uniform(rng, 15, 240):.0f}m",
    }


def sample_world(seed: int, rows: int, model: str, **overrides: Any) -> tuple[WorldSimulation, Scenario]:
    """Return a random world's simulation, and a scenario without the fatigue correction."""
    rng = np.random.default_rng(seed)
    world = World(**sample_world_settings(rng, rows) | overrides)
    # Hourly publishes and no guard (no faults are injected) halve the run time.
    fast_settings = {"model": model, "publish_every": "1h", "guard": "off"}
    scenario = Scenario(seed=seed, keep=rng.choice([0.6, 0.8, 0.9]), fatigue_correction="off", **fast_settings)
    return WorldSimulation(rows, seed, world), scenario


def compare_with_truth(seed: int, rows: int, model: str, **world: Any) -> list[Row]:
    """Return each comparison of a replay, with the lift in true click probability over the ads that it showed."""
    simulation, scenario = sample_world(seed, rows, model, **world)
    result, truths = simulation.run(scenario, reacting=False)
    return [
        _build_row(comparison) | {"truth": truth["ctr_lift"]}
        for comparison, truth in zip(result.comparisons, truths, strict=True)
    ]


def compare_near_equal_volumes(seed: int, rows: int, model: str) -> list[Row]:
    """Compare one frozen model at --keep 0.799 and at 0.801, with and without the volume correction."""
    simulation, scenario = sample_world(seed, rows, model, **NO_REACTION)
    fewer, more = (build_plan(simulation.log, scenario.having(keep=keep)).arms["trimmed"][0] for keep in (0.799, 0.801))
    outcomes = run_pass(ReplaySource.from_log(simulation.log.exclude_leaks()), [fewer, more])
    treatment, baseline = [outcomes[fewer].aggregates], [outcomes[more].aggregates]
    return [
        _build_row(compare_arms(name, "0.801", treatment, baseline, equal_volume=corrected))
        for name, corrected in (("0.799, corrected", True), ("0.799, as counted", False))
    ]


def _build_row(comparison: Comparison) -> Row:
    assert comparison.ctr_lift
    return {"comparison": f"{comparison.arm} / {comparison.against}", **comparison.ctr_lift.model_dump()}
