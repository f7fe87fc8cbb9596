"""Parses and formats durations and timestamps. Simulated time is integer microseconds, UTC."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from simulator.errors import InputError

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_DURATION = 36_500 * DAY
# Later than any event, yet safe to add a duration to.
NEVER = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000, "us": 1}
_TERM = r"(\d+\.?\d*|\.\d+)\s*(ms|us|[wdhms])\s*"


def parse_duration(text: str) -> int:
    """Return the microseconds in text such as `500ms`, `10m`, `1h30m` or `0`."""
    text = text.strip()
    if text == "0":
        return 0
    if not re.fullmatch(f"(?:{_TERM})+", text):
        raise InputError(f"{text!r} is not a duration. Write a number and a unit, as in 500ms, 30s, 10m, 6h or 1d.")
    duration_us = round(sum(Fraction(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text)))
    if duration_us > MAX_DURATION:
        raise InputError(f"{text} exceeds the maximum duration of 100 years.")
    return duration_us


def parse_offset(text: str) -> int:
    """Parse a duration with an optional sign."""
    text = text.strip()
    return -parse_duration(text[1:]) if text.startswith(("-", "−")) else parse_duration(text.removeprefix("+"))


def normalize_duration(value: object) -> str:
    """Return the canonical text of a duration, so that `60s` and `1m` are the same setting."""
    return format_duration(parse_duration(str(value)))


def validate_positive(duration: str) -> str:
    if duration == "0":
        raise InputError("Expected a duration longer than 0, got 0.")
    return duration


def format_duration(duration_us: int) -> str:
    """Return exact text that `parse_duration` accepts: `36h`, `500ms` or `8d14h4m`."""
    if duration_us <= 0:
        return f"-{format_duration(-duration_us)}" if duration_us else "0"
    units = {unit: unit_us for unit, unit_us in _UNITS.items() if unit != "w"}
    unit, unit_us = next((unit, unit_us) for unit, unit_us in units.items() if duration_us % unit_us == 0)
    if duration_us < 100 * unit_us:
        return f"{duration_us // unit_us}{unit}"
    text = ""
    for unit, unit_us in units.items():
        count, duration_us = divmod(duration_us, unit_us)
        text += f"{count}{unit}" if count else ""
    return text


def format_approx_duration(duration_us: float) -> str:
    """Return the duration rounded to one decimal of its largest unit, such as `2.5h`."""
    unit = next((unit for unit in ("d", "h", "m", "s") if abs(duration_us) >= _UNITS[unit]), "ms")
    return f"{round(duration_us / _UNITS[unit], 1):g}{unit}" if duration_us else "0s"


def format_time(time_us: int) -> str:
    """Return the timestamp as ISO 8601 in UTC."""
    return (_EPOCH + timedelta(microseconds=int(time_us))).isoformat().replace("+00:00", "Z")


def parse_time(text: str) -> int:
    """Parse an ISO 8601 timestamp into microseconds. The default time zone is UTC."""
    time = datetime.fromisoformat(text)
    return (time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)
