"""An external merge sort by one integer column, and batching of time-ordered tables between timestamps."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from replay.logs.columns.decoding import TIME
from replay.logs.sources.source import Spool
from replay.logs.values.arrays import combine_chunks, to_arrow, to_numpy, to_table
from replay.logs.values.hashing import to_codes
from simulator.events import BoolArray, IntArray

RUN_BYTES = 2**27
_BLOCKS_PER_RUN = 256


def mark_group_starts(keys: np.ndarray) -> BoolArray:
    """True at the first element of each group of consecutive equal `keys`."""
    return np.append(True, keys[1:] != keys[:-1])


def find_group_start_indices(keys: np.ndarray) -> IntArray:
    """For each element, the index at which its group of consecutive equal `keys` starts."""
    return np.maximum.accumulate(np.where(mark_group_starts(keys), np.arange(len(keys)), 0))


class ExternalSorter:
    """Sorts runs that fit in memory, spills them to disk in blocks, and merges the blocks in order of first key."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._buffer: list[pa.Table] = []
        self._buffer_bytes = 0
        self._spool = Spool()
        self._blocks: list[tuple[int, int]] = []  # (first key, index in the spool)
        self._run_count = 0

    def add(self, table: pa.Table) -> None:
        if len(table):
            self._buffer.append(table)
            self._buffer_bytes += table.nbytes
        if self._buffer_bytes >= RUN_BYTES:
            self._spill()

    def finish(self) -> ExternalSorter:
        """Call once, after the last `add`. The sorter can then be iterated many times, from any thread."""
        if self._buffer and self._run_count:
            self._spill()
        elif self._buffer:
            self._buffer = [self._sort_tables(self._buffer)]
        self._blocks.sort()
        return self

    def _spill(self) -> None:
        run = self._sort_tables(self._buffer)
        self._buffer, self._buffer_bytes = [], 0
        self._run_count += 1
        keys, block_size = to_numpy(run[self._key]), len(run) // _BLOCKS_PER_RUN + 1
        for start in range(0, len(run), block_size):
            self._blocks.append((int(keys[start]), self._spool.put(run.slice(start, block_size), on_disk=True)))

    def _sort_tables(self, tables: list[pa.Table]) -> pa.Table:
        table = pa.concat_tables(tables, promote_options="permissive")  # integers may differ in width
        keys = to_numpy(table[self._key])
        if table.num_columns == 1:
            return to_table(**{self._key: np.sort(keys) if (keys[1:] < keys[:-1]).any() else keys})
        return table.take(to_arrow(np.argsort(keys)))

    def __iter__(self) -> Iterator[pa.Table]:
        """Yield non-empty tables in key order. All rows with the same key are in the same table."""
        if not self._run_count:
            yield from self._buffer
            return
        fan_in = max(_BLOCKS_PER_RUN // 4, 2 * self._run_count)
        tables: list[pa.Table] = []
        for start in range(0, len(self._blocks), fan_in):
            tables += [self._spool.get(index) for _, index in self._blocks[start : start + fan_in]]
            if start + fan_in >= len(self._blocks):
                yield self._sort_tables(tables)
            elif (next_key := self._blocks[start + fan_in][0]) > self._blocks[start][0]:
                merged = self._sort_tables(tables)
                keys = to_numpy(merged[self._key])
                ready_count = int(keys.searchsorted(keys.dtype.type(next_key)))
                yield merged.slice(0, ready_count)
                tables = [merged.slice(ready_count)]


def decode_dictionaries(table: pa.Table) -> pa.Table:
    columns = [column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column for column in table.columns]
    return pa.Table.from_arrays(columns, table.column_names)


def sort_by_time(tables: Iterable[pa.Table], categories: Collection[str]) -> ExternalSorter:
    """The columns in `categories` are only ever hashed, so they are stored as narrow integers with equal hashes."""
    sorter = ExternalSorter(TIME)
    for table in tables:
        names = table.column_names
        columns = [to_codes(combine_chunks(table[name])) if name in categories else table[name] for name in names]
        sorter.add(decode_dictionaries(pa.Table.from_arrays(columns, names)))
    return sorter.finish()


def _concat_tables(tables: list[pa.Table]) -> pa.Table:
    if len({tuple(map(pa.types.is_dictionary, table.schema.types)) for table in tables}) > 1:
        tables = list(map(decode_dictionaries, tables))
    return pa.concat_tables(tables, promote_options="permissive")


def iter_time_chunks(tables: Iterable[pa.Table], min_rows: int) -> Iterator[pa.Table]:
    """Regroup `tables` into chunks of `min_rows` rows, each extended by the rows that share its last timestamp."""
    pending: list[pa.Table] = []
    remaining_count, last_us = min_rows, 0
    for table in tables:
        time_us, start = to_numpy(table[TIME]), 0
        while start + remaining_count <= len(time_us):
            if remaining_count:
                last_us, remaining_count = time_us[start + remaining_count - 1], 0
            stop = int(time_us.searchsorted(last_us, "right"))
            if stop == len(time_us):
                break  # the next table may start with the same timestamp
            yield _concat_tables([*pending, table.slice(start, stop - start)])
            pending, remaining_count, start = [], min_rows, stop
        pending.append(table.slice(start))
        remaining_count = max(0, remaining_count - (len(time_us) - start))
    if pending:
        yield _concat_tables(pending)
