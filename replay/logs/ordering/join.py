"""Joins each impression to its first click and detects duplicates, by sorting a few narrow columns by id."""

import re
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.columns.decoding import UNKNOWN_CLICK_TIME, Decoder, Events
from replay.logs.ordering.chunk import Chunk, build_schema, hash_content
from replay.logs.ordering.sorter import ExternalSorter, find_group_start_indices, mark_group_starts
from replay.logs.ordering.statistics import LogStatistics, iter_events
from replay.logs.sources.source import RawBatch, Source
from replay.logs.values.arrays import to_numpy, to_table
from simulator.durations import HOUR, NEVER
from simulator.events import BoolArray, Columns, FloatArray, HashArray, IntArray

_DROPPED = -NEVER  # as a patch's `click_us`, marks a duplicate
# Columns that describe how an impression was logged, and so may differ between its duplicates.
_LOGGING_METADATA = re.compile(
    r"ingest|receiv|insert|load|updat|offset|partition|batch|file|attempt|retr|latency|shard|uuid|"
    r"(^|_)(at|ts|dt|time|timestamp|date|server|host|seq|status|stage)$"
)


@dataclass(frozen=True)
class _JoinRows(Columns):
    """Impression and click rows. `signature` and `content` are 0 unless several impressions share the key."""

    key: HashArray
    signature: HashArray  # equal for duplicates of one impression
    content: HashArray  # breaks ties between duplicates with equal timestamps
    row: IntArray  # the index in the log; -1 for a click
    time_us: IntArray
    user: HashArray
    click_us: IntArray
    dwell_us: IntArray
    value: FloatArray


class ClickJoin:
    """Produces `patches`, which are sorted by row index so that the log's wide columns need no reordering.

    Rows that share an id are duplicates only if they also have the same user and descriptive columns.
    """

    def __init__(self, decoder: Decoder, duplicate_keys: HashArray) -> None:
        self.statistics = LogStatistics()
        self.duplicate_impressions = self.repeat_clicks = self.orphan_clicks = 0  # named as in `DataQualityCounts`
        self.distant_duplicate_count = 0  # duplicates over an hour after the original
        self.shared_id_count = 0  # impressions that have the id of a different impression
        self.ambiguous_click_count = 0  # click rows that have such an id
        self.has_values_from_clicks = False
        self.patches, key_sorter = ExternalSorter("row"), ExternalSorter("key")
        for table in _iter_join_tables(decoder, duplicate_keys):
            key_sorter.add(table)
        for table in key_sorter.finish():
            columns: dict[str, np.ndarray] = dict.fromkeys(("signature", "content"), np.zeros(len(table), np.uint64))
            self._join_block(_JoinRows(**columns | {name: to_numpy(table[name]) for name in table.column_names}))
        self.patches.finish()

    def _sort_shared_keys(self, rows: _JoinRows) -> _JoinRows:
        """Group each key's rows by signature, earliest first. Clicks are assigned to the key's first impression."""
        group = mark_group_starts(rows.key).cumsum()
        indices = np.flatnonzero(np.isin(group, group[rows.signature != 0]))
        shared, order, signatures = rows[indices], np.arange(len(rows)), rows.signature.copy()
        sort_keys = (shared.value, shared.content, shared.user, shared.time_us, shared.row < 0, shared.key)
        order[indices] = indices[np.lexsort(sort_keys)]
        shared = rows[order[indices]]
        first, is_click = find_group_start_indices(shared.key), shared.row < 0
        assigned = np.where(is_click, shared.signature[first], shared.signature)
        self.ambiguous_click_count += int((is_click & np.isin(first, first[assigned != assigned[first]])).sum())
        signature_order = np.lexsort((assigned, shared.key))
        order[indices], signatures[indices] = order[indices][signature_order], assigned[signature_order]
        return replace(rows[order], signature=signatures)

    def _join_block(self, rows: _JoinRows) -> None:
        """`rows` must be sorted by key. A group is one impression, with its duplicates and its clicks."""
        rows = self._sort_shared_keys(rows) if rows.signature.any() else rows
        key_start_mask = mark_group_starts(rows.key)
        start_mask = key_start_mask | mark_group_starts(rows.signature)
        starts, group = np.flatnonzero(start_mask), start_mask.cumsum() - 1
        is_impression, index, click_us = rows.row >= 0, np.arange(len(rows)), rows.click_us

        original = np.minimum.reduceat(np.where(is_impression, index, NEVER), starts)
        has_impression, is_original = original != NEVER, index == original[group]
        first_click_us = np.minimum.reduceat(click_us, starts)
        clicked = has_impression & (first_click_us != NEVER)
        is_first_click = (click_us == first_click_us[group]) & (click_us != NEVER)
        click_dwell_us = np.maximum.reduceat(np.where(is_first_click, rows.dwell_us, -1), starts)
        click_value = np.fmax.reduceat(np.where(is_first_click & ~is_impression, rows.value, np.nan), starts)

        # A label counts as a click only if the group has no click with a timestamp.
        click_mask = (click_us < UNKNOWN_CLICK_TIME) | ((click_us == UNKNOWN_CLICK_TIME) & is_first_click)
        self.orphan_clicks += int((click_mask & ~has_impression[group]).sum())
        self.repeat_clicks += int((click_mask & has_impression[group]).sum() - clicked.sum())
        duplicates = np.flatnonzero(is_impression & ~is_original)
        self.duplicate_impressions += len(duplicates)
        lag_us = rows.time_us[duplicates] - rows.time_us[original[group[duplicates]]]
        self.distant_duplicate_count += int((lag_us > HOUR).sum())
        self.shared_id_count += int(start_mask.sum() - key_start_mask.sum())
        self.statistics.add(rows.time_us[is_original], first_click_us[has_impression], rows.user[is_original])

        has_joined_click = clicked & (np.diff(starts, append=len(rows)) > 1)
        patched = np.flatnonzero(is_impression & (~is_original | has_joined_click[group]))
        groups, lacks_value = group[patched], np.isnan(rows.value[patched])
        self.has_values_from_clicks |= bool((lacks_value & ~np.isnan(click_value[groups])).any())
        patches = to_table(
            row=rows.row[patched],
            click_us=np.where(is_original[patched], first_click_us[groups], _DROPPED),
            dwell_us=np.where(click_dwell_us[groups] >= 0, click_dwell_us[groups], rows.dwell_us[patched]),
            value=np.where(lacks_value, click_value[groups], rows.value[patched]),
        )
        self.patches.add(patches)


def _iter_join_tables(decoder: Decoder, duplicate_keys: HashArray) -> Iterator[pa.Table]:
    """Yield the fields of `_JoinRows` for the log's rows, and then for its click files."""
    hasher, first_row = _ImpressionHasher(decoder) if len(duplicate_keys) else None, 0

    def list_extra_columns(source: Source) -> list[str]:
        hashed_columns = hasher.columns if hasher and source not in decoder.click_layouts else []
        return decoder.layouts[source].get_columns("dwell", "value") + hashed_columns

    for batch, events, keys, users in iter_events(decoder, list_extra_columns):
        row = np.where(events.is_click, -1, np.arange(first_row, first_row + len(batch)))
        columns = {name: getattr(events, name) for name in ("time_us", "click_us", "dwell_us", "value")}
        if hasher:
            columns["signature"], columns["content"] = hashes = np.zeros((2, len(batch)), np.uint64)
            mask = (duplicate_keys.take(duplicate_keys.searchsorted(keys), mode="clip") == keys) & ~events.is_click
            if mask.any():
                hashes[:, mask] = hasher.hash_rows(batch.filter_rows(mask), events[mask])
        yield to_table(key=keys, row=row, user=users, **columns)
        first_row += len(batch)


class _ImpressionHasher:
    """Hashes the columns that distinguish impressions with equal ids. The ids of a public format are trusted."""

    def __init__(self, decoder: Decoder) -> None:
        layout, self._trusts_ids = decoder.layout, bool(decoder.layout.format.signature_columns)
        columns = [] if self._trusts_ids else list(layout.unassigned)
        columns = [name for name in columns if not (_LOGGING_METADATA.search(name) or layout.format.is_outcome(name))]
        sample = next(batch for source in decoder.sources for batch in source.iter_batches(columns))
        descriptive = {layout.get_feature_name(name): name for name in columns if _is_descriptive(sample.columns[name])}
        self._decoder = decoder.with_columns(descriptive)
        self._schemas = build_schema(self._decoder, descriptive), build_schema(self._decoder, layout.features)
        self.columns = self._decoder.get_source_columns(self._decoder.source_columns)

    def hash_rows(self, batch: RawBatch, events: Events) -> tuple[HashArray, HashArray]:
        """Return the fields `signature` and `content` of `_JoinRows`."""
        table = self._decoder.decode_table(batch, events, self._decoder.source_columns)
        descriptive, complete = map(Chunk(table, self._decoder, has_ids=True).to_unsorted_impressions, self._schemas)
        if self._trusts_ids:
            return np.ones(len(batch), np.uint64), hash_content(complete)
        return hash_content(replace(descriptive, time_us=np.zeros_like(events.time_us))), hash_content(complete)


def _is_descriptive(sample: pa.Array) -> bool:
    """A column with a unique value in nearly every row, such as a message id, does not describe the ad."""
    if pa.types.is_nested(sample.type):
        return False
    return sample.null_count == len(sample) or len(sample) < 50 or len(pc.unique(sample)) < 0.98 * len(sample)


class Patcher:
    """Applies the patches of a `ClickJoin` during one pass over the log."""

    def __init__(self, patches: ExternalSorter) -> None:
        self._patches = iter(patches)
        self._pending = next(self._patches, None)
        self._row_count = 0

    def apply(self, events: Events) -> tuple[Events, BoolArray]:
        """Patch the log's next `events`. Also returns a mask of the impressions that are not duplicates."""
        first_row, self._row_count = self._row_count, self._row_count + len(events)
        columns = {name: getattr(events, name).copy() for name in ("click_us", "dwell_us", "value")}
        while self._pending is not None:
            rows = to_numpy(self._pending["row"])
            patch_count = int(rows.searchsorted(self._row_count))
            for name, column in columns.items():
                column[rows[:patch_count] - first_row] = to_numpy(self._pending[name])[:patch_count]
            if patch_count < len(rows):
                self._pending = self._pending.slice(patch_count)
                break
            self._pending = next(self._patches, None)
        return replace(events, **columns), ~events.is_click & (columns["click_us"] != _DROPPED)
