"""The user-facing exception."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input or usage. The message names the location, the cause and the fix."""


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `value`, or lists all `choices`."""
    choices = list(choices)
    matches = get_close_matches(value, choices, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(choices)}."
