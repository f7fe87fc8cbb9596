"""Peak memory and time per row of a whole replay, on 5 and on 50 million rows in random order.

    python -m benchmarks.large_log [--rows N] [replay's flags...]

The larger log is ten copies of the smaller over the same days, each with its own users and ids, and about a minute
later than the last. Replaying it needs about 15 GB of free disk.
"""

import argparse
import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.timing import ADREPLAY, generate_log, time_command
from replay.files import atomic_write_path


def write_shuffled_copies(source: Path, copies: int, target: Path) -> None:
    rng, table = np.random.default_rng(0), pq.read_table(source).combine_chunks()
    with atomic_write_path(target) as temporary_path, pq.ParquetWriter(temporary_path, table.schema) as writer:
        for copy_index in range(copies):
            rows, offset = table.take(rng.permutation(len(table))), timedelta(seconds=61.001 * copy_index)
            shifts = {
                "timestamp": offset,
                "click_time": offset,
                "impression_id": copy_index << 32,
                "user_id": copy_index << 32,
            }
            for name, shift in shifts.items():
                rows = rows.set_column(rows.column_names.index(name), name, pc.add(rows[name], pa.scalar(shift)))
            writer.write_table(rows, row_group_size=2**18)


def generate_shuffled_log(rows: int, copies: int = 1) -> Path:
    # Some generated users have no impressions. These settings give about ten rows per user.
    source = generate_log(rows, features=16, users=rows * 7 // 40, ads_per_session=4)
    target = source.with_stem(f"{source.stem}-shuffled-{copies}")
    if not target.exists():
        write_shuffled_copies(source, copies, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000_000, help="rows in the larger log; the smaller has a tenth")
    args, flags = parser.parse_known_args()
    # The first run compiles the kernels.
    time_command([*ADREPLAY, "replay", "--log", generate_shuffled_log(50_000), "--json", *flags])
    print("| rows | users | wall | CPU | wall per row | peak memory |\n|---|---|---|---|---|---|")
    seconds_per_row = []
    for copies in (1, 10):
        rows = args.rows // 10 * copies
        run = time_command(
            [*ADREPLAY, "replay", "--log", generate_shuffled_log(args.rows // 10, copies), "--json", *flags]
        )
        seconds_per_row.append(run.seconds / rows)
        print(
            f"| {rows:,} | {json.loads(run.output)['log']['users']:,} | {run.seconds:.1f} s | {run.cpu_seconds:.1f} s "
            f"| {seconds_per_row[-1] * 1e9:,.0f} ns | {run.peak_bytes / 1e9:.2f} GB |",
            flush=True,
        )
    print(f"\nA row of the larger log takes {seconds_per_row[1] / seconds_per_row[0]:.2f} times as long.")


if __name__ == "__main__":
    main()
