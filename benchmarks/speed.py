"""Compares whole-process wall time with Vowpal Wabbit, on the same rows and columns. Needs the `bench` extra."""

import argparse
import json
import sys
import tempfile
from hashlib import md5
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.timing import ADREPLAY, generate_log, time_command, time_interleaved

SINGLE_LR_FLAGS = ["--arms", "online", "--model", "lr", "--keep", 1, "--retrain-every", "never"]


def write_vw_text(log: Path, features: list[str], path: Path) -> None:
    """Write one line per impression. Feature names are one letter, to minimize Vowpal Wabbit's parsing time."""
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        for batch in pq.ParquetFile(log).iter_batches(columns=["click_time", *features]):
            tokens = [
                pc.binary_join_element_wise(chr(ord("a") + index), batch[name].cast(pa.string()), "")
                for index, name in enumerate(features)
            ]
            label = pc.if_else(batch["click_time"].is_valid(), "1 |", "-1 |")
            lines = pc.binary_join_element_wise(label, *tokens, " ", null_handling="skip")
            pyarrow.csv.write_csv(pa.table([lines], ["line"]), file, options)


def compute_vw_log_loss(log: Path, scores_path: Path, scored_count: int) -> float:
    """Return the log loss on the last `scored_count` rows. Vowpal Wabbit learns each label without a join delay."""
    logits = np.loadtxt(scores_path)[-scored_count:]
    clicked = pq.read_table(log, columns=["click_time"])[0].is_valid().to_numpy()[-scored_count:]
    return float(np.logaddexp(0, np.where(clicked, -logits, logits)).mean())


def build_replay_command(log: Path, *flags: object) -> list[object]:
    return [*ADREPLAY, "replay", "--log", log, "--json", *flags]


def generate_text_id_logs(rows: int) -> tuple[Path, Path]:
    """Return Parquet and CSV copies of a log with hexadecimal user ids, and about one user per eight rows."""
    source = generate_log(rows, features=16, users=rows * 6 // 25, ads_per_session=4)
    parquet, csv = (source.with_name(f"{source.stem}-text.{suffix}") for suffix in ("parquet", "csv"))
    if not csv.exists():
        table = pq.read_table(source)
        cookies = pa.array(md5(b"%d" % user_id).hexdigest() for user_id in range(pc.max(table["user_id"]).as_py() + 1))
        table = table.set_column(table.column_names.index("user_id"), "user_id", cookies.take(table["user_id"]))
        pq.write_table(table, parquet)
        pyarrow.csv.write_csv(table, csv, pyarrow.csv.WriteOptions(quoting_style="none"))
    return parquet, csv


def measure_jobs(parquet: Path, csv: Path, directory: Path, rounds: int) -> dict[str, str]:
    result = json.loads(time_command(build_replay_command(parquet, *SINGLE_LR_FLAGS)).output)
    log, online, prepared = result["log"], result["arms"]["online"], directory / "prepared.parquet"
    time_command([*ADREPLAY, "prepare", "--log", parquet, "--out", prepared])
    write_vw_text(parquet, log["features"], directory / "log.vw")
    vw_command = [sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic"]
    vw_text = [*vw_command, "-d", directory / "log.vw"]
    vw_cache = [*vw_text, "--cache_file", directory / "log.cache"]
    time_command([*vw_cache, "-p", directory / "scores"])
    sweep = [*ADREPLAY, "sweep", "--log", parquet, "--json", *SINGLE_LR_FLAGS, "--vary"]
    log_paths = {"a prepared log": prepared, "Parquet": parquet, "CSV": csv}
    commands = {
        "text": vw_text,
        "cache": vw_cache,
        **{name: build_replay_command(path, *SINGLE_LR_FLAGS) for name, path in log_paths.items()},
        "default": build_replay_command(parquet),
        "sweep of 2": [*sweep, "window=1m,10m"],
        "sweep of 8": [*sweep, "window=1m,2m,5m,10m,15m,20m,30m,1h"],
    }
    runs = time_interleaved(commands, rounds)
    seconds = {name: run.seconds for name, run in runs.items()}
    vw_seconds = min(seconds["text"], seconds["cache"])
    extra_arm_seconds = (seconds["sweep of 8"] - seconds["sweep of 2"]) / 6
    vw_passes = seconds["default"] / vw_seconds
    vw_loss = compute_vw_log_loss(parquet, directory / "scores", online["opportunities"])
    return {
        "rows, feature columns and users": f"{log['impressions']:,}; {len(log['features'])}; {log['users']:,}",
        "VW, from text and from its cache": f"{seconds['text']:.1f} s; {seconds['cache']:.1f} s",
        **{
            f"one LR arm, from {name}": f"{seconds[name]:.1f} s, {vw_seconds / seconds[name]:.1f}x as fast as VW"
            for name in log_paths
        },
        "its log loss, and VW's": f"{online['log_loss']:.5f}; {vw_loss:.5f}",
        "the default four arms, from Parquet": f"{seconds['default']:.1f} s, {vw_passes:.1f} VW passes",
        "their CPU time and memory": f"{runs['default'].cpu_seconds:.1f} s; {runs['default'].peak_bytes / 1e9:.2f} GB",
        "each further LR arm in a sweep": f"{extra_arm_seconds:.2f} s, {extra_arm_seconds / vw_seconds:.2f} of a pass",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    columns = []
    for logs in (
        [generate_log(args.rows, suffix, features=16) for suffix in ("parquet", "csv")],
        generate_text_id_logs(args.rows),
    ):
        with tempfile.TemporaryDirectory() as directory:
            columns.append(measure_jobs(*logs, Path(directory), args.rounds))
    print("| job | numbers as user ids | text as user ids |\n|---|---|---|")
    for job in columns[0]:
        print(f"| {job} | {' | '.join(column[job] for column in columns)} |")


if __name__ == "__main__":
    main()
