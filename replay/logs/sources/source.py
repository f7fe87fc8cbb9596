"""The `Source` interface, and the sources that are backed by a spool or an in-memory table."""

import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from replay.logs.columns.formats import normalize_name
from replay.logs.values.arrays import ValueParseError, combine_chunks, to_arrow, to_string_array
from simulator.errors import InputError
from simulator.events import BoolArray, IntArray

BATCH_ROWS = 2**16
MAX_COLUMNS = 2000
# Metadata keys of a prepared log. The input file names are separated by slashes.
PREPARED_KEY, INPUT_FILES_KEY = b"adreplay", b"adreplay.made_from"
MEMORY_BYTES = 2**27
_MIN_MAPPED_BYTES = 2**21  # each mmap holds a file descriptor, so the many small tables of a merge are copied


def _close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, close() repeats the error of the failed write
        file.close()


class Spool:
    """Stores tables in memory up to `MEMORY_BYTES`, then in an unnamed temporary file, which no crash leaves behind."""

    def __init__(self) -> None:
        self._entries: list[pa.Table | tuple[int, int]] = []
        self._total_bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = Lock()

    def put(self, table: pa.Table, *, on_disk: bool = False) -> int:
        with self._lock:
            self._total_bytes += table.get_total_buffer_size()
            self._entries.append(self._write(table) if on_disk or self._total_bytes > MEMORY_BYTES else table)
            return len(self._entries) - 1

    def _write(self, table: pa.Table) -> tuple[int, int]:
        try:
            if self._file is None:
                self._file = TemporaryFile(prefix="adreplay-")  # noqa: SIM115
                weakref.finalize(self, _close_quietly, self._file)
            start = self._file.tell()
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot write a temporary file in {gettempdir()}: {error.strerror or error}. "
                "Free disk space there, or set TMPDIR to another directory."
            ) from error
        return start, self._file.tell()

    def get(self, index: int) -> pa.Table:
        entry = self._entries[index]
        if isinstance(entry, pa.Table):
            return entry
        assert self._file is not None
        start, stop = entry
        padding = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._file.fileno(), stop - start + padding, offset=start - padding, access=mmap.ACCESS_READ)
        data = memoryview(mapped)[padding:] if stop - start >= _MIN_MAPPED_BYTES else mapped[padding:]
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def truncate_text(text: object, max_length: int = 60) -> str:
    return str(text) if len(str(text)) <= max_length else f"{str(text)[:max_length]}..."


def normalize_column_names(label: str, raw_names: Sequence[object]) -> list[str]:
    """Normalize and validate `raw_names`. An unnamed column, such as a saved index, gets "" and is never read."""
    if len(raw_names) > MAX_COLUMNS:
        raise InputError(f"{label} has {len(raw_names):,} columns, more than the limit of {MAX_COLUMNS:,}.")
    names = [normalize_name(name) for name in raw_names]
    names = ["" if name.startswith(("unnamed:_", "__index_level_")) else name for name in names]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f"{label} has {count} columns named {name!r}, ignoring case. Rename or remove one.")
    return names


def flatten_structs(table: pa.Table) -> pa.Table:
    """Replace each struct column with one column per field, such as `device.os`."""
    while any(pa.types.is_struct(data_type) for data_type in table.schema.types):
        table = table.flatten()
    return table


def normalize_table(label: str, table: pa.Table) -> pa.Table:
    table = flatten_structs(table)
    return table.rename_columns(normalize_column_names(label, table.column_names))


class DerivedColumn(NamedTuple):
    """A column that is computed from other columns."""

    columns: tuple[str, ...]
    compute: Callable[..., pa.Array]  # called as compute(batch, *columns)


class Source:
    """One input file or table. `types` maps normalized column names to types, or to None if batches may differ."""

    label: str
    types: dict[str, pa.DataType | None]
    partition: Mapping[str, str | None] = {}  # Hive partition values from its path, as in country=NZ/
    derived: Mapping[str, DerivedColumn] = {}
    cached_columns: Mapping[str, pa.ChunkedArray] = {}  # full columns that an earlier pass decoded
    metadata: Mapping[bytes, bytes] = {}
    verbatim_columns: Collection[str] = ()  # columns whose commas are not numeric separators
    is_sparse = False  # whether an all-null column may be absent
    is_portable = False  # whether a pickled copy is small, and can read the same rows

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.types, *self.partition, *self.derived]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cached_columns": {}}

    def add_derived_column(self, name: str, column: DerivedColumn) -> None:
        self.derived = {**self.derived, name: column}

    def iter_tables(self, names: list[str]) -> Iterator[pa.Table]:
        """Yield the rows in order. Each table has at least those of the columns `names` that are not all null."""
        raise NotImplementedError

    def format_location(self, row_index: int) -> str:
        return f"row {row_index + 1:,}"

    def iter_batches(self, names: Sequence[str]) -> Iterator[RawBatch]:
        derived = {name: self.derived[name] for name in names if name in self.derived}
        offset, names = 0, list(dict.fromkeys(chain(names, *(column.columns for column in derived.values()))))
        for table in self.iter_tables([name for name in names if name in self.types]):
            stored = dict(zip(table.column_names, table.columns, strict=True))
            for name in self.cached_columns.keys() & names:
                stored[name] = self.cached_columns[name].slice(offset, len(table))
            if len(table):
                columns = {name: self._get_column(stored, name, len(table)) for name in names}
                batch = RawBatch(self, np.arange(offset, offset + len(table)), columns)
                columns |= {name: column.compute(batch, *column.columns) for name, column in derived.items()}
                yield batch
            offset += len(table)

    def _get_column(self, stored: Mapping[str, pa.ChunkedArray], name: str, row_count: int) -> pa.Array:
        """Return column `name` from `stored`, or else filled with its partition value or with nulls."""
        if name in stored:
            return combine_chunks(stored[name])
        value = self.partition.get(name)
        return pa.nulls(row_count) if value is None else pa.repeat(to_string_array([value])[0], row_count)


@dataclass(frozen=True)
class RawBatch:
    """Unparsed rows of `source`, with their row indices for error messages."""

    source: Source
    row_indices: IntArray
    columns: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.row_indices)

    def filter_rows(self, mask: BoolArray) -> RawBatch:
        arrow_mask = to_arrow(mask)
        columns = {name: array.filter(arrow_mask) for name, array in self.columns.items()}
        return RawBatch(self.source, self.row_indices[mask], columns)

    def convert_column[T](self, name: str, convert: Callable[[pa.Array], T], hint: str = "") -> T:
        """Apply `convert` to column `name`. A `ValueParseError` becomes an `InputError` with the value's location."""
        try:
            return convert(self.columns[name])
        except ValueParseError as error:
            raise self.build_error(name, error.index, f"{error.cause} {hint}".strip()) from None

    def build_error(self, name: str, index: int, cause: str) -> InputError:
        cell = self.columns[name][index]
        try:
            value = cell.as_py()
        except ValueError, OverflowError:  # a timestamp outside the range of datetime
            value = cell.value
        value_text = "an empty value" if value in (None, "") else repr(truncate_text(value))
        location = self.source.format_location(int(self.row_indices[index]))
        return InputError(f"{self.source.label}, {location}, column {name}: {value_text} {cause}")


class SpooledSource(Source):
    """A source that is parsed once. Its tables are stored in `spool`, and every pass reads them from there."""

    def __init__(self, label: str, spool: Spool, batches: Iterable[pa.RecordBatch] = ()) -> None:
        self.label, self.types, self._spool = label, {}, spool
        self._spool_indices: list[int] = []
        for batch in batches:
            table = normalize_table(label, pa.Table.from_batches([batch]))
            self.types = {field.name: field.type for field in table.schema if field.name}
            self._spool_indices.append(spool.put(table))

    def iter_tables(self, names: list[str]) -> Iterator[pa.Table]:
        return map(self._spool.get, self._spool_indices)


class InMemorySource(Source):
    """A pandas DataFrame or a pyarrow Table."""

    def __init__(self, frame: Any, label: str) -> None:
        self.label = label
        self._table = normalize_table(label, frame if isinstance(frame, pa.Table) else _convert_dataframe(frame))
        self.types = {field.name: field.type for field in self._table.schema if field.name}

    def iter_tables(self, names: list[str]) -> Iterator[pa.Table]:
        table = self._table.select(names or list(self.types)[:1])  # a table with no columns has length 0
        return (table.slice(start, BATCH_ROWS) for start in range(0, len(self._table), BATCH_ROWS))


def _convert_dataframe(frame: Any) -> pa.Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    arrays = []
    for column in [*(frame.index.get_level_values(name) for name in levels), *(column for _, column in frame.items())]:
        try:
            # Copy, because later passes read the log again and the caller may have modified `frame`.
            arrays.append(pa.array(column.copy(), from_pandas=True))
        except pa.ArrowException, OverflowError, TypeError:  # mixed types, or integers beyond 64 bits
            arrays.append(pa.array(column.astype("string"), from_pandas=True))
    return pa.Table.from_arrays(arrays, [str(name) for name in (*levels, *frame.columns)])
