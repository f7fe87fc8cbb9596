"""Converts decoded rows to impressions and batches, and orders the rows that have equal timestamps."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.columns.decoding import AD_TYPE, CLICK, DWELL, ID, TIME, UNKNOWN_CLICK_TIME, USER, VALUE, Decoder
from replay.logs.columns.layout import INTERNAL_PREFIX
from replay.logs.ordering.sorter import find_group_start_indices, mark_group_starts
from replay.logs.values.arrays import combine_chunks, to_arrow, to_numpy
from replay.logs.values.hashing import build_hash_lookup, combine_hashes, hash_values
from replay.logs.values.profile import hash_lists
from replay.logs.values.scalars import to_trimmed_strings
from simulator.durations import NEVER
from simulator.events import Batch, HashArray, Impressions, IntArray, Schema
from simulator.serving.encoder import CodedColumns, Encoder

ENCODED_FIELDS = ("key", "user", "cluster")  # a prepared log stores these fields of `Batch`, and the columns of `ids`


def list_encoded_columns(schema: Schema) -> list[str]:
    return [f"{INTERNAL_PREFIX}{name}" for name in (*ENCODED_FIELDS, *range(len(schema.categories)))]


def build_schema(decoder: Decoder, features: Collection[str], numeric_integers: Collection[str] = ()) -> Schema:
    """`numeric_integers` are the integer features to treat as numeric rather than categorical."""
    profiles = {name: decoder.profiles[column] for name, column in decoder.feature_columns.items() if name in features}
    numeric = tuple(name for name, profile in profiles.items() if profile.kind == "numeric" or name in numeric_integers)
    categories = tuple(name for name in profiles if name not in numeric for _ in range(profiles[name].width))
    return Schema(categories, numeric, decoder.has_dwell, decoder.has_value)


def hash_content(rows: Impressions) -> HashArray:
    """Hash the pre-impression fields. Including an outcome would make the random draws depend on the future."""
    return combine_hashes([rows.time_us, rows.user, rows.ad_type, rows.categories.sum(axis=1), *rows.numeric.T])


def hash_outcome(rows: Impressions) -> HashArray:
    return combine_hashes([rows.clicked, rows.delay_us, rows.dwell_us, rows.value])


class Chunk:
    """A decoded table in time order, whose derived views are computed lazily.

    If `has_ids` is false, there are no unique impression ids, so keys and tie order come from content hashes.
    """

    def __init__(self, table: pa.Table, decoder: Decoder, *, has_ids: bool) -> None:
        self._table, self._decoder, self._has_ids = table, decoder, has_ids
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return len(self._table)

    def _copy_column(self, column: str, fill_value: float | None = None, out: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([to_numpy(array, fill_value) for array in self._columns[column].chunks], out=out)

    def _stack_columns(self, columns: Sequence[str], dtype: type, fill_value: float | None = None) -> np.ndarray:
        transposed: np.ndarray = np.empty((len(columns), len(self)), dtype)
        for column, out in zip(columns, transposed, strict=True):
            self._copy_column(column, fill_value, out)
        return np.ascontiguousarray(transposed.T)

    def hash_column(self, column: str, salt: str) -> HashArray:
        if column not in self._columns:
            return np.zeros(len(self), np.uint64)
        return np.concatenate([hash_values(array, salt) for array in self._columns[column].chunks])

    def _encode_categories(self, schema: Schema, *, with_users: bool = True) -> CodedColumns:
        coded = CodedColumns.allocate(len(self), len(schema.categories))
        for name in dict.fromkeys(schema.categories):
            column, column_index, first_row = self._decoder.feature_columns[name], schema.categories.index(name), 0
            profile = self._decoder.profiles[column]
            if column == USER and not with_users:  # the encoder fills this column
                coded.user_column = column_index
                continue
            for array in self._columns[column].chunks:
                if profile.kind == "list":
                    for offset, hashes in enumerate(hash_lists(array, name, profile.width).T):
                        coded.fill_column(column_index + offset, first_row, hashes)
                else:
                    coded.fill_column(column_index, first_row, *build_hash_lookup(array, name))
                first_row += len(array)
        return coded

    def _build_fields(self, schema: Schema) -> dict[str, np.ndarray]:
        """Return the fields that `Impressions` and `Batch` share, except for `key` and `user`."""
        row_count, time_us, click_us = len(self), self._copy_column(TIME), self._copy_column(CLICK)
        delay_us, timed_rows = np.zeros(row_count, np.int64), np.flatnonzero(click_us < UNKNOWN_CLICK_TIME)
        delay_us[timed_rows] = np.maximum(click_us[timed_rows] - time_us[timed_rows], 0)
        value = self._copy_column(VALUE) if VALUE in self._columns else np.zeros(row_count)
        value[np.isnan(value)] = 0
        return {
            "time_us": time_us,
            "clicked": click_us != NEVER,
            "delay_us": delay_us,
            "ad_type": self.hash_column(AD_TYPE, "ad_type"),
            "dwell_us": self._copy_column(DWELL) if DWELL in self._columns else np.full(row_count, -1),
            "value": value,
            "numeric": self._stack_columns(schema.numeric, np.float32, np.nan),
        }

    def to_unsorted_impressions(self, schema: Schema, *, categories: bool = True) -> Impressions:
        """Return the rows with ties in table order, and with the hashes of their ids as keys."""
        return Impressions(
            key=self.hash_column(ID, "impression_id"),
            user=self.hash_column(USER, "user_id"),
            categories=self._encode_categories(schema).to_hashes()
            if categories
            else np.zeros((len(self), 0), np.uint64),
            **self._build_fields(schema),
        )

    @cached_property
    def _content_hashes(self) -> tuple[HashArray, HashArray]:
        rows = self.to_unsorted_impressions(build_schema(self._decoder, self._decoder.layout.features))
        return hash_content(rows), hash_outcome(rows)

    @cached_property
    def _ids(self) -> pa.Array:
        ids = combine_chunks(self._columns[ID])
        return pc.ascii_trim_whitespace(ids) if pa.types.is_string(ids.type) else ids

    @cached_property
    def _sort_indices(self) -> IntArray | None:
        """The permutation that orders rows with equal timestamps, or None if they are already in order."""
        time_us = to_numpy(self._columns[TIME])
        repeat_mask = ~mark_group_starts(time_us)
        if not repeat_mask.any():
            return None
        if not self._has_ids:
            keys = list(map(to_arrow, self._content_hashes))
        elif (repeat_mask[1:] & to_numpy(pc.greater(self._ids[:-1], self._ids[1:]))).any():
            keys = [self._ids]
        else:
            return None
        tied_rows = np.flatnonzero(repeat_mask | np.append(repeat_mask[1:], False))
        columns = [column.take(to_arrow(tied_rows)) for column in (to_arrow(time_us), *keys)]
        names = [str(index) for index in range(len(columns))]
        tie_order = pc.sort_indices(pa.RecordBatch.from_arrays(columns, names), [(name, "ascending") for name in names])
        indices = np.arange(len(time_us))
        indices[tied_rows] = tied_rows[to_numpy(tie_order)]
        return indices

    def _sort_in_place(self, *arrays: np.ndarray) -> None:
        if self._sort_indices is not None:
            moved_rows = np.flatnonzero(self._sort_indices != np.arange(len(self)))
            for array in arrays:
                array[moved_rows] = array[self._sort_indices[moved_rows]]

    def _take_sorted[T: (pa.Array, pa.Table)](self, rows: T) -> T:
        return rows if self._sort_indices is None else rows.take(to_arrow(self._sort_indices))

    def _compute_content_keys(self) -> HashArray:
        keys = self._content_hashes[0].copy()
        self._sort_in_place(keys)
        return combine_hashes([keys, np.arange(len(self)) - find_group_start_indices(keys)])

    def to_impressions(self, schema: Schema, *, categories: bool = True) -> Impressions:
        rows = self.to_unsorted_impressions(schema, categories=categories)
        self._sort_in_place(*vars(rows).values())
        return rows if self._has_ids else replace(rows, key=self._compute_content_keys())

    def encode_batch(self, schema: Schema, encoder: Encoder) -> Batch:
        coded = self._encode_categories(schema, with_users=False)
        self._sort_in_place(coded.codes.T)
        return encoder.encode(self.to_impressions(schema, categories=False), coded)

    def load_batch(self, schema: Schema, first_row: int) -> Batch:
        """Build a batch from the encoded columns of a prepared log."""
        names = list_encoded_columns(schema)
        return Batch(
            row=np.arange(first_row, first_row + len(self)),
            ids=self._stack_columns(names[len(ENCODED_FIELDS) :], np.int32),
            **{field: self._copy_column(name) for field, name in zip(ENCODED_FIELDS, names, strict=False)},
            **self._build_fields(schema),
        )

    def format_ids(self) -> pa.Array:
        ids = self._take_sorted(self._ids) if ID in self._columns else to_arrow(self._compute_content_keys())
        return ids.cast(pa.string())

    def _to_raw_array(self, column: str) -> pa.Array:
        name = self._decoder.raw_columns[column]
        array = combine_chunks(self._columns[name])
        if name == TIME:
            return array.cast(pa.timestamp("us", "UTC"))
        if name == VALUE:
            return to_arrow(to_numpy(array), ~np.isnan(to_numpy(array)))
        return to_trimmed_strings(array) if name == USER and array.type != pa.int64() else array

    def to_raw_table(self, columns: Mapping[str, str], *, in_order: bool = False) -> pa.Table:
        """Return the verbatim values of `columns`, which maps each output name to a source column."""
        table = pa.Table.from_arrays(list(map(self._to_raw_array, columns.values())), list(columns))
        return table if in_order else self._take_sorted(table)

    def to_table(self) -> pa.Table:
        return self._take_sorted(self._table)
