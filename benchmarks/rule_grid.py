"""Times a sweep of 50 rules over a logged score, each compared with `static`, against a single replay.

Usage: python -m benchmarks.rule_grid [--rows N]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.timing import ADREPLAY, generate_log, time_command

VARY = {"policy.after": "2,3,5,8,12,16,20,30,40,60", "policy.rest": "5m,10m,20m,1h,4h"}
RULE = "backoff:after=8,rest=20m"


def generate_scored_log(rows: int) -> Path:
    """Return a synthetic log with a random `pctr` column. A rule's run time does not depend on score quality."""
    base_path = generate_log(rows, features=16)
    path = base_path.with_name(f"scored-{base_path.name}")
    if not path.exists():
        table = pq.read_table(base_path)
        pq.write_table(table.append_column("pctr", [np.random.default_rng(0).beta(2, 98, rows)]), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    flags = ["--model", "column:pctr", "--arms", "static,feedback", "--policy", RULE, "--json"]
    time_command([*ADREPLAY, "replay", "--log", generate_scored_log(10_000), *flags])  # compiles the kernels

    replay = time_command([*ADREPLAY, "replay", "--log", generate_scored_log(rows), *flags], repeats=3)
    vary_flags = [f"--vary={name}={values}" for name, values in VARY.items()]
    sweep = time_command(
        [*ADREPLAY, "sweep", "--log", generate_scored_log(rows), *flags, *vary_flags, "--max-loss", "1%"]
    )
    runs = [run["result"] for run in json.loads(sweep.output)["runs"]]
    if json.loads(replay.output) not in runs:
        raise SystemExit(f"The sweep's run of {RULE} differs from the single replay.")

    print(f"{rows:,} rows and {len(runs)} rules. The target is at most 10 replays' time, and under 2,000 MB.\n")
    print("| sweep | one replay | wall ratio | CPU ratio | the sweep's memory |")
    print("|--:|--:|--:|--:|--:|")
    print(
        f"| {sweep.seconds:.1f} s | {replay.seconds:.1f} s | {sweep.seconds / replay.seconds:.1f} "
        f"| {sweep.cpu_seconds / replay.cpu_seconds:.1f} | {sweep.peak_bytes / 1e6:,.0f} MB |"
    )


if __name__ == "__main__":
    main()
