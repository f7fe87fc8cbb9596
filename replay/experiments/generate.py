"""Generates a synthetic log, by simulating users who are shown every ad."""

import gzip
from collections.abc import Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from replay.files import atomic_write_path
from simulator.durations import SECOND
from simulator.errors import InputError
from simulator.users.market import AD_TYPES, Market, MarketChunk
from simulator.users.reactions import ClickModel
from simulator.users.world import World

MAX_ROWS = 1_000_000_000


def generate_file(path: str | PathLike[str], rows: int, seed: int = 0, *, force: bool = False, **settings: Any) -> None:
    """Write `rows` impressions as .csv, .csv.gz or .parquet, in chunks. `settings` are the fields of `World`."""
    name = Path(path).name.lower()
    if not name.endswith((".csv", ".csv.gz", ".parquet")):
        raise InputError(f"Cannot infer the output format of {path}. End the name with .csv, .csv.gz or .parquet.")
    if Path(path).is_file() and not force:
        raise InputError(f"{path} already exists. Choose another name, or add --force to replace it.")
    tables = (table for _, table in iter_log_tables(create_market(rows, seed, World(**settings))))
    first_table = next(tables)
    with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
        if name.endswith(".parquet"):
            with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
                for table in chain([first_table], tables):
                    writer.write_table(table)
            return
        with gzip.GzipFile("", "wb", 6, file, mtime=0) if name.endswith(".gz") else file as stream:
            stream.write(f"{','.join(first_table.column_names)}\n".encode())
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
            for table in chain([first_table], tables):
                pyarrow.csv.write_csv(table, stream, options)


def generate_table(rows: int, seed: int = 0, **settings: Any) -> pa.Table:
    """Return the log that `generate_file` would write."""
    return pa.concat_tables(table for _, table in iter_log_tables(create_market(rows, seed, World(**settings))))


def create_market(rows: int, seed: int, world: World) -> Market:
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"--rows must be from 1 to {MAX_ROWS:,}, not {rows:,}.")
    return Market(world, rows, seed)


def iter_log_tables(market: Market) -> Iterator[tuple[MarketChunk, pa.Table]]:
    """Yield each chunk of `market`, with the columns of it that a log records."""
    click_model = ClickModel(market.world, market.user_count)
    offset = 0
    for chunk in market.iter_chunks():
        offers = chunk.offers
        unclicked_mask = offers.click_draw >= click_model.simulate_all_shown(offers)
        columns = {
            "timestamp": pa.array(offers.time_us, pa.timestamp("us")),
            "impression_id": np.arange(offset, offset + len(offers)) + 1,
            "user_id": offers.user + 1,
            "click_time": pa.array(offers.time_us + offers.delay_us, pa.timestamp("us"), mask=unclicked_mask),
            "ad_type": pa.array(AD_TYPES).take(offers.ad_type),
            "dwell": pa.array(offers.dwell_us / SECOND, mask=unclicked_mask),
            "value": chunk.value,
        }
        yield chunk, pa.table(columns | chunk.features)
        offset += len(offers)
