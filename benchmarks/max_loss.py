"""Is the loss that `sweep --max-loss` reports unbiased, and does its interval cover the true value?

In each world a rule is chosen from a grid. The true value is the change in expected revenue when the rule applies
to all users and they react to it. Usage: python -m benchmarks.max_loss [--worlds N] [--rows N]
"""

import argparse

import pandas as pd

from benchmarks.proof.worlds import Row, sample_world
from replay import Scenario, sweep
from replay.metrics.schema import Estimate

VARY = {"policy.after": [3, 5, 8, 12, 20, 30, 50], "policy.rest": ["5m", "20m", "2h"]}
MAX_LOSS = 0.05


def measure_world(seed: int, rows: int) -> list[Row]:
    """Return the reported loss, and the loss on the selection half. Return no rows if no rule meets the limit."""
    simulation, _ = sample_world(seed, rows, "lr")
    arms = {"static": {}, "rule": {"preset": "static", "policy": "backoff:after=3,rest=20m"}}
    scenario = Scenario(seed=seed, model="lr", arm=arms)
    vary = {f"arm.rule.{name}": values for name, values in VARY.items()}
    result = sweep(simulation.log, vary, scenario, max_loss=MAX_LOSS, workers=1)
    choice = result.choice
    if not choice or choice.chosen is None or not choice.held_out or choice.held_out.too_few_clicks:
        return []
    [truth] = simulation.run(result.runs[choice.chosen].result.scenario, reacting=True)[1]

    def build_row(figure: str, estimate: Estimate | None) -> Row:
        assert estimate
        return {"seed": seed, "figure": figure, "truth": truth["revenue_change"], **dict(estimate)}

    uncorrected = choice.held_out.fatigue.users_differ if choice.held_out.fatigue else choice.held_out
    return [
        build_row("reported", choice.held_out.revenue_change) | {"conclusion": result.conclusion.partition(".")[0]},
        build_row("on the half that chose", choice.trials[choice.chosen].revenue_change),
        build_row("reported, as a plain replay", uncorrected.revenue_change),
    ]


def summarize_errors(worlds: pd.DataFrame) -> pd.Series:
    error = worlds.value - worlds.truth
    statistics = {"mean truth": worlds.truth.mean(), "bias": error.mean(), "bias s.e.": error.sem()}
    statistics |= {"covered": worlds.truth.between(worlds.low, worlds.high).mean()}
    return 100 * pd.Series(statistics | {"median width": (worlds.high - worlds.low).median()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--out", help="a CSV file for the per-world results")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.worlds)
    worlds = pd.DataFrame([row for seed in seeds for row in measure_world(seed, args.rows)])
    if args.out:
        worlds.to_csv(args.out, index=False)
    print(f"A rule was chosen in {worlds.seed.nunique()} of {args.worlds} worlds of {args.rows:,} rows.")
    print("The change in revenue, in points; covered is a share of those worlds, in percent.")
    print(worlds.groupby("figure", sort=False).apply(summarize_errors).round(2).to_string())
    print(f"\nBy conclusion, the worlds whose true loss is within and over the limit of {MAX_LOSS:.0%}:")
    print(pd.crosstab(worlds.conclusion, (worlds.truth < -MAX_LOSS).map({False: "within", True: "over"})).to_string())


if __name__ == "__main__":
    main()
