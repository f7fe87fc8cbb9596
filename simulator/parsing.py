"""Parsers for the syntax that several options share: `key=value` pairs and percentages. This module loads no NumPy."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from fractions import Fraction
from typing import Any

from simulator.errors import InputError, suggest_choice

_PERCENTAGE = re.compile(r"\s*(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*%\s*")


def parse_pairs(
    items: Iterable[str], format_error: Callable[[str], str], repeatable: Container[str] = ()
) -> list[tuple[str, str]]:
    """Split each `key=value` item. Keys are stripped of whitespace; values are not.

    Raises `InputError(format_error(item))` if an item has no `=`, or repeats a key that is not in `repeatable`.
    """
    pairs: list[tuple[str, str]] = []
    for item in items:
        key, separator, value = item.partition("=")
        key = key.strip()
        if not separator or (key in dict(pairs) and key not in repeatable):
            raise InputError(format_error(item))
        pairs.append((key, value))
    return pairs


def parse_parameters(text: str, example: str, repeatable: Container[str] = ()) -> tuple[str, dict[str, str]]:
    """Split `name:key=value,...` into its name and parameters. Of a `repeatable` key, the last value applies."""
    name, _, parameters = text.partition(":")
    error_message = f"In {text!r}, give each key once, as key=value: {example}"
    pairs = parse_pairs(filter(str.strip, parameters.split(",")), lambda _: error_message, repeatable)
    return name.strip(), {key: value.strip() for key, value in pairs}


def parse_fields(
    name: str,
    parameters: Mapping[str, str],
    parsers: Mapping[str, Callable[[str], Any]],
    required_keys: Iterable[str],
    example: str,
) -> dict[str, Any]:
    """Convert each of the `parameters` of the rule or fault `name` with the parser for its key."""
    values = {}
    for key, text in parameters.items():
        if key not in parsers:
            raise InputError(f"{name} has no key {key!r}. {suggest_choice(key, parsers)}")
        try:
            values[key] = parsers[key](text)
        except InputError as error:
            raise InputError(f"{name} has {key}={text}. {error}") from None
    if missing_keys := [f"{key}=" for key in required_keys if key not in parameters]:
        raise InputError(f"{name} needs {' and '.join(missing_keys)}, as in {example}")
    return values


def parse_count(text: str, minimum: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < minimum:
        raise InputError(f"Expected an integer from {minimum} to 999999999.")
    return int(text)


def parse_percent(value: object) -> Fraction | None:
    """Return the exact number in a non-negative percentage, such as 5/2 for `"2.5%"`, or None for any other value."""
    match = _PERCENTAGE.fullmatch(value) if isinstance(value, str) else None
    return Fraction(match[1]) if match else None
