"""Times a 12-run sweep over cadence and window, from CSV, against the same 12 replays run sequentially.

Usage: python -m benchmarks.sweep [--rows N] [--models lr gbdt-lr]
"""

import argparse
import json
from itertools import product

from benchmarks.timing import ADREPLAY, generate_log, time_command

VARY = {"publish-every": ["1m", "10m", "1h", "1d"], "window": ["1m", "10m", "1h"]}


def measure_sweep(row_count: int, model: str) -> str:
    flags = ["--model", model, "--json"]
    log_flags = ["--log", generate_log(row_count, "csv", features=16)]
    # The first run compiles the kernels.
    time_command([*ADREPLAY, "replay", "--log", generate_log(10_000, "csv", features=16), *flags])

    vary_flags = [f"--vary={name}={','.join(values)}" for name, values in VARY.items()]
    sweep = time_command([*ADREPLAY, "sweep", *log_flags, *flags, *vary_flags])
    replays = [
        time_command([*ADREPLAY, "replay", *log_flags, *flags, *map("--{}={}".format, VARY, values, strict=True)])
        for values in product(*VARY.values())
    ]
    if [run["result"] for run in json.loads(sweep.output)["runs"]] != [json.loads(timing.output) for timing in replays]:
        raise SystemExit(f"With {model}, the sweep's runs differ from the single replays.")

    seconds, cpu_seconds = sum(timing.seconds for timing in replays), sum(timing.cpu_seconds for timing in replays)
    return (
        f"| {model} | {sweep.seconds:.1f} s | {seconds:.1f} s | {sweep.seconds / seconds:.2f} "
        f"| {sweep.cpu_seconds / cpu_seconds:.2f} | {sweep.peak_bytes / 1e6:,.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--models", nargs="+", default=["lr", "gbdt-lr"])
    args = parser.parse_args()
    print(f"{args.rows:,} rows, four arms.\n")
    print("| model | sweep | 12 replays | wall ratio | CPU ratio | the sweep's memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for model in args.models:
        print(measure_sweep(args.rows, model), flush=True)


if __name__ == "__main__":
    main()
