"""Prepared logs: joined, sorted, validated and encoded rows in Parquet, with the metadata needed to read them."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from glob import escape
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from replay.files import atomic_write_path, validate_output_paths
from replay.logs.columns.decoding import AD_TYPE, CLICK, DWELL, ID, TIME, USER, VALUE, Decoder
from replay.logs.columns.formats import ROLES, get_format
from replay.logs.columns.layout import FEATURE_PREFIX, INTERNAL_PREFIX, OUTCOME_ROLES, ColumnLayout, resolve_layout
from replay.logs.description import describe_columns
from replay.logs.feature_checks import FeatureCheck
from replay.logs.log import Log, StoredEncoding
from replay.logs.ordering.chunk import ENCODED_FIELDS, list_encoded_columns
from replay.logs.ordering.sorter import decode_dictionaries
from replay.logs.rows import LogRows
from replay.logs.sources.parquet import ParquetSource
from replay.logs.sources.source import INPUT_FILES_KEY, PREPARED_KEY, Source
from replay.logs.summary import DataQualityCounts, LogSummary
from replay.logs.values.arrays import to_arrow, to_numpy
from replay.logs.values.profile import ColumnKind, ColumnProfile
from simulator.durations import NEVER
from simulator.errors import InputError
from simulator.serving.encoder import Encoder

FORMAT_VERSION = 2
# Stored in the footer only, not in the schema, so that a copy that was read, edited and written does not have it.
_SCAN_KEY = b"adreplay.checked"
_MAX_GROUP_CELLS, _MAX_GROUP_ROWS = 2**24, 2**18
_HIGH_CARDINALITY = ("timestamp", "click_time", "impression_id", "user_id")
_ROLE_COLUMNS = {ID: "impression_id", USER: "user_id", AD_TYPE: "ad_type", VALUE: "value"}
_CORRUPTION_ERROR = "{} is a prepared log, but it is corrupt. Prepare it again."


class PreparedMetadata(BaseModel):
    """The properties of the original log that cannot be derived from the prepared rows. Field names are stored."""

    format: int = FORMAT_VERSION
    log_format: str
    impressions: int
    quirks: DataQualityCounts
    roles: list[str]
    features: list[str]
    numeric: list[str]
    vetted: bool  # `ColumnLayout.user_selected`
    click_delay: str | None
    notes: list[str]
    categorical: list[str] = []
    names: dict[str, str] = {}  # each column alias in the original log, to the prepared column
    facts: dict[str, Any] = {}  # fields of `LogSummary`
    value_check: dict[str, FeatureCheck] = {}
    validated: bool = Field(True, exclude=True)  # whether the rows passed validation before they were written

    def build_layout(self, sources: Sequence[Source], overrides: Mapping[str, str], has_clicks: bool) -> ColumnLayout:
        original = get_format(self.log_format)
        roles, numeric = {role: (role,) for role in self.roles}, tuple(map(escape, self.numeric))
        format = replace(original, roles=roles, id_columns=(), features=(), numeric=numeric, lists=(), time_format=None)
        # No other column gets a role, not even a feature with a name like `label`.
        overrides = {role: "" for role in ROLES if role not in self.roles} | dict(overrides)
        layout = resolve_layout(sources, format, overrides, has_clicks).with_features(self.features)
        aliases, categorical = layout.aliases | self.names, frozenset(self.categorical)
        return replace(layout, aliases=aliases, categorical=categorical, user_selected=self.vetted)


class CachedScan(BaseModel):
    """The results of scanning the file, which are valid while it is unmodified. Field names are stored."""

    summary: LogSummary
    has_ids: bool
    kinds: dict[str, tuple[ColumnKind, int]]  # decoded column to its kind and width
    checks: dict[str, FeatureCheck]
    stored: StoredEncoding


def load_metadata(sources: Sequence[Source]) -> PreparedMetadata | None:
    """Return the merged metadata of `sources` in the current format, or None unless all are prepared logs."""
    entries = []
    for source in sources:
        if PREPARED_KEY not in source.metadata:
            return None
        entries.append(_parse_metadata(source))
    counts = {name: sum(getattr(entry.quirks, name) for entry in entries) for name in DataQualityCounts.model_fields}
    merged = {
        "impressions": sum(entry.impressions for entry in entries),
        "quirks": DataQualityCounts(**counts),
        "features": sorted({name for entry in entries for name in entry.features}),
        "numeric": sorted({name for entry in entries for name in entry.numeric}),
        "vetted": all(entry.vetted for entry in entries),
        "facts": entries[0].facts if len(entries) == 1 else {},
    }
    return _migrate_metadata(entries[0].model_copy(update=merged))


def _parse_metadata(source: Source) -> PreparedMetadata:
    try:
        stored = json.loads(source.metadata[PREPARED_KEY])
        if stored["format"] > FORMAT_VERSION:
            raise InputError(
                f"{source.label} was prepared by a newer adreplay (format {stored['format']}). "
                "Upgrade, or prepare it again from the original log."
            )
        return PreparedMetadata.model_validate(stored)
    except json.JSONDecodeError, UnicodeError, KeyError, TypeError, ValidationError:
        raise InputError(_CORRUPTION_ERROR.format(source.label)) from None


def _migrate_metadata(metadata: PreparedMetadata) -> PreparedMetadata:
    """Convert format 1, which release 0.1.0 wrote, to the current format."""
    if metadata.format == FORMAT_VERSION:
        return metadata
    # Format 1 was written without validation, and marked a public format's default features as user-selected.
    user_selected = metadata.vetted and not get_format(metadata.log_format).signature_columns
    return metadata.model_copy(update={"format": FORMAT_VERSION, "validated": False, "vetted": user_selected})


def open_unmodified(prepared: PreparedMetadata, sources: Sequence[Source], files: tuple[Path, ...]) -> Log | None:
    """Open the log without scanning it. Returns None unless it is a single file, unmodified since `prepare`."""
    source = sources[0]
    if len(sources) > 1 or not isinstance(source, ParquetSource) or _SCAN_KEY not in source.footer.metadata:
        return None
    try:
        scan = CachedScan.model_validate_json(source.footer.metadata[_SCAN_KEY])
    except ValidationError:
        raise InputError(_CORRUPTION_ERROR.format(source.label)) from None
    if scan.summary.impressions != source.footer.num_rows:
        return None
    profiles = {name: ColumnProfile(kind, _list_lengths={width}) for name, (kind, width) in scan.kinds.items()}
    decoder = Decoder(prepared.build_layout(sources, {}, has_clicks=False), sources, {}, known_profiles=profiles)
    rows = LogRows(decoder, in_order=True, has_ids=scan.has_ids)
    notes, columns = tuple(prepared.notes), describe_columns(decoder)
    return Log(scan.summary, columns, files, rows, notes, feature_checks=scan.checks, stored_encoding=scan.stored)


def _escape_name(feature: str) -> str:
    is_reserved = feature in ROLES or feature.startswith((FEATURE_PREFIX, INTERNAL_PREFIX))
    return FEATURE_PREFIX + feature if is_reserved else feature


def _map_column_names(decoder: Decoder) -> dict[str, str]:
    """Map each source column that the prepared log keeps to its name there."""
    layout = decoder.layout
    role_by_column = {column: role for role, column in layout.roles.items()}
    types = chain.from_iterable(source.types.items() for source in decoder.sources)
    nested = {column for column, data_type in types if data_type and pa.types.is_nested(data_type)}
    names = {}
    for column in dict.fromkeys(layout.aliases.values()):
        role, name = role_by_column.get(column), layout.get_feature_name(column)
        is_feature = name in layout.features and role != "user_id"
        if not is_feature and (role in (*OUTCOME_ROLES, "dwell") or column in nested):
            continue
        is_native = role in ("timestamp", "user_id", "impression_id") or role == name
        names[column] = role if role and is_native and not is_feature else _escape_name(name)
    return names


def _build_role_columns(table: pa.Table, has_click_times: bool) -> dict[str, pa.Array | pa.ChunkedArray]:
    """Convert the role columns of the decoded `table` to the native format."""
    time_type, click_us = pa.timestamp("us", "UTC"), to_numpy(table[CLICK])
    columns = {"timestamp": table[TIME].cast(time_type)}
    columns |= {role: table[name] for name, role in _ROLE_COLUMNS.items() if name in table.column_names}
    if has_click_times:
        columns["click_time"] = to_arrow(click_us, click_us != NEVER).view(time_type)
    else:
        columns["clicked"] = to_arrow(click_us != NEVER)
    if DWELL in table.column_names:
        dwell_us = to_numpy(table[DWELL])
        columns["dwell"] = to_arrow(dwell_us, dwell_us >= 0).view(pa.duration("us"))
    return columns


def _iter_row_groups(log: Log, names: Mapping[str, str]) -> Iterator[pa.Table]:
    raw_columns = {name: column for column, name in names.items() if name not in ROLES}
    user_columns = [column for column, name in names.items() if name == "user_id"]  # read raw, to store ids, not codes
    rows = log.rows.with_columns({}, [*raw_columns.values(), *user_columns])
    schema, encoder = log.exclude_leaks().schema, Encoder()
    for chunk in rows.iter_chunks(min(_MAX_GROUP_ROWS, _MAX_GROUP_CELLS // len(names))):
        batch, raw = chunk.encode_batch(schema, encoder), chunk.to_raw_table(raw_columns)
        encoded = [*(getattr(batch, field) for field in ENCODED_FIELDS), *batch.ids.T]
        columns = _build_role_columns(decode_dictionaries(chunk.to_table()), log.assumed_delay is None)
        columns |= dict(zip(raw_columns, raw.columns, strict=True))
        columns |= dict(zip(list_encoded_columns(schema), map(to_arrow, encoded), strict=True))
        yield pa.Table.from_arrays(list(columns.values()), list(columns))


def prepare(log: Log, path: str | os.PathLike[str]) -> None:
    """Write `log` so that `read_log(path)` returns the same log without joining, sorting or validating it again."""
    if os.fspath(path).lower().endswith((".csv", ".tsv", ".jsonl", ".gz")):
        raise InputError(f"A prepared log is Parquet, so the name {os.fspath(path)} is misleading. End it in .parquet.")
    validate_output_paths([path], log.files)
    decoder, layout, summary = log.rows.decoder, log.rows.decoder.layout, log.summary
    names = _map_column_names(decoder)
    tables = _iter_row_groups(log, names)
    first_table = next(tables)
    metadata = PreparedMetadata(
        log_format=summary.format,
        impressions=summary.impressions,
        quirks=DataQualityCounts(**summary.model_dump(include=set(DataQualityCounts.model_fields))),
        roles=[name for name in first_table.column_names if name in ROLES],
        features=[names[column] for column in layout.features.values()],
        numeric=list(map(_escape_name, sorted({*summary.quantities, *layout.numeric}))),
        vetted=layout.user_selected,
        click_delay=summary.click_delay,
        notes=list(log.reading_notes),
        categorical=sorted(layout.categorical),
        names={name: names[column] for name, column in layout.aliases.items() if column in names},
        facts=summary.model_dump(include={"no_user", "other_events", "uncovered", "uncovered_impressions"}),
        value_check={name: check for name, check in log.feature_checks.items() if name == VALUE},
    )
    scan = CachedScan(
        summary=summary,
        has_ids=log.rows.has_ids,
        kinds={name: (profile.kind, profile.width) for name, profile in decoder.profiles.items()},
        checks=log.feature_checks,
        stored=StoredEncoding(log.exclude_leaks().schema.categories, log.fingerprint),
    )
    input_files = os.fsencode("/".join(file.resolve().name for file in log.files))
    schema = first_table.schema.with_metadata({PREPARED_KEY: metadata.model_dump_json(), INPUT_FILES_KEY: input_files})
    # High-cardinality columns are read fastest with delta or plain encoding.
    integer_ids = [field.name for field in schema if (field.name, field.type) == ("impression_id", pa.int64())]
    incompressible = list_encoded_columns(log.schema)[: len(ENCODED_FIELDS)]
    options = {
        "column_encoding": dict.fromkeys(["timestamp", *integer_ids], "DELTA_BINARY_PACKED"),
        "use_dictionary": [name for name in schema.names if name not in (*_HIGH_CARDINALITY, *incompressible)],
        "compression": {name: "none" if name in incompressible else "snappy" for name in schema.names},
    }
    with (
        atomic_write_path(path) as temporary_path,
        pa.OSFile(str(temporary_path), "wb") as file,
        pq.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer,
    ):
        for table in chain([first_table], tables):
            writer.write_table(table)
        writer.add_key_value_metadata({_SCAN_KEY: scan.model_dump_json()})
