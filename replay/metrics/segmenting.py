"""Assigns each row to one segment of each `--by` column."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from simulator.events import Batch, BoolArray, FloatArray

USER_COLUMN = "(user)"  # new in their first session of the log, and returning after it
_MAX_VALUES, _MIN_SHARE = 24, 0.005  # values beyond either limit form the segment "other"
_BIN_QUANTILES = (0.2, 0.4, 0.6, 0.8)  # the bin edges for a column of non-integer numbers
_MAX_TRACKED = 100_000  # distinct values, or sampled numbers. Values dropped beyond it are far below _MIN_SHARE.


@dataclass(frozen=True)
class _Partition:
    """A column's segments: one for each of `values`, one for missing values, and one for all others."""

    values: list[str]
    edges: FloatArray | None = None  # the bin edges, if `values` are bins

    def assign_segments(self, column: pa.Array) -> NDArray[np.int32]:
        if self.edges is not None:
            numbers = column.to_numpy(zero_copy_only=False)
            return np.where(np.isnan(numbers), len(self.values), self.edges.searchsorted(numbers, "right"))
        indices = pc.index_in(_cast_to_string(column), pa.array([*self.values, None], pa.string()))
        return indices.fill_null(len(self.values) + 1).to_numpy()


class _ValueCounter:
    """Finds a column's common values, in bounded memory."""

    def __init__(self) -> None:
        self._row_count = 0
        self._counts = pa.table({"values": pa.array([], pa.string()), "counts": pa.array([], "int64")})
        self._step, self._sample = 1, np.zeros(0)  # every `_step`-th row of a float column

    def add_values(self, column: pa.Array) -> None:
        new_counts = pa.Table.from_struct_array(_cast_to_string(column).drop_null().value_counts())
        summed = pa.concat_tables([self._counts, new_counts]).group_by("values").aggregate([("counts", "sum")])
        self._counts = summed.rename_columns({"counts_sum": "counts"}).select(self._counts.column_names)
        if len(self._counts) > _MAX_TRACKED:
            self._counts = self._sort_by_count()[: _MAX_TRACKED // 2]
        if pa.types.is_floating(column.type):
            numbers = column.to_numpy(zero_copy_only=False)
            self._sample = np.append(self._sample, numbers[-self._row_count % self._step :: self._step])
            while len(self._sample) > _MAX_TRACKED:
                self._step, self._sample = 2 * self._step, self._sample[::2]
        self._row_count += len(column)

    def build_partition(self) -> _Partition:
        sample = self._sample[np.isfinite(self._sample)]
        if len(self._counts) > _MAX_VALUES and (sample % 1).any():
            edges = np.unique([float(f"{edge:.4g}") for edge in np.quantile(sample, _BIN_QUANTILES)])
            return _Partition([f"[{low:g}, {high:g})" for low, high in pairwise([-np.inf, *edges, np.inf])], edges)
        common = self._sort_by_count().filter(pc.field("counts") >= _MIN_SHARE * self._row_count)
        return _Partition(common["values"][:_MAX_VALUES].to_pylist())

    def _sort_by_count(self) -> pa.Table:
        return self._counts.sort_by([("counts", "descending"), ("values", "ascending")])


class Segmenter:
    def __init__(self, columns: Sequence[str], read_batches: Callable[[], Iterable[Batch]], warmup_end_us: int) -> None:
        """Scan the log, unless `columns` is empty, to find the values that are common after the warm-up."""
        counters = {column: _ValueCounter() for column in columns}
        for batch in read_batches() if columns else ():
            scored_start = int(batch.time_us.searchsorted(warmup_end_us, "right"))
            for column, counter in counters.items():
                counter.add_values(batch.get_column(column)[scored_start:])
        self._partitions = {column: counter.build_partition() for column, counter in counters.items()}
        values = [(column, partition.values) for column, partition in self._partitions.items()]
        if columns:
            values.append((USER_COLUMN, ["new", "returning"]))
        self.segment_counts = [len(common) + 2 for _, common in values]
        self.labels: list[tuple[str, str, str]] = []
        for column, common in values:
            self.labels += [(column, "value", value) for value in common]
            self.labels += [(column, "missing", ""), (column, "other", "")]

    def assign_segments(self, batch: Batch, returning_mask: BoolArray) -> list[NDArray[np.int32]]:
        """Return, for each column, the segment index of each row."""
        indices = [partition.assign_segments(batch.get_column(name)) for name, partition in self._partitions.items()]
        return [*indices, np.where(batch.user, returning_mask, 2).astype(np.int32)] if indices else []


def _cast_to_string(column: pa.Array) -> pa.Array:
    """A timestamp becomes its date. A list becomes one value, so that every row is in exactly one segment."""
    if pa.types.is_list(column.type):
        return pc.if_else(pc.equal(pc.list_value_length(column), 0), None, pc.binary_join(column, ", "))
    return (column.cast(pa.date32()) if pa.types.is_timestamp(column.type) else column).cast(pa.string())
