"""The first pass over a log, and its counts of impressions, users and clicks, which the checks and the summary use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from replay.logs.columns.decoding import TIME, UNKNOWN_CLICK_TIME, USER, Decoder, Events
from replay.logs.ordering.sorter import ExternalSorter, mark_group_starts
from replay.logs.sources.source import RawBatch, Source
from replay.logs.threads import map_in_threads
from replay.logs.values.arrays import to_arrow, to_numpy, to_table
from replay.logs.values.hashing import to_codes
from replay.logs.values.scalars import validate_id_precision
from simulator.durations import NEVER, format_time
from simulator.errors import InputError
from simulator.events import HashArray, IntArray, ensure_capacity
from simulator.serving.encoder import MAX_USERS, Vocabulary

_MAX_QUANTILES = 2**16
_MAX_CACHED_ROWS = 2**23


class LogStatistics:
    """Impressions may be added in any order, but all must be added before a statistic is read."""

    def __init__(self) -> None:
        self.impressions = self.clicks = self.early_clicks = self.untimed_clicks = 0
        self._time_sorter = ExternalSorter(TIME)
        self._click_pairs: list[IntArray] = []
        self._users, self._user_row_counts = Vocabulary(MAX_USERS), np.zeros(1, np.int64)  # user 0 is anonymous

    def add(self, time_us: IntArray, click_us: IntArray, users: HashArray) -> None:
        clicked_rows = np.flatnonzero(click_us != NEVER)
        self._click_pairs.append(pairs := np.stack([time_us[clicked_rows], click_us[clicked_rows]]))
        self.impressions += len(time_us)
        self.clicks += len(clicked_rows)
        self.early_clicks += int(np.count_nonzero(pairs[1] < pairs[0]))
        self.untimed_clicks += int(np.count_nonzero(pairs[1] == UNKNOWN_CLICK_TIME))
        self._time_sorter.add(to_table(TIME=time_us))
        user_indices = self._encode_users(users)
        np.add.at(self._user_row_counts, user_indices, 1)

    def _encode_users(self, users: HashArray) -> np.ndarray:
        """May reallocate `_user_row_counts`, so call it before reading that attribute."""
        user_indices = self._users.assign_ids(users[:, None]).ravel()
        self._user_row_counts = ensure_capacity(self._user_row_counts, len(self._users) + 1)
        return user_indices

    @property
    def user_count(self) -> int:
        return int(np.count_nonzero(self._user_row_counts[1:]))

    def to_summary_fields(self) -> dict[str, Any]:
        """Return the fields of `LogSummary` that depend only on these statistics."""
        counts = {"impressions": self.impressions, "clicks": self.clicks, "users": self.user_count}
        start, end = map(format_time, self.quantiles_us[[0, -1]])
        return counts | {"anonymous": int(self._user_row_counts[0]), "start": start, "end": end}

    def count_impressions(self, users: HashArray) -> IntArray:
        user_indices = self._encode_users(users)
        return self._user_row_counts[user_indices]

    def find_top_user(self, excluded: HashArray) -> tuple[int, HashArray]:
        """Return the highest impression count of a user not in `excluded`, and that user's hash if there is one."""
        user_indices = self._encode_users(excluded)
        row_counts = self._user_row_counts.copy()
        row_counts[0] = row_counts[user_indices] = 0
        return int(row_counts.max()), self._users.get_hash(int(row_counts.argmax()))

    def anonymize(self, users: HashArray) -> None:
        """Count the impressions of `users` as anonymous."""
        user_indices = np.setdiff1d(self._encode_users(users), [0])
        self._user_row_counts[0] += self._user_row_counts[user_indices].sum()
        self._user_row_counts[user_indices] = 0

    @cached_property
    def click_pairs_us(self) -> IntArray:
        """Shape (2, clicks): the impression time and the click time of each clicked impression."""
        self._click_pairs = [np.concatenate(self._click_pairs, axis=1)]
        return self._click_pairs[0]

    @cached_property
    def sorted_times(self) -> ExternalSorter:
        return self._time_sorter.finish()

    @cached_property
    def quantiles_us(self) -> IntArray:
        """The impression times at evenly spaced ranks, including the first and the last."""
        ranks = np.linspace(0, self.impressions - 1, min(self.impressions, _MAX_QUANTILES)).round().astype(np.int64)
        return select_times(self.sorted_times, ranks)

    @cached_property
    def resolution_us(self) -> int:
        """The clock resolution, if it is so coarse that most impressions share a timestamp; otherwise 0."""
        steps = np.diff(self.quantiles_us)
        steps = steps[steps > 0]
        return int(np.gcd.reduce(steps)) if len(self.quantiles_us) >= max(20, 2 * len(steps) + 1) else 0


def select_times(sorted_tables: Iterable[pa.Table], ranks: IntArray) -> IntArray:
    """Return the times at `ranks`, which must be ascending. Stops reading `sorted_tables` at the last rank."""
    selected = []
    for table in sorted_tables:
        count = int(ranks.searchsorted(len(table)))
        selected.append(to_numpy(table[TIME])[ranks[:count]])
        if not len(ranks := ranks[count:] - len(table)):
            break
    return np.concatenate(selected)


def iter_events(
    decoder: Decoder, list_extra_columns: Callable[[Source], list[str]], other_events: Counter[str] | None = None
) -> Iterator[tuple[RawBatch, Events, HashArray, HashArray]]:
    """Yield each batch with its events, join keys and user hashes. Text user ids are added to the batch as codes."""

    def decode_batch(batch: RawBatch) -> tuple[RawBatch, Events, HashArray, HashArray]:
        events, user_column = decoder.decode_events(batch), decoder.source_columns.get(USER)
        keys = decoder.compute_join_keys(batch, events.is_click) if has_ids else np.zeros(0, np.uint64)
        if user_column in batch.columns and batch.source not in decoder.click_layouts:
            batch.convert_column(user_column, validate_id_precision)
            if decoder.profiles[USER].kind == "text":
                batch.columns[USER] = to_codes(decoder.decode_column(batch, USER)).cast(pa.int64())
        return batch, events, keys, decoder.hash_users(batch)

    has_ids = bool(decoder.layout.id_columns)
    batches = (
        batch
        for source, layout in decoder.layouts.items()
        for batch in decoder.iter_batches(source, [USER, *layout.id_columns, *list_extra_columns(source)], other_events)
    )
    return map_in_threads(decode_batch, batches)


class InitialScan:
    """The first pass, which reads and validates only the role columns.

    If `needs_join` is true, `statistics` still includes duplicates and excludes clicks that are separate rows.
    """

    def __init__(self, decoder: Decoder) -> None:
        def list_unvalidated_columns(source: Source) -> list[str]:
            columns = decoder.layouts[source].get_columns("dwell", "value")
            return [column for column in columns if source.types.get(column) != pa.float64()]

        self.statistics, self.in_order, self.click_row_count = LogStatistics(), True, 0
        self.other_events: Counter[str] = Counter()
        key_sorter, latest_us = ExternalSorter("key"), -NEVER
        cache: dict[tuple[Source, str], list[pa.Array]] = defaultdict(list)
        for batch, events, keys, users in iter_events(decoder, list_unvalidated_columns, self.other_events):
            if self.statistics.impressions + self.click_row_count < _MAX_CACHED_ROWS:
                cache[batch.source, TIME].append(to_arrow(events.time_us))
                if USER in batch.columns:
                    cache[batch.source, USER].append(batch.columns[USER])
            else:
                cache.clear()
            if (is_click := events.is_click).any():
                self.click_row_count += int(is_click.sum())
                keys, users, events = keys[~is_click[: len(keys)]], users[~is_click], events[~is_click]
            if len(time_us := events.time_us):
                self.in_order &= bool(time_us[0] >= latest_us and (time_us[1:] >= time_us[:-1]).all())
                latest_us = time_us[-1]
                self.statistics.add(time_us, events.click_us, users)
                key_sorter.add(to_table(key=keys))
        self._validate_not_empty(decoder)
        if not self.other_events:  # skipped rows would misalign the cache with its source
            for (source, name), arrays in cache.items():
                source.cached_columns = {**source.cached_columns, name: pa.chunked_array(arrays)}
        sorted_keys = (to_numpy(table["key"]) for table in key_sorter.finish())
        duplicate_keys = [block[~mark_group_starts(block)] for block in sorted_keys]
        self.duplicate_keys = np.concatenate([np.zeros(0, np.uint64), *duplicate_keys])  # sorted
        self.needs_join = bool(decoder.layout.id_columns and (self.click_row_count or len(self.duplicate_keys)))

    def _validate_not_empty(self, decoder: Decoder) -> None:
        labels = ", ".join(source.label for source in decoder.sources[:3])
        if self.other_events and not (self.statistics.impressions and (self.click_row_count or self.statistics.clicks)):
            counts = ", ".join(f"{name} ({count:,})" for name, count in self.other_events.most_common(10))
            raise InputError(
                f"No event in {labels} is {'a click' if self.statistics.impressions else 'an impression'}. "
                f"Its other events are: {counts}.\nSpecify the event names with --events impression=NAME,click=NAME"
            )
        if not self.statistics.impressions:
            raise InputError(f"There are no impressions in {labels}.")
