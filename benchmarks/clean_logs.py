"""Measures the false-positive rate of the log checks: python -m benchmarks.clean_logs [LOGS [FIRST_SEED]]

Each log has a random size, CTR, delays, clock resolution, users and features. None has a fault or a leak.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd

from replay.logs import read_log
from simulator.errors import InputError

DAY = 86_400
START = 1_741_000_000


def generate_clean_log(seed: int) -> tuple[dict[str, pd.DataFrame], dict[str, object]]:
    """Return the arguments for `read_log`, and the sampled parameters."""
    rng = np.random.default_rng(seed)
    parameters = {
        "rows": int(10 ** rng.uniform(3, 5)),
        "days": rng.choice([0.25, 1, 7, 30]),
        "ctr": 10 ** rng.uniform(-3, -0.4),
        "skew": rng.choice([0, 0.5, 0.8, 1, 1.2]),
        "resolution": rng.choice([0.001, 0.001, 1, 60, 3600]),
        "delay": rng.choice([2, 25, 300, 3600]),
        "ctr_drop": rng.choice([1, 1, 2, 5, 10]),
        "strength": rng.choice([0.5, 1, 1.5, 2]),
        "clicks": rng.choice(["times", "labels", "file"]),
    }
    rows, span = parameters["rows"], parameters["days"] * DAY
    seconds = rng.uniform(0, span, 2 * rows)
    seconds = np.sort(seconds[rng.random(2 * rows) < 0.5 + 0.45 * np.sin(2 * np.pi * seconds / DAY)][:rows])
    rows = len(seconds)

    def sample_zipf(value_count: int, exponent: float) -> np.ndarray:
        weights = np.arange(1.0, value_count + 1) ** -exponent
        return rng.choice(value_count, rows, p=weights / weights.sum())

    users = max(rows // rng.choice([2, 10, 100]), 5)
    user, slot, ad = sample_zipf(users, parameters["skew"]), sample_zipf(4, 1), sample_zipf(300, 0.8)
    user_effect, quality = rng.normal(0, rng.uniform(0, 1.2), users), rng.normal(0, parameters["strength"], rows)
    # The slots' odds span a factor of up to 55, as from a rewarded video down to a footer.
    logit = (
        user_effect[user]
        + quality
        + np.array([0, 0.3, -1, 1])[slot] * parameters["strength"]
        + rng.normal(0, 0.5, 300)[ad]
    )
    odds = np.exp(logit) * parameters["ctr"] / (1 - parameters["ctr"]) / np.exp(logit).mean()
    rate = odds / (1 + odds)
    clicked = rng.random(rows) < rate / np.where(seconds > rng.uniform(0.2, 0.9) * span, parameters["ctr_drop"], 1)
    click_seconds = np.where(
        clicked, seconds + parameters["delay"] * rng.lognormal(0, rng.uniform(0.8, 2), rows), np.nan
    )
    user_rate = np.bincount(user, rate, users) / np.maximum(np.bincount(user, minlength=users), 1)
    last_month = rng.poisson(np.bincount(user, minlength=users) * user_rate * 3)

    def to_timestamps(times: np.ndarray) -> np.ndarray:
        return (START + times) // parameters["resolution"] * parameters["resolution"]

    log = pd.DataFrame(
        {
            "timestamp": to_timestamps(seconds),
            "impression_id": np.arange(rows),
            "user_id": user,  # user 0 is the most active
            "value": rng.lognormal(0, 0.6, 300).round(2)[ad],
            "slot": np.array(["feed", "top", "footer", "video"])[slot],
            "ad_id": ad,
            "page": sample_zipf(5000, 1),
            "pctr": rate.round(rng.choice([2, 4, 8])),
            "user_affinity": user_effect[user],
            "clicks_last_month": last_month[user],
            "clicks_so_far": pd.Series(clicked).groupby(user).cumsum() - clicked,
            "weight": rng.integers(1, 4, 300)[ad],
        }
    )
    if parameters["clicks"] == "file":
        clicks = pd.DataFrame({"impression_id": log.impression_id, "timestamp": to_timestamps(click_seconds)}).dropna()
        return {"source": log, "clicks": clicks}, parameters
    outcome = {"click_time": to_timestamps(click_seconds)} if parameters["clicks"] == "times" else {"clicked": clicked}
    return {"source": log.assign(**outcome)}, parameters


def find_false_positives(seed: int) -> dict[str, object]:
    arguments, parameters = generate_clean_log(seed)
    try:
        log = read_log(**arguments).exclude_leaks()
    except InputError as error:
        return {"refused": str(error)}
    findings = {
        "a feature left out": log.summary.left_out,
        "a span left out": log.summary.uncovered,
        "the value hidden": not log.schema.value_known_before,
        "a user treated as anonymous": log.summary.no_user,
        "an id treated as numeric": {"ad_id", "page"}.intersection(log.summary.quantities),
        "precise click times ignored": parameters["resolution"] < 60
        and parameters["clicks"] != "labels"
        and log.assumed_delay,
    }
    return {kind: detail for kind, detail in findings.items() if detail}


def main(log_count: int = 200, first_seed: int = 0) -> None:
    counts: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + log_count):
        if findings := find_false_positives(seed):
            print(seed, findings)
            counts.update([*findings, "any of these"])
    print(
        f"\nOf {log_count} clean logs:",
        ", ".join(f"{kind}: {count}" for kind, count in counts.items()) or "no false positives",
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
