"""Parses times in any supported format to microseconds since the Unix epoch, in UTC."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from replay.logs.values.arrays import (
    ValueParseError,
    cast_strictly,
    get_valid_mask,
    keep_where,
    require_all,
    to_arrow,
    to_numpy,
    to_string_array,
)
from replay.logs.values.scalars import (
    is_numeric_type,
    match_regex,
    matches_all,
    parse_floats,
    to_strings,
    to_trimmed_strings,
    try_parse_floats,
    try_parse_integers,
)
from simulator.durations import DAY, HOUR, MINUTE, NEVER, SECOND
from simulator.errors import InputError
from simulator.events import IntArray

_UNITS_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MIN_US, _MAX_US = -25_567 * DAY, 106_000 * DAY  # the years 1900 and 2260
_COMPACT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}
_COMPACT_REGEX = r"^20[0-3]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\d{3})?)?)?)?$"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATETIME_REGEX = (
    r"(?i)^(?:[a-z]{3,9},\s*)?(?P<a>\d{1,4}|[a-z]{3,9})(?P<separator>[-/. ])\s*"
    r"(?P<b>\d{1,2}|[a-z]{3,9})[-/., ]+(?P<c>\d{1,4})"
    r"(?:(?:[-T_]|,?\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
    r"[\s\x{202f}]*(?P<am_pm>[ap]m)?\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
_INVALID_TIME_CAUSE = (
    "is not a time. Use ISO 8601, as in 2025-03-04T09:30:00Z, or epoch time, "
    "or set the pattern, as in --time-format '%d/%m/%Y %H:%M:%S'."
)
PRECISION_LOSS_HINT = "Spreadsheets and 32-bit floats round large numbers. Export the times again as text or integers."
_ZONE_REGEX = r"^(?P<time>.*\d)\s*[ \[](?P<zone>[A-Z][A-Za-z]+/[A-Za-z_/+\d-]+)\]?$"
_SENTINEL_REGEX = r"^(0000-00-00|0001-01-01|9999-12-31|-1$|0$)"  # what databases write for "never"
_TIME_OF_DAY_REGEX = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s*([ap]m)?\s*(Z|UTC|[-+]\d\d:?\d*)?$"
_OUT_OF_RANGE_CAUSE = "is outside the years 1900 to 2260."

type _DayFirstCheck = Callable[[], bool | None]  # scans all of the log's dates, so it is called only if needed


@dataclass(frozen=True)
class TimeParser:
    description: str
    _parse: Callable[[pa.Array], IntArray]
    is_unit_inferred: bool = False

    def __call__(self, array: pa.Array) -> IntArray:
        """Return the times in microseconds, with `NEVER` for nulls."""
        if array.null_count == len(array):
            return np.full(len(array), NEVER)
        times = _convert_datetimes(array) if _is_datetime_type(array.type) else self._parse(array)
        require_all(((times >= _MIN_US) & (times < _MAX_US)) | (times == NEVER), _OUT_OF_RANGE_CAUSE)
        return times


def mask_sentinel_times(array: pa.Array) -> pa.Array:
    """Replace the sentinel dates that mean "no click", such as 9999-12-31, with null."""
    if is_numeric_type(array.type):
        return array
    return keep_where(array, ~match_regex(to_trimmed_strings(array), _SENTINEL_REGEX))


def are_times_of_day(array: pa.Array) -> bool:
    text = to_trimmed_strings(array[:64]).drop_null()
    return bool(len(text) and match_regex(text, _TIME_OF_DAY_REGEX).all())


def join_date_and_time(dates: pa.Array, times: pa.Array) -> pa.Array:
    """Concatenate `dates` and `times` into one string column. A time may be just an hour."""
    dates = pc.replace_substring_regex(to_trimmed_strings(dates), r"[ T]00:00:00(\.0+)?Z?$", "")
    dates = pc.replace_substring_regex(dates, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
    times = pc.replace_substring_regex(to_trimmed_strings(times), r"^\d\d?$", r"\0:00")
    return pc.binary_join_element_wise(dates, times, to_string_array([" "])[0])


def validate_time_format(time_format: str | None) -> None:
    if time_format and "%" not in time_format and time_format not in (*_UNITS_NS, "excel"):
        expected = "s, ms, us, ns, excel or a strptime pattern such as '%d/%m/%Y %H:%M:%S'"
        raise InputError(f"--time-format must be {expected}, got {time_format!r}.")


def infer_time_parser(
    array: pa.Array, time_format: str | None, default_format: str | None, is_day_first: _DayFirstCheck, optional: bool
) -> TimeParser | None:
    """Return the parser for a column that starts with `array`, or None if `array` contains no time."""
    if _is_datetime_type(array.type):
        return TimeParser("timestamps", _convert_datetimes)
    array = mask_sentinel_times(array) if optional else array
    sample = to_trimmed_strings(array).drop_null()
    if not len(sample):
        return None
    first_index = get_valid_mask(array).argmax()
    if are_times_of_day(sample):
        raise ValueParseError(first_index, "has no date. Add the date column: --column timestamp=DATE+TIME.")
    if matches_all(sample[:64], r"^\d([.,]\d{1,7})?E\+(09|1\d)$"):
        raise ValueParseError(first_index, f"has lost digits. {PRECISION_LOSS_HINT}")
    # Ignore a pattern without date directives: times of day are joined to their dates and parsed by default rules.
    time_format = None if time_format and re.fullmatch(r"(%[HIMSfpzT]|[^%a-z])+", time_format) else time_format
    pattern = time_format if time_format and "%" in time_format else None
    if pattern and pattern not in (*_COMPACT_FORMATS.values(), "%y%m%d%H"):
        return TimeParser(f"times as {pattern}", partial(_parse_strptime, pattern=pattern))
    if try_parse_floats(sample[:1]) is None and not pattern:
        return TimeParser("dates and times", partial(_parse_strings, is_day_first=is_day_first))
    if pattern := pattern or (None if time_format else default_format):
        return TimeParser(f"times as {pattern}", partial(_parse_compact, pattern=pattern))
    if time_format:
        return TimeParser(f"times in {time_format}", partial(_parse_epoch, unit=time_format))
    return _infer_numeric_parser(array, sample)


def _infer_numeric_parser(array: pa.Array, sample: pa.Array) -> TimeParser | None:
    values = parse_floats(array)
    index = (values > 0).argmax()
    values = values[values > 0]
    if not len(values):
        return None
    if matches_all(sample, _COMPACT_REGEX):
        pattern = _COMPACT_FORMATS[len(sample[0].as_py())]
        if pattern == "%Y%m%d%H":
            raise ValueParseError(index, f"may be a date and hour, or epoch seconds. Use --time-format {pattern} or s.")
        return TimeParser(f"times as {pattern}", partial(_parse_compact, pattern=pattern))
    if values.min() > 36_526 and values.max() < 55_000 and (values % 1).any():
        raise ValueParseError(index, "may be a spreadsheet serial date, or seconds. Use --time-format excel or s.")
    median = np.sort(values)[len(values) // 2]
    unit = next((unit for unit, unit_ns in _UNITS_NS.items() if median * unit_ns < 1e20), "ns")
    parse = partial(_parse_epoch, unit=unit, is_inferred=True, is_recent=median * _UNITS_NS[unit] > 1e18)
    return TimeParser(f"epoch {unit}", parse, is_unit_inferred=True)


def _is_datetime_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def _convert_datetimes(array: pa.Array) -> IntArray:
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = array.view(pa.int64())
    return to_numpy(ticks, NEVER).copy() if array.type.unit == "us" else _parse_epoch(ticks, array.type.unit)


def _parse_epoch(array: pa.Array, unit: str, is_inferred: bool = False, is_recent: bool = False) -> IntArray:
    if unit == "excel":  # serial dates have at most millisecond precision
        return _parse_epoch(to_arrow(np.rint((parse_floats(array) - 25_569) * 86_400_000)), "ms")
    unit_ns = _UNITS_NS[unit]
    integers = try_parse_integers(array)
    values: np.ndarray
    if integers is None:
        values = parse_floats(array)
        valid_mask = ~np.isnan(values)
        values = np.where(valid_mask, values, 0)
    else:
        values, valid_mask = to_numpy(integers, 0), get_valid_mask(integers)
    limit = _MAX_US * 1000 // unit_ns
    cause = f"does not fit the column's other times (epoch {unit}). Correct it, or use --time-format s, ms, us or ns."
    require_all((values < limit) & (values > -limit), cause if is_inferred else _OUT_OF_RANGE_CAUSE)
    if is_recent and values.min() < 5e15 / unit_ns:
        for larger_ns in (other_ns for other_ns in _UNITS_NS.values() if other_ns > unit_ns):
            require_all((values < 1e18 / larger_ns) | (values > 2.5e18 / larger_ns), cause)
    if integers is None:
        times = np.rint(values * (unit_ns / 1000)).astype(np.int64)
    else:
        times = values // 1000 if unit == "ns" else values * (unit_ns // 1000)
    return times if valid_mask.all() else np.where(valid_mask, times, NEVER)


def _parse_compact(array: pa.Array, pattern: str) -> IntArray:
    """Parse times without separators, such as 20130606124417888."""
    cause = f"is not a time of the form {pattern}."
    text = to_trimmed_strings(array)
    century = "20" if pattern.startswith("%y") else ""
    width = next(width for width, candidate in _COMPACT_FORMATS.items() if candidate == pattern.replace("%y", "%Y"))
    min_digits = width - len(century)
    max_digits = 20 if pattern.endswith("%f") else min_digits  # %f accepts 3 to 6 fractional digits
    require_all(match_regex(text, rf"^\d{{{min_digits},{max_digits}}}$"), cause)
    text = pc.ascii_rpad(pc.binary_replace_slice(text, 0, 0, century), 17, "0")
    for offset, separator in ((14, "."), (12, ":"), (10, ":"), (8, "T"), (6, "-"), (4, "-")):
        text = pc.binary_replace_slice(text, offset, offset, separator)
    return _convert_datetimes(cast_strictly(text, pa.timestamp("us"), cause))


def _parse_strptime(array: pa.Array, pattern: str) -> IntArray:
    text = to_trimmed_strings(array)
    try:
        parsed = pa.array(pd.to_datetime(text.to_pandas(), format=pattern, utc=True, errors="coerce"))
    except (ValueError, re.error) as error:
        raise InputError(f"--time-format {pattern!r} is not a strptime pattern: {error}.") from None
    times, unparsed = _convert_datetimes(parsed), np.flatnonzero(get_valid_mask(text) & ~get_valid_mask(parsed))
    try:  # the pattern may be meant for another column or file, so also accept ISO 8601
        times[unparsed] = _parse_strings(text.take(to_arrow(unparsed)), lambda: None)
    except ValueParseError as error:
        raise ValueParseError(unparsed[error.index], f"does not match --time-format {pattern!r}.") from None
    return times


def _parse_strings(array: pa.Array, is_day_first: _DayFirstCheck) -> IntArray:
    text = to_strings(array)
    for normalize in (lambda text: text, to_trimmed_strings):
        text = normalize(text)
        for data_type in (pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.timestamp("ns", "UTC"), pa.timestamp("ns")):
            try:
                text[:256].cast(data_type)  # a failing cast is slow, so try a sample first
                return _convert_datetimes(text.cast(data_type))
            except pa.ArrowInvalid:
                continue
    if not get_valid_mask(zoned := pc.extract_regex(text, _ZONE_REGEX)).any():
        return _parse_with_regex(text, is_day_first)
    times = _parse_with_regex(pc.replace_substring_regex(text, _ZONE_REGEX, r"\1"), is_day_first)
    zones = keep_where(zoned.field("zone"), get_valid_mask(zoned))
    for zone in pc.unique(zones.drop_null()):
        zone_mask = to_numpy(pc.equal(zones, zone), False)
        times[zone_mask] = _convert_to_utc(to_arrow(times, zone_mask).view(pa.timestamp("us")), zone.as_py())[zone_mask]
    return times


def _convert_to_utc(local: pa.Array, zone: str) -> IntArray:
    try:
        earliest, latest = (
            to_numpy(pc.assume_timezone(local, zone, ambiguous=resolution, nonexistent=resolution), 0)
            for resolution in ("earliest", "latest")
        )
    except pa.ArrowInvalid:
        raise ValueParseError(get_valid_mask(local).argmax(), f"has the unknown time zone {zone}.") from None
    require_all(earliest == latest, "is ambiguous: the clocks changed in that hour. Export the times in UTC.")
    return earliest


def _parse_with_regex(text: pa.Array, is_day_first: _DayFirstCheck) -> IntArray:
    groups, valid_mask = pc.extract_regex(text, _DATETIME_REGEX), get_valid_mask(text)
    require_all(get_valid_mask(groups) | ~valid_mask, _INVALID_TIME_CAUSE)

    def parse_group(name: str) -> IntArray:
        """Return group `name` as integers: 0 if it is absent, and the negated month number for a month name."""
        encoded = pc.dictionary_encode(groups.field(name))
        tokens = [token.lower() for token in encoded.dictionary.to_pylist()]
        values = [
            -_MONTHS.index(token[:3]) - 1 if token[:3] in _MONTHS else int(token) if token.isdigit() else 0
            for token in tokens
        ]
        return np.array(values)[to_numpy(encoded.indices, 0)]

    def match_group(name: str, pattern: str) -> np.ndarray:
        return match_regex(groups.field(name), pattern)

    a, b, c = parse_group("a"), parse_group("b"), parse_group("c")
    year_first_mask = a > 99
    day_first_mask = (b < 0) | ((a > 0) & match_group("separator", r"\."))
    is_ambiguous = valid_mask & ~year_first_mask & ~day_first_mask & (a > 0)
    if is_ambiguous.any():
        if (day_first := is_day_first()) is None:
            raise ValueParseError(
                is_ambiguous.argmax(),
                "may have the day or the month first, and no other date resolves the order. "
                "Set it, as in --time-format '%d/%m/%Y %H:%M:%S' or '%m/%d/%Y %H:%M:%S'.",
            )
        day_first_mask |= is_ambiguous & day_first
    year = np.where(year_first_mask, a, np.where(c < 100, 2000 + c, c))
    month = np.abs(np.where(year_first_mask | day_first_mask, b, a))
    day = np.where(year_first_mask, c, np.where(day_first_mask, a, b))
    hour, minute, second = parse_group("hour"), parse_group("minute"), parse_group("second")
    is_12_hour = match_group("am_pm", ".")
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1)
    is_valid = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
    is_valid &= (hour <= np.where(is_12_hour, 12, 23)) & (minute < 60) & (second <= 60)
    is_valid &= year_first_mask | (c > 99) | ~match_group("separator", "-") | (b < 0)  # 25-03-04 may be year-first
    require_all(is_valid | ~valid_mask, _INVALID_TIME_CAUSE)
    hour = np.where(is_12_hour, hour % 12 + 12 * match_group("am_pm", "[pP]"), hour)
    offset_us = parse_group("hours") * HOUR + parse_group("minutes") * MINUTE
    offset_us = np.where(match_group("sign", "-"), -offset_us, offset_us)
    fraction = to_numpy(pc.ascii_rpad(groups.field("fraction"), 6, "0").cast(pa.int64()), 0)
    times = dates.astype(np.int64) * DAY + hour * HOUR + minute * MINUTE + second * SECOND + fraction - offset_us
    return np.where(valid_mask, times, NEVER)


def infer_day_first(columns: Iterable[pa.Array]) -> bool | None:
    """Infer the field order from the first unambiguous date, such as 25/03/2025. Return None if there is none."""
    for column in columns:
        text = to_trimmed_strings(column).drop_null()
        for day_first, pattern in ((True, r"^(1[3-9]|[23]\d)[-/ ]\d"), (False, r"^\d\d?[-/ ](1[3-9]|[23]\d)\D")):
            if match_regex(text, pattern).any():
                return day_first
    return None
