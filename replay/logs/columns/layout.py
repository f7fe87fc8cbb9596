"""Resolves which column has which role, and which columns are features."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replay.logs.columns.formats import DATE_COLUMNS, ROLES, LogFormat, normalize_name, strip_separators
from replay.logs.options import LogOptions, Names, validate_choice
from replay.logs.sources.source import DerivedColumn, RawBatch, Source, truncate_text
from replay.logs.values.arrays import get_valid_mask, keep_where, to_string_array
from replay.logs.values.scalars import to_trimmed_strings
from replay.logs.values.times import are_times_of_day, join_date_and_time
from simulator.errors import InputError, suggest_choice

FEATURE_PREFIX = "feature."  # in a prepared log, escapes a feature that has the name of a role
INTERNAL_PREFIX = "adreplay."  # in a prepared log, marks the encoded columns
OUTCOME_ROLES = ("clicked", "click_time", "delay", "event")
CLICK_ROLES = ("impression_id", "click_time", "timestamp", "dwell", "value", "clicked")
_TIME_ROLES = ("timestamp", "click_time")
SQL_HINT = "Use --sql for nested records, slates and joins to other tables."
type _RoleColumns = dict[str, tuple[str, ...]]  # a role has several columns if it is composite, as in request_id+slot


@dataclass(frozen=True)
class ColumnLayout:
    format: LogFormat
    roles: dict[str, str]  # role to column
    id_columns: tuple[str, ...]  # together they form the impression id; may be empty
    features: dict[str, str] = field(default_factory=dict)  # feature name to column, sorted by name
    numeric: frozenset[str] = frozenset()  # feature names, as are `categorical` and `lists`
    categorical: frozenset[str] = frozenset()
    lists: frozenset[str] = frozenset()
    user_selected: bool = False  # whether `features` came from --features
    id_inferred: bool = False
    aliases: dict[str, str] = field(default_factory=dict)  # every accepted name of a column, to that column
    unassigned: tuple[str, ...] = ()  # the columns with no role

    def get_columns(self, *roles: str) -> list[str]:
        """Return the columns of those `roles` that are assigned."""
        return [self.roles[role] for role in roles if role in self.roles]

    def get_feature_name(self, column: str) -> str:
        return "user_id" if column == self.roles.get("user_id") else column.removeprefix(FEATURE_PREFIX)

    def resolve_column(self, name: str, source: Source, context: str = "") -> str:
        """Return the column for `name`, which may be a role. Raises `InputError` if it is unknown or the outcome."""
        if (alias := normalize_name(name)) not in self.aliases:
            hint = suggest_choice(alias, list(self.aliases)[:200])
            raise _build_missing_error(source, f"column {name!r}{context}", hint)
        if (column := self.aliases[alias]) in self.get_columns(*OUTCOME_ROLES):
            raise InputError(f"The column {column}{context} is the outcome to be predicted. Remove it.")
        return column

    def resolve_columns(self, flag: str, names: Names, source: Source) -> list[str]:
        context = f" for {flag}"
        return [self.resolve_column(name, source, context) for name in split_names(names) if normalize_name(name)]

    def with_features(self, columns: Iterable[str]) -> ColumnLayout:
        return replace(self, features=dict(sorted((self.get_feature_name(column), column) for column in columns)))

    def with_feature_options(self, source: Source, options: LogOptions) -> ColumnLayout:
        """Apply --features, --numeric, --categorical and --lists."""
        layout = self
        if (features := options.get("features")) is not None:
            columns = self.resolve_columns("--features", features, source)
            layout = replace(self.with_features(columns), user_selected=True)

        def resolve_features(flag: str, names: Names) -> set[str]:
            columns = self.resolve_columns(flag, names, source)
            if self.roles.get("user_id") in columns:
                raise InputError(f"{flag} includes {self.roles['user_id']}, which is the user id column. Remove it.")
            return set(map(self.get_feature_name, columns))

        return replace(
            layout,
            numeric=self.numeric | resolve_features("--numeric", options.get("numeric")),
            categorical=self.categorical | resolve_features("--categorical", options.get("categorical")),
            lists=self.lists | resolve_features("--lists", options.get("lists")),
        )

    def with_event_names(self, events: Mapping[str, Names]) -> ColumnLayout:
        """Apply --events. An event kind that is not in `events` keeps its default names."""
        if "event" not in self.roles:
            raise InputError("--events requires an event column. Specify it with --column event=NAME.")
        codes = dict(self.format.event_codes)
        for kind, names in events.items():
            validate_choice("--events", kind, ("impression", "click"))
            kind_code = int(kind == "click")
            codes = {name: code for name, code in codes.items() if code != kind_code}
            codes |= {name.strip().lower(): kind_code for name in split_names(names)}
        return replace(self, format=replace(self.format, event_codes=codes))

    def resolve_click_layout(self, source: Source, overrides: Mapping[str, str]) -> ColumnLayout:
        """Return the layout of a click file, whose columns may be named as in this one, or by the roles' aliases."""
        names, roles = source.names, _resolve_overrides([source], overrides, "--click-column")
        for role in CLICK_ROLES:
            if role in overrides or (role in _TIME_ROLES and roles.keys() & _TIME_ROLES):
                continue
            log_columns = self.id_columns if role == "impression_id" else (self.roles.get(role, ""),)
            if len(log_columns) == 1 and log_columns[0] not in names:
                log_columns = tuple(log_columns[0].split("+"))
            if log_columns and set(log_columns) <= set(names):
                roles[role] = log_columns
            elif column := _find_by_name(role, names) or _find_by_alias(role, names, [source], "--click-column"):
                roles[role] = (column,)
        if "click_time" in roles:
            roles["timestamp"] = roles.pop("click_time")
        if "timestamp" not in roles:
            raise _build_missing_error(source, "time column", "Specify it with --click-column timestamp=NAME")
        id_columns = roles.get("impression_id", ())
        if not id_columns or (len(id_columns) != len(self.id_columns) and not self.format.id_columns):
            hint = "Specify it with --click-column impression_id=" + "+".join(["NAME"] * len(self.id_columns))
            raise _build_missing_error(source, "impression id", hint)
        return ColumnLayout(self.format, _combine_columns(roles, [source]), id_columns)


def split_names(names: Names | int) -> list[str]:
    """Convert a comma-separated string, an iterable or a single value to a list of strings."""
    if isinstance(names, str):
        return names.split(",")
    return [str(name) for name in (names if isinstance(names, Iterable) else [names]) if name is not None]


def parse_roles(flag: str, columns: Mapping[str, str] | None, roles: Iterable[str] = ROLES) -> dict[str, str]:
    """Normalize and validate a mapping from role to column. An empty column name leaves the role unassigned."""
    overrides = {}
    for raw_role, name in (columns or {}).items():
        if (role := normalize_name(raw_role)) not in roles:
            raise InputError(f"{flag} {role}=...: {role!r} is not a role. {suggest_choice(role, roles)}")
        overrides[role] = re.sub(r"_*\+_*", "+", normalize_name(name or ""))
    return overrides


def list_columns(sources: Iterable[Source]) -> list[str]:
    return list(dict.fromkeys(name for source in sources for name in source.names))


def _build_missing_error(source: Source, subject: str, hint: str) -> InputError:
    columns = truncate_text(", ".join(source.names), 600)
    return InputError(f"{source.label} has no {subject}. Its columns are: {columns}.\n{hint}")


def _find_by_name(role: str, names: Sequence[str]) -> str | None:
    matches = (name for name in names if strip_separators(name) == strip_separators(role))
    return role if role in names else next(matches, None)


def _filter_by_alias(role: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if strip_separators(name) in map(strip_separators, (role, *ROLES[role]))]


def _find_by_alias(role: str, names: Sequence[str], sources: Sequence[Source], flag: str = "--column") -> str | None:
    matches = [name for name in _filter_by_alias(role, names) if strip_separators(name) != strip_separators(role)]
    for source in sources:
        if len(candidates := [name for name in matches if name in source.names]) > 1:
            raise InputError(
                f"In {source.label}, either {' or '.join(candidates)} could be the {role}. "
                f"Specify the column, as in {flag} {role}={candidates[0]}"
            )
    return next(iter(matches), None)


def _resolve_overrides(sources: Sequence[Source], overrides: Mapping[str, str], flag: str) -> _RoleColumns:
    """Split each value of `overrides`, which may be `A+B`, into columns of `sources`."""
    names = list_columns(sources)
    roles = {role: (name,) if name in names else tuple(name.split("+")) for role, name in overrides.items() if name}
    for role, columns in roles.items():
        for column in columns:
            if column not in names:
                hint = suggest_choice(column, names[:50])
                raise _build_missing_error(sources[0], f"column {column!r} for {flag} {role}", hint)
        max_columns = 2 if role in _TIME_ROLES else 1
        if len(columns) > max_columns and role not in ("impression_id", "user_id"):
            raise InputError(
                f"{flag} {role}={overrides[role]}: only an id can have several columns, and a time at most two."
            )
    return roles


def _concat_datetime(batch: RawBatch, *columns: str) -> pa.Array:
    return join_date_and_time(*(batch.convert_column(column, to_trimmed_strings) for column in columns))


def concat_id(batch: RawBatch, *columns: str) -> pa.Array:
    arrays = [batch.convert_column(column, to_trimmed_strings) for column in columns]
    return pc.binary_join_element_wise(*arrays, to_string_array(["-"])[0], null_handling="replace")


def _concat_user_id(batch: RawBatch, *columns: str) -> pa.Array:
    valid_masks = [get_valid_mask(batch.convert_column(column, to_trimmed_strings)) for column in columns]
    return keep_where(concat_id(batch, *columns), np.any(valid_masks, axis=0))


def _coalesce_columns(batch: RawBatch, *columns: str) -> pa.Array:
    non_empty = [batch.columns[column] for column in columns if batch.columns[column].null_count < len(batch)]
    if len(non_empty) == 1:
        return non_empty[0]
    return pc.coalesce(*(batch.convert_column(column, to_trimmed_strings) for column in columns))


def _combine_columns(roles: _RoleColumns, sources: Sequence[Source]) -> dict[str, str]:
    """Derive one column for each composite role, except the impression id. Adds the date column to a time of day."""
    dates = [name for name in list_columns(sources) if name in DATE_COLUMNS]
    if len(roles["timestamp"]) == 1 and len(dates) == 1:
        batch = next(sources[0].iter_batches(roles["timestamp"]), None)
        if batch and batch.convert_column(roles["timestamp"][0], are_times_of_day):
            roles["timestamp"] = (*dates, *roles["timestamp"])
    for role, columns in roles.items():
        if len(columns) > 1 and role != "impression_id":
            derived = DerivedColumn(columns, _concat_user_id if role == "user_id" else _concat_datetime)
            for source in sources:
                source.add_derived_column("+".join(columns), derived)
    return {role: "+".join(columns) for role, columns in roles.items() if len(columns) == 1 or role != "impression_id"}


def _assign_roles(
    sources: Sequence[Source], format: LogFormat, overrides: Mapping[str, str], has_clicks: bool
) -> _RoleColumns:
    """Assign roles from, in order of precedence: `overrides`, `format`, the role's name, and its aliases."""
    names, roles = list_columns(sources), _resolve_overrides(sources, overrides, "--column")
    inferred_roles = [role for role in ROLES if role not in overrides]

    def list_unassigned() -> list[str]:
        return [name for name in names if (name,) not in roles.values()]

    for role in inferred_roles:
        if column := next((name for name in format.roles.get(role, ()) if name in list_unassigned()), None):
            roles[role] = (column,)
    for role in inferred_roles:
        if role not in roles and role != "delay" and (column := _find_by_name(role, list_unassigned())):
            roles[role] = (column,)
    for role in inferred_roles:
        # If clicks are already available, a column such as event_type is more likely a feature.
        is_redundant = role in ("event", "delay") and (has_clicks or roles.keys() & OUTCOME_ROLES)
        if role not in roles and not is_redundant and (column := _find_by_alias(role, list_unassigned(), sources)):
            roles[role] = (column,)
    if "timestamp" not in roles:
        raise _build_missing_error(sources[0], "time column", f"Specify it with --column timestamp=NAME. {SQL_HINT}")
    if not has_clicks and not roles.keys() & OUTCOME_ROLES:
        hint = (
            "Specify the label with --column clicked=NAME, the click time with --column click_time=NAME, "
            "or a click file with --clicks. Each row must be one impression, not a total."
        )
        raise _build_missing_error(sources[0], "clicks", hint)
    return roles


def _resolve_renames(sources: Sequence[Source], roles: Mapping[str, str]) -> set[str]:
    """Accept an alias of a role's column in the sources that use one, and return those aliases."""
    renamed: set[str] = set()
    for role, column in roles.items():
        for source in sources:
            aliases = [name for name in _filter_by_alias(role, source.names) if name not in roles.values()]
            may_change_midway = source.is_sparse and role == "click_time"  # as within a JSON Lines file
            if len(aliases) == 1 and (column not in source.names or may_change_midway):
                source.add_derived_column(column, DerivedColumn((column, *aliases), _coalesce_columns))
                renamed.update(aliases)
    common = set.intersection(*(set(source.names) for source in sources))
    for role, column in roles.items():
        expected = {*list_columns(source for source in sources if column in source.names), *common, *renamed}
        for source in sources:
            # JSON Lines omits an empty column, but an unexpected name may be the same column renamed.
            if column not in source.names and (not source.is_sparse or set(source.names) - expected):
                raise _build_missing_error(
                    source,
                    f"column {column}, which is the {role} in the log's other files",
                    "Pass click files with --clicks. If the column was renamed, merge the two, as in "
                    f"--sql 'SELECT * REPLACE (coalesce({column}, NEW_NAME) AS {column}) FROM log'",
                )
    return renamed


def _match_patterns(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)]


def resolve_layout(
    sources: Sequence[Source], format: LogFormat, overrides: Mapping[str, str], has_clicks: bool
) -> ColumnLayout:
    """Return the layout of `sources`, with the default features. `overrides` comes from --column."""
    role_columns = _assign_roles(sources, format, overrides, has_clicks)
    roles, names = _combine_columns(role_columns, sources), list_columns(sources)
    id_columns = role_columns.get("impression_id", () if "impression_id" in overrides else format.id_columns)
    if not id_columns and (has_clicks or roles.keys() & OUTCOME_ROLES == {"event"}):
        hint = f"Specify it with --column impression_id=NAME. {SQL_HINT}"
        raise _build_missing_error(sources[0], "impression id to join clicks on", hint)

    assigned = {*roles.values(), *role_columns["timestamp"], *role_columns.get("click_time", ())}
    assigned |= _resolve_renames(sources, roles)
    assigned.update(_filter_by_alias("impression_id", id_columns))  # in request_id+slot, slot remains a feature
    unassigned = [name for name in names if name not in assigned and (name not in ROLES or name == "delay")]
    unassigned = [name for name in unassigned if not name.startswith(INTERNAL_PREFIX)]
    layout = ColumnLayout(
        format,
        roles,
        id_columns,
        id_inferred=not (overrides.get("impression_id") or format.roles or _find_by_name("impression_id", names)),
        aliases={name: name for name in names if name in unassigned or name in ROLES or name in id_columns}
        | {column: column for column in roles.values()}
        | roles
        | {name.removeprefix(FEATURE_PREFIX): name for name in names if name.startswith(FEATURE_PREFIX)},
        unassigned=tuple(unassigned),
    )
    columns = unassigned if format.features is None else _match_patterns(names, format.features)
    return replace(
        layout.with_features(columns + layout.get_columns("user_id")),
        numeric=frozenset(map(layout.get_feature_name, _match_patterns(names, format.numeric))),
        lists=frozenset(map(layout.get_feature_name, _match_patterns(names, format.lists))),
    )
