"""`Log`: a validated log that can be iterated any number of times."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from replay.logs.columns.decoding import AD_TYPE, DWELL, ID, USER, VALUE
from replay.logs.columns.layout import OUTCOME_ROLES
from replay.logs.feature_checks import FeatureCheck, check_features
from replay.logs.options import Names
from replay.logs.ordering.chunk import build_schema, hash_content, hash_outcome, list_encoded_columns
from replay.logs.ordering.statistics import select_times
from replay.logs.rows import CHUNK_ROWS, LogRows
from replay.logs.summary import ColumnUsage, LogSummary
from replay.logs.values.hashing import combine_hashes
from replay.notes import format_note
from simulator.delays import ClickDelay
from simulator.durations import parse_time
from simulator.errors import InputError
from simulator.events import Batch, Schema
from simulator.serving.encoder import Encoder


@dataclass(frozen=True)
class StoredEncoding:
    """What a prepared log stores to avoid encoding and hashing its rows again."""

    categories: tuple[str, ...]  # the features whose encoded ids are stored
    fingerprint: str


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """The result of `read_log`."""

    summary: LogSummary
    columns: tuple[ColumnUsage, ...]
    files: tuple[Path, ...]
    rows: LogRows
    reading_notes: tuple[str, ...] = ()  # the notes that cannot be derived from the joined rows
    validation_errors: tuple[str, ...] = ()  # these prevent a replay; only with `ask=False`
    feature_checks: dict[str, FeatureCheck] = field(default_factory=dict)  # a cache, by decoded column
    stored_encoding: StoredEncoding | None = None
    sorted_times: Iterable[pa.Table] | None = None  # of all impressions, if a scan has collected them
    _leak_checked: bool = False
    _added_features: frozenset[str] = frozenset()  # by `with_columns`
    _raw_columns: dict[str, str] = field(default_factory=dict)  # requested name to source column
    _time_by_rank: dict[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        counts = f"{self.summary.impressions:,} impressions, {self.summary.clicks:,} clicks"
        return f"<Log: {counts}, {self.summary.start} to {self.summary.end}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_without_leaks"} | {"sorted_times": None}

    @property
    def is_portable(self) -> bool:
        """Whether a pickled copy is small, and reads the same batches in another process on this machine."""
        rows = self.rows
        return rows.in_order and not rows.patches and all(source.is_portable for source in rows.decoder.layouts)

    @property
    def start_us(self) -> int:
        return parse_time(self.summary.start)

    @property
    def end_us(self) -> int:
        return parse_time(self.summary.end)

    @property
    def assumed_delay(self) -> ClickDelay | None:
        """If not None, every `delay_us` is 0, and the caller must draw delays from this distribution."""
        return ClickDelay.parse(self.summary.click_delay) if self.summary.click_delay else None

    def get_time_at_rank(self, rank: int) -> int:
        """Return the time of the impression at the zero-based `rank` in time order."""
        if not 0 <= rank < self.summary.impressions:
            raise IndexError(f"rank must be in [0, {self.summary.impressions}), got {rank}")
        if rank not in self._time_by_rank:
            tables = self.sorted_times or self.rows.iter_tables([])
            self._time_by_rank[rank] = int(select_times(tables, np.array([rank]))[0])
        return self._time_by_rank[rank]

    def _check_features(self, features: Iterable[str]) -> dict[str, FeatureCheck]:
        """VALUE is always checked along with `features`, which saves a pass."""
        names = [*features, VALUE] if self.rows.decoder.has_value else list(features)
        if unchecked := [name for name in names if name not in self.feature_checks]:
            self.feature_checks.update(check_features(self.rows, unchecked))
        return {name: self.feature_checks[name] for name in names}

    @cached_property
    def schema(self) -> Schema:
        """Covers `summary.features` and the features added by `with_columns`."""
        features, summary = {*self.summary.features, *self._added_features}, self.summary
        checks = self._check_features(sorted(features) if self._leak_checked else ())
        return replace(
            build_schema(self.rows.decoder, features, [name for name, check in checks.items() if check.is_amount]),
            value_known_before=not (VALUE in checks and checks[VALUE].leak),
            has_anonymous=0 < summary.anonymous < summary.impressions,
            user_count=summary.users,
        )

    def exclude_leaks(self) -> Log:
        """Return this log without leaking or unique features, and with integer amounts made numeric."""
        return self if self._leak_checked else self._without_leaks

    @cached_property
    def _without_leaks(self) -> Log:
        checks = self._check_features(self.summary.features)
        value_check = checks.pop(VALUE, FeatureCheck())
        excludable = {} if self.rows.decoder.layout.user_selected else checks
        excluded = {name: check.exclusion_reason for name, check in excludable.items() if check.exclusion_reason}
        features = [name for name in self.summary.features if name not in excluded]
        integers = [name for name in features if checks[name].is_amount]  # to be treated as numeric
        notes = list(self.summary.notes)
        if integers:
            notes.append(format_note("integers_read_as_numeric", names=", ".join(integers)))
        if value_check.leak:
            notes.append(format_note("value_leaks", evidence=value_check.leak))
        if not all(check.judged for check in excludable.values()):
            notes.append(format_note("leaks_not_checked"))
        numeric = [name for name in features if name in self.summary.quantities or name in integers]
        changes = {"left_out": excluded, "features": features, "quantities": numeric, "notes": notes}
        columns = tuple(
            column.model_copy(update={"read_as": "amounts (whole numbers)"}) if column.name in integers else column
            for column in self.columns
        )
        return replace(self, summary=self.summary.model_copy(update=changes), columns=columns, _leak_checked=True)

    @cached_property
    def pre_impression_columns(self) -> tuple[str, ...]:
        """The names and role aliases of all columns that are known before the ad is shown."""
        layout = self.rows.decoder.layout
        unused = {layout.get_feature_name(name): name for name in layout.unassigned}
        unused = {name: column for name, column in unused.items() if column not in layout.features.values()}
        try:
            checks = replace(self, rows=self.rows.with_columns(unused))._check_features([*layout.features, *unused])
        except InputError:  # an unused column may be unparsable, and is then classified by its name
            checks = self._check_features(layout.features)
        roles = [*OUTCOME_ROLES, "dwell"]
        if not self.schema.value_known_before:
            roles.append("value")
        outcomes = {layout.aliases.get(role) for role in roles if role in layout.roles}

        def is_leak(column: str) -> bool:
            name = layout.get_feature_name(column)
            if layout.user_selected and name in layout.features:
                return False
            return bool(checks[name].leak) if name in checks else layout.format.is_outcome(name)

        return tuple(name for name, column in layout.aliases.items() if not (column in outcomes or is_leak(column)))

    def resolve_features(self, features: Names) -> tuple[str, ...]:
        """Convert user-supplied column names to sorted names in `schema`: `UID` may become `user_id`."""
        layout, source = self.rows.decoder.layout, self.rows.decoder.sources[0]
        return tuple(sorted(set(map(layout.get_feature_name, layout.resolve_columns("--features", features, source)))))

    def with_columns(self, *, features: Names = None, raw: Iterable[str] = ()) -> Log:
        """Return this log with `features` in `schema`, even if they leak, and the columns `raw` in `Batch.raw`."""
        layout, source = self.rows.decoder.layout, self.rows.decoder.sources[0]
        added = {name: layout.aliases[name] for name in self.resolve_features(features)}
        raw_columns = self._raw_columns | {name: layout.resolve_column(name, source) for name in raw}
        rows = self.rows.with_columns(added, raw_columns.values())
        return replace(self, rows=rows, _added_features=self._added_features.union(added), _raw_columns=raw_columns)

    def filter_rows(self, values: Mapping[str, Names]) -> Log:
        """Keep the impressions that have one of `values[column]` in each column. Checks still use the whole log."""
        self._check_features([*self.summary.features, *self._added_features])
        rows, statistics = self.rows.apply_filter(self.rows.row_filter.with_values(values, self.rows.decoder))
        summary, times = self.summary.model_copy(update=statistics.to_summary_fields()), statistics.sorted_times
        return replace(self, rows=rows, summary=summary, stored_encoding=None, sorted_times=times, _time_by_rank={})

    @cached_property
    def fingerprint(self) -> str:
        """A content digest that is independent of row order, file format and the split into files."""
        return self.stored_encoding.fingerprint if self.stored_encoding else self._hash_rows(self.rows)

    def compute_fingerprint(self, features: Names) -> str:
        """Return the fingerprint that the log would have if it had been read with `features`."""
        layout = self.rows.decoder.layout
        columns = {name: layout.aliases[name] for name in self.resolve_features(features)}
        if columns == layout.features:
            return self.fingerprint
        decoder = copy(self.rows.decoder.with_columns(columns))
        decoder.layout = layout.with_features(columns.values())
        return self._hash_rows(replace(self.rows, decoder=decoder))

    def _hash_rows(self, rows: LogRows) -> str:
        schema = build_schema(rows.decoder, rows.decoder.layout.features)
        header = (schema.categories, schema.numeric, schema.has_dwell, schema.has_value, self.summary.click_times)
        digest = blake2b(repr(header).encode(), digest_size=16)
        for chunk in rows.iter_chunks():
            impressions = chunk.to_impressions(schema)
            digest.update(combine_hashes([impressions.key, hash_content(impressions), hash_outcome(impressions)]).data)
        return digest.hexdigest()

    def iter_batches(self, batch_size: int = CHUNK_ROWS) -> Iterator[Batch]:
        """Yield encoded batches of about `batch_size` rows, ordered by time, id and content.

        Rows with equal timestamps are in the same batch. Each call starts at the first row, with a new encoder.
        """
        schema, decoder = self.schema, self.rows.decoder
        is_encoded = self.stored_encoding is not None and self.stored_encoding.categories == schema.categories
        required = {DWELL, VALUE, AD_TYPE, *schema.numeric, *map(decoder.raw_columns.get, self._raw_columns.values())}
        if not is_encoded:
            required |= {ID, USER, *schema.categories}
            if not self.rows.has_ids:
                required.update(decoder.layout.features)  # keys are then derived from the content
        names = [name for name in decoder.column_names if name in required]
        if is_encoded:
            names += list_encoded_columns(schema)

        encoder, first_row = Encoder(), 0
        for chunk in self.rows.iter_chunks(batch_size, names):
            batch = chunk.load_batch(schema, first_row) if is_encoded else chunk.encode_batch(schema, encoder)
            if self._raw_columns:
                batch = replace(batch, raw=chunk.to_raw_table(self._raw_columns, in_order=is_encoded))
            yield batch
            first_row += len(batch)

    def iter_impression_ids(self) -> Iterator[pa.Array]:
        """Yield the ids as strings, in the order of `iter_batches`. A log without ids gets content hashes."""
        return (chunk.format_ids() for chunk in self.rows.iter_chunks(names=[ID] if self.rows.has_ids else None))
