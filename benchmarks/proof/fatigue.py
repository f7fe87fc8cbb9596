"""Compares fatigue-corrected replay with the true lift among users who react. Run with `--help`."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.proof.worlds import NO_REACTION, Row, sample_log_uniform, sample_world_settings
from replay.experiments.simulate import WorldSimulation
from replay.scenario import Scenario
from simulator.users.world import World

CONFOUNDERS = ("keen_stay", "click_ends_session", "click_pause", "attention_fade", "pace_spread")
FAMILIES = ("gradual", "sudden", "no_fatigue", *CONFOUNDERS, "all_together", "campaign")
STEPS = {("feedback", "online"): "feedback step", ("feedback", "static"): "total"}


def sample_family_settings(family: str, rng: np.random.Generator) -> dict[str, Any]:
    confounders = {
        "keen_stay": rng.uniform(0.3, 0.8),
        "click_ends_session": rng.uniform(0.2, 0.7),
        "click_pause": f"{sample_log_uniform(rng, 30, 300):.0f}s",
        "attention_fade": rng.uniform(0.3, 0.7),
        "pace_spread": rng.uniform(0.3, 0.9),
    }
    families: dict[str, dict[str, Any]] = {
        "gradual": {},
        "sudden": {"fatigue_form": "sudden"},
        "no_fatigue": {"fatigue": 0, "type_fatigue": 0},
        "all_together": confounders,
        # One advertiser has a small share of a user's ads, so fatigue must set in after fewer impressions.
        "campaign": {"fatigue_form": "campaign", "patience": sample_log_uniform(rng, 0.5, 3)},
    }
    return families[family] if family in families else NO_REACTION | {family: confounders[family]}


def sample_policy_settings(family: str, is_rule: bool, rng: np.random.Generator) -> dict[str, Any]:
    if not is_rule:
        return {"policy": "threshold", "keep": rng.choice([0.6, 0.8, 0.9])}
    rules = [
        f"backoff:after={rng.integers(3, 11)},rest=20m",
        f"frequency-cap:ads={rng.integers(5, 16)},per=1h",
        f"min-gap:gap={rng.integers(10, 31)}s",
    ]
    advertiser_cap = rng.integers(1, 3)  # drawn in every family: the documented results depend on the draw order
    if family == "campaign":
        rules.append(f"frequency-cap:ads={advertiser_cap},per=1h,by=advertiser")
    return {"policy": str(rng.choice(rules))}


def measure_world(family: str, world_index: int, rows: int, model: str = "lr") -> list[Row]:
    """Return one world's estimated lifts with the true lifts among users who react. Odd worlds use a rule policy."""
    seed = world_index * len(FAMILIES) + FAMILIES.index(family)
    rng, is_rule = np.random.default_rng(seed), world_index % 2 == 1
    world = World(**sample_world_settings(rng, rows) | {"days": 7} | sample_family_settings(family, rng))
    # Hourly publishes, no retrains and no guard (no faults are injected) greatly reduce the run time.
    fast_settings = {"model": model, "publish_every": "1h", "retrain_every": "never", "guard": "off"}
    policy_settings = sample_policy_settings(family, is_rule, rng)
    scenario = Scenario(seed=seed, arms="static,online,feedback", **fast_settings, **policy_settings)
    simulation = WorldSimulation(rows, seed, world)
    result, truths = simulation.run(scenario, reacting=False)
    if family not in CONFOUNDERS:  # in those families users do not react, so a second run would be identical
        truths = simulation.run(scenario, reacting=True)[1]

    attributes = {"family": family, "seed": seed, "ctr": world.ctr, "policy": "rule" if is_rule else "priority"}
    records = []
    for comparison, truth in zip(result.comparisons, truths, strict=True):
        uncorrected = comparison.fatigue.users_differ.ctr_lift if comparison.fatigue else comparison.ctr_lift
        if (step := STEPS.get((comparison.arm, comparison.against))) and comparison.ctr_lift and uncorrected:
            statistics = {
                "truth": truth["ctr_lift"],
                **comparison.ctr_lift.model_dump(),
                "claimed": comparison.get_sign("ctr_lift") > 0,
            }
            statistics |= {f"plain_{name}": value for name, value in uncorrected.model_dump().items()}
            labels = {"text": scenario.policy, "shown": comparison.shown_change, "step": step}
            records.append(attributes | labels | statistics)
    return records


def summarize_errors(worlds: pd.DataFrame) -> pd.Series:
    """Errors and widths are in points of CTR lift, and shares of worlds in percent."""
    error, plain_error = worlds.value - worlds.truth, worlds.plain_value - worlds.truth
    statistics = {
        "mean error": error.mean(),
        "± s.e.": error.sem(),
        "median |error|": error.abs().median(),
        "holds": worlds.truth.between(worlds.low, worlds.high).mean(),
        "false gain": (worlds.claimed & (worlds.truth <= 0)).mean(),
        "width": (worlds.high - worlds.low).median(),
        "plain error": plain_error.mean(),
        "plain holds": worlds.truth.between(worlds.plain_low, worlds.plain_high).mean(),
        "plain false gain": ((worlds.plain_low > 0) & (worlds.truth <= 0)).mean(),
        "plain width": (worlds.plain_high - worlds.plain_low).median(),
    }
    return pd.Series({"worlds": len(worlds)} | {name: 100 * value for name, value in statistics.items()})


def print_report(worlds: pd.DataFrame) -> None:
    well_specified = worlds[worlds.family != "campaign"]
    tables = [
        worlds.groupby(["step", "family"], sort=False),
        worlds.groupby(["step", "policy", "family"], sort=False),
        well_specified.groupby(["step", "policy"]),
        well_specified.groupby(["step", pd.cut(well_specified.ctr, [0, 0.02, 0.06, 0.2])], observed=True),
    ]
    for groups in tables:
        print(groups.apply(summarize_errors).sort_index(level=0, sort_remaining=False).round(2).to_string(), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="repeatable; default: all families")
    parser.add_argument("--worlds", type=int, default=80, help="worlds per family")
    parser.add_argument(
        "--first", type=int, default=1000, help="the first world's index; lower ones were used in tuning"
    )
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--model", default="lr")
    parser.add_argument("--out", help="a CSV file for the per-world results, updated during the run")
    args, rows = parser.parse_args(), []
    for world_index in range(args.first, args.first + args.worlds):
        for family in args.family or FAMILIES:
            rows += measure_world(family, world_index, args.rows, args.model)
        if args.out:
            pd.DataFrame(rows).to_csv(args.out, index=False)
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
