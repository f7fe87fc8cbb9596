"""Times every command, model, policy, fault, file format and unusual log shape, to find slow corner cases.

Usage: python -m benchmarks.corners [ROWS] [WORD]   Runs the jobs whose name contains WORD, or all.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.real_logs import DATA_DIRECTORY
from benchmarks.timing import ADREPLAY, ROOT, generate_log, time_command

FAULTS = "click-outage: click-loss:rate=0.5, click-lag:delay=1h, click-flood:rate=0.05, impression-outage: crash:"
FAULTS += " overflow:capacity=100, clock-skew:offset=5m,"
RULE = "backoff:after=3,rest=20m"
API_PREAMBLE = "import sys, pandas; from replay import *; log = read_log(pandas.read_parquet(sys.argv[1])); "
API_CALLS = {
    "run": "run(log).arms",
    "inspect": "inspect(log)",
    "sweep of 3 windows": "sweep(log, {'window': ['1m', '10m', '1h']}).table",
}


def iter_jobs(rows: int, scratch: Path) -> Iterator[tuple[str, list[object]]]:
    log = generate_log(rows, seed=7)
    table = pd.read_parquet(log)

    def build_replay(path: Path, *flags: object) -> list[object]:
        return [*ADREPLAY, "replay", "--log", path, *flags]

    def write_log(name: str, frame: pd.DataFrame) -> Path:
        path = scratch / name
        if name.endswith(".parquet"):
            frame.to_parquet(path)
        elif name.endswith(".jsonl"):
            frame.to_json(path, orient="records", lines=True, date_format="iso", date_unit="us")
        else:
            frame.to_csv(path, index=False)
        return path

    yield "replay", build_replay(log)
    yield (
        "replay --out --predictions",
        build_replay(log, "--out", scratch / "out", "--predictions", scratch / "p.parquet"),
    )
    yield "replay --by", build_replay(log, "--by", "device", "--by", "site")
    yield "replay --sql", build_replay(log, "--sql", "select * from log where device is not null")
    yield "replay of a rule", build_replay(log, "--policy", RULE)
    for name, call in API_CALLS.items():
        yield f"Python API, from a DataFrame: {name}", [sys.executable, "-c", API_PREAMBLE + call, log]
    yield "generate", [*ADREPLAY, "generate", "--rows", rows, "--out", scratch / "made.csv", "--force"]
    yield "inspect", [*ADREPLAY, "inspect", "--log", log]
    yield "prepare", [*ADREPLAY, "prepare", "--log", log, "--out", scratch / "prepared.parquet"]
    yield "simulate", [*ADREPLAY, "simulate", "--rows", rows]
    yield "check", [*ADREPLAY, "check", "--log", log, "--baseline", scratch / "baseline.json", "--update"]
    yield "sweep of 3 windows", [*ADREPLAY, "sweep", "--log", log, "--vary", "window=1m,10m,1h"]
    scored_log = write_log("scored.parquet", table.assign(pctr=np.random.default_rng(0).beta(2, 98, len(table))))
    grid = ["--policy", RULE, "--vary", "policy.after=2,3,5,8,13", "--arms", "static,feedback", "--max-loss", "5%"]
    yield "sweep of 5 rules", [*ADREPLAY, "sweep", "--log", scored_log, "--model", "column:pctr", *grid]
    ab_test_log = write_log("tested.parquet", table.assign(bucket=table["user_id"] % 2))
    buckets = ["--bucket", "bucket", "--control", 0, "--treatment", 1, "--policy", RULE]
    yield "backtest", [*ADREPLAY, "backtest", "--log", ab_test_log, *buckets]
    yield "model column", build_replay(scored_log, "--model", "column:pctr")
    for model in ("lr", "gbdt", "pca-lr", "cnn-lr", f"{ROOT}/examples/own_model.py:ClickRates"):
        yield f"model {model.rpartition(':')[2]}", build_replay(log, "--model", model)

    lr_flags = ["--model", "lr"]
    for flag, values in {
        "optimizer": ["ftrl", "bopr"],
        "policy": ["backoff", "revenue", "frequency-cap:ads=5,per=1d,by=advertiser", "min-gap:gap=2m"],
        "guard": ["off", "adwin", "page-hinkley"],
        "late-clicks": ["rescale", "resend"],
        "emit": ["on-click"],
        "publish-every": ["1s"],
        "retrain-every": ["1h"],
    }.items():
        for value in values:
            yield f"lr, {flag} {value}", build_replay(log, *lr_flags, f"--{flag}", value)
    for fault in FAULTS.split():
        yield (
            f"lr, fault {fault.partition(':')[0]}",
            build_replay(log, *lr_flags, "--fault", f"{fault}start=3d,duration=6h"),
        )
    for suffix in ("csv", "csv.gz", "csv.bz2", "jsonl"):
        yield f"lr, file {suffix}", build_replay(write_log(f"log.{suffix}", table), *lr_flags)
    yield (
        "lr, file shuffled csv",
        build_replay(write_log("shuffled.csv", table.sample(frac=1, random_state=0)), *lr_flags),
    )

    labelled = table.assign(clicked=table["click_time"].notna()).drop(columns="click_time")
    start = table["timestamp"].iloc[0]
    outlier_times = labelled["timestamp"].mask(labelled.index == 0, start.replace(year=1970))
    decade = labelled.head(1000).assign(timestamp=start + pd.to_timedelta(np.linspace(0, 3650, 1000).round(3), "D"))
    yield "shape: one user", build_replay(write_log("one-user.parquet", table.assign(user_id=1)))
    yield "shape: one timestamp", build_replay(write_log("one-time.parquet", labelled.assign(timestamp=start)))
    yield (
        "shape: a stray time in 1970",
        build_replay(write_log("stray.parquet", labelled.assign(timestamp=outlier_times))),
    )
    yield "shape: 1,000 rows over ten years", build_replay(write_log("decade.parquet", decade))
    yield "shape: sessions of 500 ads", build_replay(generate_log(rows, seed=7, ads_per_session=500))
    yield "shape: 200 columns", build_replay(generate_log(rows, seed=7, features=200))
    for name in ("kuairand", "ipinyou"):
        if (real_log := DATA_DIRECTORY / name).exists():
            yield f"real: {name}", build_replay(real_log)
            yield f"real: {name}, cnn-lr", build_replay(real_log, "--model", "cnn-lr")


if __name__ == "__main__":
    print("| job | seconds | peak GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for job, command in iter_jobs(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(directory)):
            if "".join(sys.argv[2:]) in job:
                timing = time_command(command)
                print(f"| {job} | {timing.seconds:.1f} | {timing.peak_bytes / 1e9:.2f} |", flush=True)
