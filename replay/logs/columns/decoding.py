"""Decodes a source's raw columns into typed, validated columns that have the same names for every input format."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.columns.layout import INTERNAL_PREFIX, ColumnLayout, concat_id
from replay.logs.sources.source import RawBatch, Source
from replay.logs.threads import map_in_threads
from replay.logs.values.arrays import ValueParseError, keep_where, require_all, to_arrow, to_numpy, to_string_array
from replay.logs.values.hashing import hash_values
from replay.logs.values.profile import ColumnKind, ColumnProfile
from replay.logs.values.scalars import map_values, parse_floats, parse_labels, to_trimmed_strings, validate_id_precision
from replay.logs.values.times import TimeParser, infer_day_first, infer_time_parser, mask_sentinel_times
from simulator.durations import DAY, MAX_DURATION, MINUTE, NEVER
from simulator.events import BoolArray, Columns, FloatArray, HashArray, IntArray

# The role columns of a decoded table. Feature names are normalized to lower case, so they cannot collide with these.
TIME, CLICK, ID, USER, AD_TYPE, DWELL, VALUE = "TIME", "CLICK", "ID", "USER", "AD_TYPE", "DWELL", "VALUE"
UNKNOWN_CLICK_TIME = NEVER - 1  # marks a click that has a label but no timestamp
_ID_ROLES = {USER: "user_id", AD_TYPE: "ad_type"}
_RAW_ROLES = {TIME: "timestamp", USER: "user_id", VALUE: "value"}  # their decoded columns also serve as raw columns
_CACHEABLE_ROLES = {TIME: "timestamp", USER: "user_id"}  # by key in `Source.cached_columns`
_OTHER_EVENT, _MISSING_EVENT = 2, 3
_IGNORE_HINT = "To ignore this column, pass --column {}= with no name."


@dataclass(frozen=True)
class Events(Columns):
    """Impression and click rows, before the join."""

    is_click: BoolArray
    time_us: IntArray
    click_us: IntArray  # NEVER if the row has no click
    dwell_us: IntArray  # -1 if unknown
    value: FloatArray  # NaN if unknown


class Decoder:
    """Infers each column's type and each file's time format once, and then decodes any raw batch.

    The decoded columns in `known_profiles` are not scanned.
    """

    def __init__(
        self,
        layout: ColumnLayout,
        sources: Sequence[Source],
        click_layouts: dict[Source, ColumnLayout],
        time_format: str | None = None,
        click_offset_us: int = 0,
        known_profiles: Mapping[str, ColumnProfile] = {},
    ) -> None:
        self.layout, self.sources, self.click_layouts = layout, sources, click_layouts
        self.layouts = dict.fromkeys(sources, layout) | click_layouts
        self.has_dwell = any("dwell" in source_layout.roles for source_layout in self.layouts.values())
        self.has_value = any("value" in source_layout.roles for source_layout in self.layouts.values())
        self.time_parsers = _TimeColumns(self.layouts).infer_parsers(time_format)
        self._click_offset_us = click_offset_us
        self.anonymous_user_hashes = np.zeros(0, np.uint64)
        self.uses_click_times = True

        self.source_columns = {name: layout.roles[role] for name, role in _ID_ROLES.items() if role in layout.roles}
        self.profiles = {name: ColumnProfile(is_id=True) for name in self.source_columns}
        self.profiles[ID] = ColumnProfile("text" if len(layout.id_columns) > 1 else None, is_id=True)
        self.profiles |= known_profiles
        self.feature_columns: dict[str, str] = {}  # feature name to decoded column
        self.raw_columns: dict[str, str] = {}  # source column to the decoded column that has its verbatim values
        self._add_columns(layout.features, (), set(known_profiles))

    def with_columns(self, features: Mapping[str, str], raw: Iterable[str] = ()) -> Decoder:
        """Return a copy that also decodes `features`, and the `raw` source columns verbatim."""
        clone = copy(self)
        clone.source_columns, clone.raw_columns = dict(self.source_columns), dict(self.raw_columns)
        clone.profiles = dict(self.profiles)
        clone._add_columns(features, raw, set(self.profiles))
        return clone

    def _add_columns(self, features: Mapping[str, str], raw: Iterable[str], profiled: set[str]) -> None:
        layout = self.layout
        added = {name: USER if column == layout.roles.get("user_id") else name for name, column in features.items()}
        self.feature_columns = dict(sorted((self.feature_columns | added).items()))
        for name, column in features.items():
            if added[name] != USER:
                self.source_columns[name] = column
                kind: ColumnKind | None = "list" if name in layout.lists else None
                if name in layout.numeric:
                    kind = "numeric"
                self.profiles.setdefault(name, ColumnProfile(kind, is_id=name in layout.categorical))
        role_columns = {layout.roles.get(role): name for name, role in _RAW_ROLES.items()}
        for column in raw:
            self.raw_columns[column] = name = role_columns.get(column, f"RAW {column}")
            if column not in role_columns:
                self.source_columns[name] = column
                kind = "list" if layout.get_feature_name(column) in layout.lists else None
                self.profiles.setdefault(name, ColumnProfile(kind, is_id=column in layout.id_columns, is_verbatim=True))
        # The first batch identifies most text columns, which the full scan can then skip.
        self._profile_columns(self.sources[0], profiled, max_batches=1)
        for source in self.layouts:
            self._profile_columns(source, profiled)

    def _profile_columns(self, source: Source, profiled: set[str], max_batches: int | None = None) -> None:
        columns = {} if source in self.click_layouts else dict(self.source_columns)
        if len(id_columns := self.layouts[source].id_columns) == 1:
            columns[ID] = id_columns[0]

        def needs_scan(name: str) -> bool:
            return name not in profiled and self.profiles[name].needs_scan(source.types.get(columns[name]))

        def update_profiles(batch: RawBatch) -> None:
            for name, column in pending.items():
                if self.profiles[name].needs_scan(batch.columns[column].type):
                    batch.convert_column(column, self.profiles[name].update)

        if pending := {name: column for name, column in columns.items() if needs_scan(name)}:
            for _ in map_in_threads(update_profiles, islice(source.iter_batches(list(pending.values())), max_batches)):
                if not any(map(needs_scan, pending)):
                    break

    def iter_batches(
        self, source: Source, columns: Iterable[str], other_events: Counter[str] | None = None
    ) -> Iterator[RawBatch]:
        """Yield impression and click rows with their time columns and `columns`. Count the rest in `other_events`."""
        layout = self.layouts[source]
        names = [TIME, *layout.get_columns("click_time", "delay", "clicked", "event"), *columns]
        cached = set(source.cached_columns)
        if USER in self.raw_columns.values():  # user ids are cached as hash codes, which cannot supply raw values
            cached.discard(USER)
        uncached = {name: layout.roles.get(role) for name, role in _CACHEABLE_ROLES.items() if name not in cached}
        for batch in source.iter_batches([column for name in names if (column := uncached.get(name, name))]):
            if "event" in layout.roles and (other_mask := self._decode_event_codes(batch) == _OTHER_EVENT).any():
                if other_events is not None:
                    event_names = to_trimmed_strings(batch.filter_rows(other_mask).columns[layout.roles["event"]])
                    for entry in pc.value_counts(event_names).to_pylist():
                        other_events[entry["values"]] += entry["counts"]
                batch = batch.filter_rows(~other_mask)
            if len(batch):
                yield batch

    def _decode_event_codes(self, batch: RawBatch) -> IntArray:
        """Return 0 for an impression, 1 for a click and `_OTHER_EVENT` otherwise."""
        layout = self.layouts[batch.source]

        def parse_codes(array: pa.Array) -> IntArray:
            codes = map_values(array, layout.format.event_codes, missing=_MISSING_EVENT, other=_OTHER_EVENT)
            require_all(codes != _MISSING_EVENT, "is not an event.")
            return codes

        return batch.convert_column(layout.roles["event"], parse_codes, _IGNORE_HINT.format("event"))

    def _decode_times(self, batch: RawBatch) -> IntArray:
        if TIME in batch.columns:
            return to_numpy(batch.columns[TIME])
        column = self.layouts[batch.source].roles["timestamp"]
        parser = self.time_parsers[batch.source, column]
        time_us = batch.convert_column(column, parser) if parser else np.full(len(batch), NEVER)
        _validate_rows(batch, column, time_us != NEVER, "is not a time. Every row needs a timestamp.")
        return time_us

    def _decode_click_times(self, batch: RawBatch, time_us: IntArray) -> IntArray:
        roles = self.layouts[batch.source].roles
        if "delay" in roles and "click_time" not in roles:
            delay_us = _decode_durations(batch, roles["delay"])
            return np.where(delay_us >= 0, time_us + delay_us, NEVER)
        if "click_time" not in roles or not (parser := self.time_parsers[batch.source, roles["click_time"]]):
            return np.full(len(batch), NEVER)
        click_us = batch.convert_column(roles["click_time"], partial(_parse_click_times, parser=parser))
        if click_us.min() >= DAY:
            return click_us
        # Databases write 0 or -1 for "never", and a time zone conversion may shift that by some hours.
        shifted_mask = (time_us > 365 * DAY) & (click_us < DAY) & (click_us % (15 * MINUTE) == 0)
        return np.where(((click_us <= 0) & (time_us >= 0)) | shifted_mask, NEVER, click_us)

    def decode_events(self, batch: RawBatch) -> Events:
        layout, in_click_file = self.layouts[batch.source], batch.source in self.click_layouts
        roles, time_us = layout.roles, self._decode_times(batch)
        is_click = self._decode_event_codes(batch) == 1 if "event" in roles else np.full(len(batch), in_click_file)
        click_us = self._decode_click_times(batch, time_us)
        if column := roles.get("clicked"):
            optional = bool(roles.keys() & {"click_time", "delay", "event"} or self.click_layouts)
            hint = _IGNORE_HINT.format("clicked") if optional else ""
            if column in layout.format.click_count_columns:
                label = (batch.convert_column(column, parse_floats, hint) > 0).astype(np.int64)
            else:
                label = batch.convert_column(column, partial(parse_labels, optional=optional), hint)
            if "delay" in roles:  # with a negative label, a delay of 0 usually means no click
                click_us = np.where((label == 0) & (click_us == time_us), NEVER, click_us)
            conflict_mask = (label == 0) & ((click_us != NEVER) | in_click_file)
            cause = "says that there was no click, but the row has a click time. Correct or remove such rows."
            _validate_rows(batch, column, ~conflict_mask, cause)
            click_us = np.where((label == 1) & (click_us == NEVER), UNKNOWN_CLICK_TIME, click_us)
        if is_click.any():
            click_us = np.where(is_click & (click_us >= UNKNOWN_CLICK_TIME), time_us, click_us)
        if self._click_offset_us:
            click_us = np.where(click_us < UNKNOWN_CLICK_TIME, click_us + self._click_offset_us, click_us)

        dwell_us, value = np.broadcast_to(-1, len(batch)), np.broadcast_to(np.nan, len(batch))
        if roles.get("dwell") in batch.columns:
            dwell_us = _decode_durations(batch, roles["dwell"], _IGNORE_HINT.format("dwell"))
        if roles.get("value") in batch.columns:
            hint = _IGNORE_HINT.format("value")
            value = batch.convert_column(roles["value"], parse_floats, hint) + 0  # converts -0.0 to 0.0
            _validate_rows(batch, roles["value"], ~np.isinf(value), f"is not a finite number. {hint}")
        return Events(is_click, time_us, click_us, dwell_us, value)

    def decode_ids(self, batch: RawBatch) -> pa.Array:
        id_columns = self.layouts[batch.source].id_columns
        if len(id_columns) > 1:
            return concat_id(batch, *id_columns)
        ids = batch.convert_column(id_columns[0], self.profiles[ID].convert)
        return ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids

    def compute_join_keys(self, batch: RawBatch, is_click: BoolArray) -> HashArray:
        """Validate the impression ids and return them as integers. A click without an id gets 0, which matches none."""
        column, ids = self.layouts[batch.source].id_columns[0], self.decode_ids(batch)
        if ids.type == pa.int64():  # preserve the order, so that auto-incremented ids need no sorting
            keys = to_numpy(ids, -(2**63)).view(np.uint64) ^ np.uint64(2**63)
        else:
            keys = hash_values(ids, "")
        batch.convert_column(column, validate_id_precision)
        _validate_rows(batch, column, is_click | (keys != 0), f"is not an id. {_IGNORE_HINT.format('impression_id')}")
        return keys

    def decode_column(self, batch: RawBatch, name: str) -> pa.Array:
        if name == USER and USER in batch.columns:  # cached
            array = batch.columns[USER]
        else:
            array = batch.convert_column(self.source_columns[name], self.profiles[name].convert)
        if name == USER and len(self.anonymous_user_hashes):
            return keep_where(array, ~np.isin(hash_values(array, "user_id"), self.anonymous_user_hashes))
        return array

    def hash_users(self, batch: RawBatch) -> HashArray:
        if USER not in self.source_columns or batch.source in self.click_layouts:
            return np.zeros(len(batch), np.uint64)
        return hash_values(self.decode_column(batch, USER), "user_id")

    @property
    def column_names(self) -> list[str]:
        """All decoded columns, except for TIME and CLICK."""
        optional = {DWELL: self.has_dwell, VALUE: self.has_value, ID: bool(self.layout.id_columns)}
        return [*(name for name, is_present in optional.items() if is_present), *self.source_columns]

    def get_source_columns(self, names: Collection[str]) -> list[str]:
        """Return the source columns from which the columns `names` are decoded. `iter_batches` resolves USER."""
        layout = self.layout
        inputs = {DWELL: layout.get_columns("dwell"), VALUE: layout.get_columns("value"), ID: [*layout.id_columns]}
        inputs |= {name: [column] for name, column in self.source_columns.items() if name != USER}
        return [column for name in names for column in inputs.get(name, [name])]

    def decode_table(self, batch: RawBatch, events: Events, names: Iterable[str]) -> pa.Table:
        """Return a table with the columns TIME, CLICK and `names`."""
        click_us = events.click_us if self.uses_click_times else np.maximum(events.click_us, UNKNOWN_CLICK_TIME)
        columns = {TIME: to_arrow(events.time_us), CLICK: to_arrow(click_us)}
        for name in names:
            if name == DWELL:
                columns[name] = to_arrow(np.where(events.click_us == NEVER, -1, events.dwell_us))
            elif name == VALUE:
                columns[name] = to_arrow(events.value)
            elif name == ID:
                columns[name] = self.decode_ids(batch)
            else:
                is_encoded = name.startswith(INTERNAL_PREFIX)
                columns[name] = batch.columns[name] if is_encoded else self.decode_column(batch, name)
        return pa.Table.from_arrays(list(columns.values()), list(columns))


class _TimeColumns:
    """The time columns of all sources, which share one order of day and month."""

    def __init__(self, layouts: dict[Source, ColumnLayout]) -> None:
        self._columns = [
            (source, layout.roles[role], role, layout.format.time_format)
            for source, layout in layouts.items()
            for role in ("timestamp", "click_time")
            if role in layout.roles
        ]

    @cached_property
    def _day_first(self) -> bool | None:
        arrays = (batch.columns[name] for source, name, *_ in self._columns for batch in source.iter_batches([name]))
        return infer_day_first(arrays)

    def is_day_first(self) -> bool | None:
        """A method rather than a lambda, because the parsers that hold it are pickled."""
        return self._day_first

    def infer_parsers(self, time_format: str | None) -> dict[tuple[Source, str], TimeParser | None]:
        """Return a parser for each source and time column, or None if the column has no times."""
        infer_parser = partial(infer_time_parser, time_format=time_format, is_day_first=self.is_day_first)
        parsers: dict[tuple[Source, str], TimeParser | None] = {}
        for source, column, role, default_format in self._columns:
            infer = partial(infer_parser, default_format=default_format, optional=role != "timestamp")
            candidates = (batch.convert_column(column, infer) for batch in source.iter_batches([column]))
            parser = next(filter(None, candidates), None)
            # All zeros mean no clicks in a click time column, but impressions in 1970 in a timestamp column.
            parsers[source, column] = parser or (infer(to_string_array(["1"])) if role == "timestamp" else None)
        return parsers


def _validate_rows(batch: RawBatch, column: str, valid_mask: BoolArray, cause: str) -> None:
    if not valid_mask.all():
        raise batch.build_error(column, int(valid_mask.argmin()), cause)


def _parse_click_times(array: pa.Array, parser: TimeParser) -> IntArray:
    try:
        return parser(array)
    except ValueParseError:
        return parser(mask_sentinel_times(array))


def _decode_durations(batch: RawBatch, column: str, hint: str = "") -> IntArray:
    """Return `column` in microseconds, with -1 for a missing or negative duration."""
    unit_us = 1e3 if column.endswith("ms") else 1e6
    if pa.types.is_duration((array := batch.columns[column]).type):
        durations, unit_us = parse_floats(array.cast(pa.duration("us"), safe=False).view(pa.int64())), 1
    else:
        durations = batch.convert_column(column, parse_floats, hint)
    durations_us, valid = np.full(len(batch), -1), np.flatnonzero(durations >= 0)
    if (durations[valid] > MAX_DURATION / unit_us).any():
        index = int(valid[durations[valid].argmax()])
        raise batch.build_error(column, index, f"is too long for a duration. {hint}".strip())
    durations_us[valid] = np.rint(durations[valid] * unit_us)
    return durations_us
