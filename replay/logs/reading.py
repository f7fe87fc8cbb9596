"""`read_log`: opens the sources, resolves their columns, joins clicks to impressions, and validates the result."""

import codecs
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from replay.logs import description, validation
from replay.logs.columns.decoding import VALUE, Decoder
from replay.logs.columns.formats import FORMATS, ROLES, detect_format, get_format, strip_separators
from replay.logs.columns.layout import CLICK_ROLES, ColumnLayout, list_columns, parse_roles, resolve_layout, split_names
from replay.logs.feature_checks import FeatureCheck
from replay.logs.log import Log
from replay.logs.options import LogOptions, Names, validate_options
from replay.logs.ordering.chunk import build_schema
from replay.logs.ordering.join import ClickJoin
from replay.logs.ordering.statistics import InitialScan
from replay.logs.prepared import PreparedMetadata, load_metadata, open_unmodified
from replay.logs.rows import LogRows, RowFilter
from replay.logs.sources.opening import SourceOpener
from replay.logs.sources.source import Source
from replay.logs.summary import DataQualityCounts, LogSummary
from replay.logs.values.times import validate_time_format
from replay.notes import format_note
from simulator.delays import DEFAULT_CLICK_DELAY, ClickDelay
from simulator.durations import parse_offset
from simulator.errors import InputError
lazy from replay.logs.sources.sql import run_query


def read_log(source: Any, *, ask: bool = True, **options: Unpack[LogOptions]) -> Log:
    """Read a log. Each option is the command-line flag of that name; invalid input raises `InputError`.

    `source` and `clicks` are each a file, a directory, a glob, a pandas DataFrame, a pyarrow Table, or a list of those.
    `columns` maps roles to columns, as in `{"timestamp": "served_at"}`. With `ask=False`, a log that fails
    validation is returned instead of rejected, so that `inspect` can report the errors as its `questions`.
    """
    validate_options(options)
    validate_time_format(options.get("time_format"))
    format_name, delay_spec = options.get("format"), options.get("click_delay")
    log_format = get_format(format_name) if format_name else None
    click_delay = ClickDelay.parse(delay_spec) if delay_spec else None
    row_filter = RowFilter.from_time_range(options.get("since"), options.get("until"))
    columns = parse_roles("--column", options.get("columns"))
    click_columns = parse_roles("--click-column", options.get("click_columns"), CLICK_ROLES)

    opener = _create_opener(options, [*columns.values(), *click_columns.values()])
    # Clicks are opened first, because the log's directory may contain their files too.
    click_sources = opener.open(options.get("clicks"), "the table of clicks")
    has_clicks = bool(click_sources or opener.files)  # an empty click file means that there were no clicks
    if click_columns and not has_clicks:
        raise InputError("--click-column requires --clicks. For the columns of the log itself, use --column.")
    sources = opener.open(source, "the table")
    files = tuple(opener.files.values())
    if not sources:
        raise InputError(f"There are no impressions in {', '.join(map(str, files)) or 'an empty list'}.")
    if query := options.get("sql"):
        sources = [run_query(sources, query, opener.spool)]

    if prepared := load_metadata(sources):
        has_options = any(value is not None for value in options.values())
        if not has_options and (log := open_unmodified(prepared, sources, files)):
            return log
        layout = prepared.build_layout(sources, columns, has_clicks)
    else:
        layout = resolve_layout(sources, log_format or detect_format(list_columns(sources)), columns, has_clicks)
    decoder = _create_decoder(layout, sources, click_sources, click_columns, options)

    builder = _LogBuilder(decoder, prepared, strict=ask)
    builder.resolve_anonymous_users(options.get("no_user"))
    builder.apply_filter(row_filter.with_values(options.get("where") or {}, decoder))
    builder.validate_rows(sampled_by_user=options.get("sampled_by") == "user")
    builder.resolve_delays(click_delay, has_clicks, clock_confirmed=options.get("click_offset") is not None)
    if options.get("span") != "all":
        builder.drop_uncovered_spans()
    log = builder.build_log(files, opener.skipped_outputs)
    pa.default_memory_pool().release_unused()  # the simulation needs the memory that the join used
    return log


def _create_opener(options: LogOptions, column_names: list[str]) -> SourceOpener:
    """`column_names` are the values of --column and --click-column, which help to detect a file's header."""
    encoding = options.get("encoding")
    try:
        encoding = encoding and codecs.lookup(encoding).name
        "".encode(encoding or "utf-8")  # rejects binary codecs, such as hex
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known. Examples are utf-8, utf-16 and cp1252.") from None
    if encoding in ("utf-8", "utf-8-sig"):
        encoding = None
    header_names = [*ROLES, *(column for name in column_names for column in name.split("+") if column)]
    for roles in (ROLES, *(log_format.roles for log_format in FORMATS)):
        header_names += [name for aliases in roles.values() for name in aliases]
    return SourceOpener(encoding, options.get("decimal"), set(map(strip_separators, header_names)))


def _create_decoder(
    layout: ColumnLayout,
    sources: Sequence[Source],
    click_sources: Sequence[Source],
    click_columns: Mapping[str, str],
    options: LogOptions,
) -> Decoder:
    """Apply the options for features, events and times to the default `layout`, and profile its columns."""
    layout = layout.with_feature_options(sources[0], options)
    if events := options.get("events"):
        layout = layout.with_event_names(events)
    validation.validate_not_aggregated(layout, sources[0])
    for source in sources:
        source.verbatim_columns = {layout.aliases[name] for name in layout.lists} | {layout.roles.get("ad_type", "")}
    click_layouts = {source: layout.resolve_click_layout(source, click_columns) for source in click_sources}
    click_offset_us = parse_offset(str(options.get("click_offset") or 0))
    return Decoder(layout, sources, click_layouts, options.get("time_format"), click_offset_us)


class _LogBuilder:
    """Scans, joins and validates a log. Validation that ran when the log was prepared is not repeated."""

    def __init__(self, decoder: Decoder, prepared: PreparedMetadata | None, strict: bool) -> None:
        self._decoder, self._prepared, self._strict = decoder, prepared, strict
        self._validated = bool(prepared and prepared.validated)
        self._validation_errors: list[str] = []
        self._notes: list[str] = []

        scan = InitialScan(decoder)
        self._has_click_rows = scan.click_row_count > 0
        self._summary_fields: dict[str, Any] = {"other_events": dict(sorted(scan.other_events.items()))}
        if prepared and prepared.impressions == scan.statistics.impressions:
            self._summary_fields = prepared.quirks.model_dump() | prepared.facts
        in_order, duplicate_keys = scan.in_order, scan.duplicate_keys
        self._join: ClickJoin | None = None
        if scan.needs_join:
            del scan  # the join recomputes the statistics, and needs the memory
            self._join = ClickJoin(decoder, duplicate_keys)
            self._statistics = self._join.statistics
        else:
            self._statistics = scan.statistics
        self._shared_id_count = self._join.shared_id_count if self._join else 0
        has_ids = bool(decoder.layout.id_columns) and not self._shared_id_count
        self._rows = LogRows(decoder, in_order, has_ids, self._join.patches if self._join else None)

    def _report_errors(self, *messages: str | None) -> None:
        if self._validated:
            return
        for message in filter(None, messages):
            if self._strict:
                raise InputError(f"{self._decoder.sources[0].label}: {message}")
            self._validation_errors.append(message)

    def resolve_anonymous_users(self, no_user: Names | int) -> None:
        declared_ids = [no_user] if isinstance(no_user, str) else split_names(no_user)
        if unknown_user := self._decoder.layout.format.unknown_user:
            declared_ids.append(unknown_user)
        detect_placeholders = not self._validated and "" not in declared_ids  # --no-user '' disables detection
        if anonymous_ids := validation.find_anonymous_ids(self._statistics, declared_ids, detect_placeholders):
            self._summary_fields["no_user"] = anonymous_ids
            self._decoder.anonymous_user_hashes = validation.hash_user_ids(anonymous_ids)
            self._statistics.anonymize(self._decoder.anonymous_user_hashes)

    def apply_filter(self, row_filter: RowFilter) -> None:
        if row_filter:
            self._rows, self._statistics = self._rows.apply_filter(row_filter)

    def validate_rows(self, sampled_by_user: bool) -> None:
        self._report_errors(*validation.iter_time_errors(self._decoder, self._statistics))
        if self._join:
            self._report_errors(*validation.iter_id_errors(self._decoder, self._join))
        self._report_errors(*validation.iter_sampling_errors(self._rows, sampled_by_user))

    def resolve_delays(self, delay: ClickDelay | None, has_clicks: bool, clock_confirmed: bool) -> None:
        """Decide whether click delays come from the log or from an assumed distribution."""
        decoder, statistics, roles = self._decoder, self._statistics, self._decoder.layout.roles
        has_times = bool(has_clicks or self._has_click_rows or roles.keys() & {"click_time", "delay"})
        decoder.uses_click_times = not delay and (has_times or "clicked" not in roles)
        if decoder.uses_click_times and statistics.untimed_clicks:
            raise InputError(
                f"In {decoder.sources[0].label}, {statistics.untimed_clicks:,} impressions are marked in "
                f"{roles['clicked']} but have no click time. Pass --column clicked= to use only the click times, or "
                "--click-delay 30s to use the labels and assume delays."
            )
        if decoder.uses_click_times and not self._validated and validation.is_too_coarse_for_delays(statistics):
            decoder.uses_click_times = False
            self._notes.append(format_note("times_too_coarse"))
        if decoder.uses_click_times:
            flag = "--click-column timestamp" if has_clicks else "--column click_time"
            self._report_errors(validation.find_delay_error(statistics, flag, clock_confirmed))
        else:
            default_delay = (self._prepared and self._prepared.click_delay) or DEFAULT_CLICK_DELAY
            self._summary_fields["click_delay"] = str(delay or ClickDelay.parse(default_delay))

    def drop_uncovered_spans(self) -> None:
        if self._validated or self._validation_errors:
            return
        if spans := validation.find_uncovered_spans(self._statistics, self._decoder.uses_click_times):
            initial_count = self._statistics.impressions
            self.apply_filter(self._rows.row_filter.exclude_spans(*spans))
            self._summary_fields["uncovered"] = list(spans.values())
            self._summary_fields["uncovered_impressions"] = initial_count - self._statistics.impressions

    def _build_summary(self) -> LogSummary:
        decoder, layout = self._decoder, self._decoder.layout
        fields = self._summary_fields | self._statistics.to_summary_fields()
        for name in DataQualityCounts.model_fields:
            fields[name] = fields.get(name, 0) + getattr(self._join, name, 0)
        fields["early_clicks"] = self._statistics.early_clicks if decoder.uses_click_times else 0
        return LogSummary(
            **fields,
            features=list(layout.features),
            quantities=list(build_schema(decoder, layout.features).numeric),
            click_times="logged" if decoder.uses_click_times else "assumed",
            format=layout.format.name,
        )

    def build_log(self, files: tuple[Path, ...], skipped_files: list[Path]) -> Log:
        decoder, statistics, summary = self._decoder, self._statistics, self._build_summary()
        if self._prepared:
            notes, checks = list(self._prepared.notes), dict(self._prepared.value_check)
        else:
            notes = list(description.describe_reading(decoder, statistics, self._shared_id_count, skipped_files))
            checks = {}
        notes += self._notes
        if self._join and self._join.has_values_from_clicks:
            checks[VALUE] = FeatureCheck(leak="it comes with the click")
        return Log(
            summary.model_copy(update={"notes": notes + description.describe_content(decoder, statistics, summary)}),
            description.describe_columns(decoder),
            files,
            self._rows,
            reading_notes=tuple(notes),
            validation_errors=tuple(self._validation_errors),
            feature_checks=checks,
            sorted_times=statistics.sorted_times,
        )
