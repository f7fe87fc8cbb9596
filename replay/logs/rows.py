"""Iterates over a log's impressions: joined, filtered and in time order."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.columns.decoding import CLICK, TIME, USER, Decoder
from replay.logs.columns.layout import split_names
from replay.logs.options import Names, Time
from replay.logs.ordering.chunk import Chunk
from replay.logs.ordering.join import Patcher
from replay.logs.ordering.sorter import ExternalSorter, iter_time_chunks, sort_by_time
from replay.logs.ordering.statistics import LogStatistics
from replay.logs.sources.source import RawBatch
from replay.logs.values.arrays import to_numpy, to_string_array
from replay.logs.values.hashing import hash_values
from replay.logs.values.scalars import to_strings
from simulator.durations import NEVER, parse_time
from simulator.errors import InputError
from simulator.events import BoolArray, IntArray

CHUNK_ROWS = 2**16


@dataclass(frozen=True)
class RowFilter:
    values: tuple[tuple[str, list[str]], ...] = ()  # (column, allowed values)
    excluded_spans_us: tuple[tuple[int, int], ...] = ()  # half-open intervals

    def __bool__(self) -> bool:
        return bool(self.values or self.excluded_spans_us)

    @property
    def columns(self) -> list[str]:
        return [column for column, _ in self.values]

    @classmethod
    def from_time_range(cls, since: Time, until: Time) -> RowFilter:
        before = [(-NEVER, _parse_time_flag("--since", since))] if since else []
        after = [(_parse_time_flag("--until", until), NEVER)] if until else []
        return cls(excluded_spans_us=(*before, *after))

    def with_values(self, where: Mapping[str, Names], decoder: Decoder) -> RowFilter:
        columns = [decoder.layout.resolve_column(name, decoder.sources[0], " for --where") for name in where]
        return replace(self, values=(*self.values, *zip(columns, map(split_names, where.values()), strict=True)))

    def exclude_spans(self, *spans_us: tuple[int, int]) -> RowFilter:
        return replace(self, excluded_spans_us=self.excluded_spans_us + spans_us)

    def compute_mask(self, batch: RawBatch, time_us: IntArray) -> BoolArray:
        """Values are compared by hash, so 7 matches 7.0, and an empty value matches any missing value."""
        mask = np.ones(len(batch), np.bool_)
        for column, values in self.values:
            allowed_hashes = hash_values(to_string_array(values), "")
            mask &= np.isin(hash_values(batch.convert_column(column, to_strings), ""), allowed_hashes)
        for start_us, end_us in self.excluded_spans_us:
            mask &= (time_us < start_us) | (time_us >= end_us)
        return mask


def _parse_time_flag(flag: str, value: Time) -> int:
    try:
        time = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise InputError(f"{flag} {value!r} is not a time. Write it as 2025-03-04 or 2025-03-04T09:30:00Z.") from None
    return parse_time(time.replace(tzinfo=time.tzinfo or UTC).isoformat())


@dataclass(frozen=True, eq=False)
class LogRows:
    """If `in_order` is true, rows are streamed from their sources. Otherwise they are sorted on first use."""

    decoder: Decoder
    in_order: bool
    has_ids: bool  # whether each impression has a unique id
    patches: ExternalSorter | None = None  # from `ClickJoin`
    row_filter: RowFilter = field(default_factory=RowFilter)

    def with_columns(self, features: Mapping[str, str], raw: Collection[str] = ()) -> LogRows:
        if features.keys() <= self.decoder.feature_columns.keys() and set(raw) <= self.decoder.raw_columns.keys():
            return self
        return replace(self, decoder=self.decoder.with_columns(features, raw))

    def iter_unsorted_tables(self, names: Collection[str]) -> Iterator[pa.Table]:
        """Yield the deduplicated, filtered impressions in source order, with the columns TIME, CLICK and `names`."""
        decoder, patcher = self.decoder, self.patches and Patcher(self.patches)
        for source in decoder.sources:
            for batch in decoder.iter_batches(source, [*decoder.get_source_columns(names), *self.row_filter.columns]):
                events, mask = decoder.decode_events(batch), np.ones(len(batch), np.bool_)
                if patcher:
                    events, mask = patcher.apply(events)
                if self.row_filter:
                    mask &= self.row_filter.compute_mask(batch, events.time_us)
                if not mask.all():
                    batch, events = batch.filter_rows(mask), events[mask]
                if len(batch):
                    yield decoder.decode_table(batch, events, names)

    @cached_property
    def _sorted_tables(self) -> Iterable[pa.Table]:
        decoder = self.decoder
        features = [name for name in decoder.source_columns if name in decoder.feature_columns]
        categories = [name for name in features if decoder.profiles[name].kind in ("whole", "text")]
        return sort_by_time(self.iter_unsorted_tables(decoder.column_names), categories)

    def iter_tables(self, names: Collection[str] | None = None) -> Iterable[pa.Table]:
        """Return tables in time order that have at least the columns `names`; by default, all columns."""
        if not self.in_order:
            return self._sorted_tables
        return self.iter_unsorted_tables(self.decoder.column_names if names is None else names)

    def iter_chunks(self, min_rows: int = CHUNK_ROWS, names: Collection[str] | None = None) -> Iterator[Chunk]:
        for table in iter_time_chunks(self.iter_tables(names), max(min_rows, 1)):
            yield Chunk(table, self.decoder, has_ids=self.has_ids)

    def apply_filter(self, row_filter: RowFilter) -> tuple[LogRows, LogStatistics]:
        """Return the rows that match `row_filter`, and their statistics. Raises `InputError` if none match."""
        rows, statistics = replace(self, row_filter=row_filter), LogStatistics()
        for table in rows.iter_unsorted_tables([USER] if USER in self.decoder.source_columns else []):
            users = Chunk(table, self.decoder, has_ids=self.has_ids).hash_column(USER, "user_id")
            statistics.add(to_numpy(table[TIME]), to_numpy(table[CLICK]), users)
        if statistics.impressions:
            return rows, statistics
        source = self.decoder.sources[0]
        message = f"No impression in {source.label} matches --where, --since and --until."
        if row_filter.columns and (batch := next(source.iter_batches(row_filter.columns), None)):
            for name in row_filter.columns:
                message += f" Values of {name} include: {', '.join(map(str, pc.unique(batch.columns[name])[:10]))}."
        raise InputError(message)
