"""Does `backtest` agree with simulated A/B tests, and do tests of the size that `replay` gives have 80% power?

Run `python -m benchmarks.ab_tests --help`. The worlds vary widely, and none is selected by result.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.proof.worlds import sample_log_uniform
from replay import Scenario, backtest, read_log, run
from replay.experiments.generate import create_market, iter_log_tables
from replay.runner.execution import run_plan
from replay.runner.plan import build_plan
from replay.runner.source import ReplaySource
from simulator.durations import SECOND
from simulator.users.reactions import Offers, ReactiveUsers
from simulator.users.world import World

POLICIES = {
    "backoff": {"policy": "backoff:after=3,rest=20m", "warmup": "0"},
    "cap": {"policy": "frequency-cap:ads=8,per=1d", "warmup": "0"},
    "gap": {"policy": "min-gap:gap=30s", "warmup": "0"},
    "paced": {"keep": 0.7},
}
LIVE_TEST_COUNT = 200  # for each world and change


@dataclass(frozen=True)
class CounterfactualLogs:
    """Two logs of the same users: with every ad shown, and with the users reacting to a policy."""

    unfiltered: pd.DataFrame
    treated: pd.DataFrame

    @classmethod
    def from_scenario(cls, scenario: Scenario, rows: int, world: World) -> CounterfactualLogs:
        market = create_market(rows, scenario.seed, world)
        chunks, tables = zip(*iter_log_tables(market), strict=True)
        offers, table = Offers.concat([chunk.offers for chunk in chunks]), pa.concat_tables(tables)
        plan = build_plan(read_log(table), scenario.having(arms=scenario.arms[-1:]))
        source = ReplaySource.from_log(plan.log, plan.specs)
        shown, clicked = np.ones(len(table), np.bool_), table["click_time"].is_valid().to_numpy().copy()

        def iter_batches() -> Any:
            for batch in source.batches():
                yield replace(batch, delay_us=offers.delay_us[batch.row], dwell_us=offers.dwell_us[batch.row])

        def record_outcomes(_: Any, batch: Any, served: Any) -> None:
            shown[batch.row], clicked[batch.row] = served.shown, served.clicked

        live_source = replace(source, batches=iter_batches)
        run_plan(
            live_source,
            plan,
            create_user_model=lambda: ReactiveUsers(world, market.user_count, offers),
            callback=record_outcomes,
        )
        unfiltered = table.to_pandas()
        treated = unfiltered.assign(
            click_time=pd.Series((offers.time_us + offers.delay_us).astype("datetime64[us]")).where(clicked),
            dwell=np.where(clicked, offers.dwell_us / SECOND, np.nan),
        )
        return cls(unfiltered, treated[shown])

    def sample_ab_test(self, seed: int, share: float = 0.5) -> pd.DataFrame:
        """Assign each user to the treatment with probability `share`, and take their rows from the matching log."""
        treated = np.random.default_rng([seed, 1]).random(self.unfiltered.user_id.max() + 1) < share
        control = self.unfiltered[~treated[self.unfiltered.user_id]].assign(bucket="A")
        return pd.concat([control, self.treated[treated[self.treated.user_id]].assign(bucket="B")])


def sample_world(seed: int, rows: int) -> tuple[str, Scenario, World]:
    rng = np.random.default_rng(seed)
    world = World(
        days=4,
        ctr=sample_log_uniform(rng, 0.01, 0.2),
        users=round(rows / sample_log_uniform(rng, 8, 40)),
        ads_per_session=sample_log_uniform(rng, 4, 15),
        user_spread=rng.uniform(0.3, 1.2),
        session_spread=rng.uniform(0, 0.8),
        fatigue=rng.uniform(0.3, 0.9) * (seed // len(POLICIES) % 4 > 0),
        fatigue_form=rng.choice(["gradual", "sudden"]),
        patience=sample_log_uniform(rng, 2, 10),
        recovery=f"{sample_log_uniform(rng, 15, 240):.0f}m",
    )
    name = list(POLICIES)[seed % len(POLICIES)]
    scenario = Scenario(
        seed=seed, arms="static,feedback", model="lr", publish_every="6h", guard="off", **POLICIES[name]
    )
    return name, scenario, world


def measure_power(logs: CounterfactualLogs, scenario: Scenario) -> dict[str, float]:
    """Return how often a live test of the size that replay recommends detects each change, by resampling users."""
    result = run(read_log(logs.unfiltered), scenario).findings
    start = pd.Timestamp(result.warmup_end).tz_localize(None)
    control, treated = (_sum_by_user(log[log.timestamp >= start]) for log in (logs.unfiltered, logs.treated))
    buckets, rng = (treated.reindex(control.index, fill_value=0), control), np.random.default_rng(scenario.seed)
    ratios = {
        "ctr_lift": ("clicks", "ads"),
        "clicks_change": ("clicks", "users"),
        "revenue_change": ("revenue", "users"),
    }
    power = {}
    for change, (numerator, denominator) in ratios.items():
        user_count = result.comparisons[0].test_users[change]
        (treatment_ratio, treatment_variance), (control_ratio, control_variance) = (
            _sample_ratios(bucket.assign(users=1)[[numerator, denominator]].to_numpy(float), user_count // 2, rng)
            for bucket in buckets
        )
        z_scores = (treatment_ratio - control_ratio) / np.sqrt(treatment_variance + control_variance)
        power[f"power {change}"] = np.mean(z_scores * np.sign(getattr(result.comparisons[0], change).value) > 1.96)
        power |= {f"significant {change}": bool(result.comparisons[0].get_sign(change)), f"users {change}": user_count}
    return power


def _sum_by_user(log: pd.DataFrame) -> pd.DataFrame:
    clicked = log.click_time.notna()
    return pd.DataFrame({"ads": 1, "clicks": clicked, "revenue": log.value * clicked}).groupby(log.user_id).sum()


def _sample_ratios(by_user: np.ndarray, user_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a ratio of sums, and its delta-method variance, for each of `LIVE_TEST_COUNT` samples of users."""
    unique_rows, counts = np.unique(by_user, axis=0, return_counts=True)
    numerator, denominator = unique_rows.T
    samples = rng.multinomial(user_count, counts / counts.sum(), LIVE_TEST_COUNT)
    ratio = (samples @ numerator) / (samples @ denominator)
    residuals = numerator - ratio[:, np.newaxis] * denominator
    return ratio, (samples * residuals**2).sum(axis=1) / (samples @ denominator) ** 2


def measure_world(seed: int, rows: int) -> dict[str, Any]:
    name, scenario, world = sample_world(seed, rows)
    logs = CounterfactualLogs.from_scenario(scenario, rows, world)
    result = backtest(read_log(logs.sample_ab_test(seed)), scenario, bucket="bucket", control="A", treatment="B")
    row = {
        "policy": name,
        "has_fatigue": world.fatigue > 0,
        "agrees": result.agrees,
        "valid split": result.split.is_valid,
    }
    for metric, corrected in result.metrics.items():
        for variant, prediction in ("corrected", corrected), ("plain", corrected.plain or corrected):
            row[f"{metric} {variant} agrees"] = prediction.agrees
            row[f"{metric} {variant} error"] = prediction.difference.value
        row[f"{metric} width"] = corrected.difference.high - corrected.difference.low
    return row | measure_power(logs, scenario)


def format_summary(tests: pd.DataFrame) -> str:
    """Shares are in percent, and errors and widths in points."""
    results = tests.drop(columns=["policy", "has_fatigue"]).astype(float)
    for change in ("ctr_lift", "clicks_change", "revenue_change"):
        power, significant = results[f"power {change}"], results[f"significant {change}"] > 0
        results[f"power {change}, where significant"] = power.where(significant)
        is_large = results.pop(f"users {change}") >= 1000
        results[f"power {change}, and 1,000 users or more"] = power.where(significant & is_large)
    fatigue_labels = tests.has_fatigue.map({True: "fatigue", False: "no fatigue"})
    groups = [results.groupby(key).mean() for key in (tests.policy, fatigue_labels)]
    quantiles = {
        "all": results.mean(),
        "10%": results.quantile(0.1),
        "50%": results.median(),
        "90%": results.quantile(0.9),
    }
    return (100 * pd.concat([*groups, pd.DataFrame(quantiles).T]).T).round(1).to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=128)
    parser.add_argument("--first-seed", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--out", help="a CSV file for the per-test results")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.worlds)
    tests = pd.DataFrame(measure_world(seed, args.rows) for seed in seeds)
    if args.out:
        tests.to_csv(args.out, index=False)
    print(f"{args.worlds} tests of {args.rows:,} opportunities\n{format_summary(tests)}")


if __name__ == "__main__":
    main()
