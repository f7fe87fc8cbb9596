"""Compares each priority policy with `threshold` at equal volume, and times a plug-in policy. `--log` may repeat."""

import argparse
import time

import numpy as np

from policies.priorities import PRIORITIES
from policies.rules import RULES
from replay import Scenario, read_log, run
from replay.experiments.generate import generate_table
from replay.formats import format_estimate
from replay.logs import Log


class RestedValue:
    def priority(self, wave):
        rested = np.nan_to_num(wave.user_seconds_since_shown, nan=3600) > 600
        discount = np.where(rested, 1.0, 0.9 ** np.nan_to_num(wave.ignored_in_a_row))
        return wave.score * wave.value * discount


def rank_priorities(name: str, log: Log) -> None:
    arms = {policy: {"policy": policy} for policy in PRIORITIES}
    for comparison in run(log, Scenario(arm=arms)).findings.comparisons:
        if comparison.against == "threshold":
            changes = (
                f"CTR {format_estimate(comparison.ctr_lift)}, revenue {format_estimate(comparison.revenue_change)}"
            )
            print(f"{name}: {comparison.arm} against threshold: {changes}, {comparison.volume} volume")


def time_policies(log: Log) -> None:
    """Time each policy on the cheapest feedback arm, where the policy's share of the run time is largest."""
    for policy in ("threshold", "backoff", RULES["backoff"].example, RestedValue):
        scenario = Scenario(arms="feedback", model="lr", retrain_every="never", policy=policy)
        seconds = []
        for _ in range(3):
            start = time.process_time()
            run(log, scenario)
            seconds.append(time.process_time() - start)
        print(f"{scenario.policy}: {min(seconds):.2f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", action="append", default=[], help="a real log to rank the policies on")
    parser.add_argument("--rows", type=int, default=500_000)
    args = parser.parse_args()
    for path in args.log:
        rank_priorities(path, read_log(path))
    worlds = {"default": {}, "--ctr 0.002": {"ctr": 0.002}, "--fatigue 0.9": {"fatigue": 0.9}}
    for name, settings in worlds.items():
        rank_priorities(f"generated, {name}", read_log(generate_table(args.rows, **settings)))
    time_policies(read_log(generate_table(args.rows)))


if __name__ == "__main__":
    main()
