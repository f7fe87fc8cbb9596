"""Measures the bias and interval coverage of uncorrected replay when users do not react. Run with `--help`."""

import argparse
from collections.abc import Callable
from functools import partial

import pandas as pd

from benchmarks.proof.worlds import NO_REACTION, NO_SIGNAL, Row, compare_near_equal_volumes, compare_with_truth

STUDIES: dict[str, Callable[..., list[Row]]] = {
    "coverage": partial(compare_with_truth, **NO_REACTION),
    "no-signal": partial(compare_with_truth, **NO_SIGNAL),
    "volume": compare_near_equal_volumes,
}


def run_study(study: str, seeds: range, rows: int, model: str = "lr") -> pd.DataFrame:
    """Return one row per world and comparison."""
    return pd.DataFrame([row for seed in seeds for row in STUDIES[study](seed, rows, model)])


def summarize_study(worlds: pd.DataFrame) -> pd.DataFrame:
    """Return one row per comparison. Lifts and widths are in points, and shares of worlds in percent."""
    return 100 * worlds.groupby("comparison", sort=False).apply(_summarize_comparison)


def _summarize_comparison(worlds: pd.DataFrame) -> pd.Series:
    statistics = {"mean lift": worlds.value.mean(), "gain claimed": (worlds.low > 0).mean()}
    statistics |= {"loss claimed": (worlds.high < 0).mean(), "median width": (worlds.high - worlds.low).median()}
    if "truth" in worlds:
        error = worlds.value - worlds.truth
        statistics |= {"median truth": worlds.truth.median(), "bias": error.mean(), "bias s.e.": error.sem()}
        statistics |= {"median error": error.abs().median()}
        statistics |= {"covered": worlds.truth.between(worlds.low, worlds.high).mean()}
    return pd.Series(statistics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--worlds", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--model", default="lr")
    parser.add_argument("--out", help="a CSV file for the per-world results")
    args = parser.parse_args()
    worlds = run_study(args.study, range(args.first_seed, args.first_seed + args.worlds), args.rows, args.model)
    if args.out:
        worlds.to_csv(args.out, index=False)
    print(f"{args.study}: {args.worlds} worlds of {args.rows:,} rows, --model {args.model}")
    print(summarize_study(worlds).round(2).to_string())


if __name__ == "__main__":
    main()
