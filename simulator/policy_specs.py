"""Parses the value of `--policy` into a `PolicySpec`. This module loads no NumPy and imports no plug-in."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache, partial
from typing import Any

from policies.priorities import PRIORITIES
from policies.rules import RULES, Duration, RuleSpec, Span
from simulator.durations import normalize_duration, validate_positive
from simulator.errors import InputError, suggest_choice
from simulator.parsing import parse_count, parse_fields, parse_parameters
from simulator.plugins import PluginSpec

POLICY_HELP = (
    f"Who gets an ad. A priority, paced to --keep: {', '.join(PRIORITIES)}. "
    f"A rule, applied exactly: {', '.join(rule.example for rule in RULES.values())}. Or module:factory."
)


@dataclass(frozen=True)
class PrioritySpec:
    """A built-in priority, by its key in `PRIORITIES`."""

    name: str

    def __str__(self) -> str:
        return self.name


# `str(spec)` is the canonical text, which scenarios store. A plug-in is a priority or a rule; only loading it tells.
type PolicySpec = PrioritySpec | RuleSpec | PluginSpec


@cache
def parse_policy(text: str) -> PolicySpec:
    if text in PRIORITIES:
        return PrioritySpec(text)
    if _is_plugin_text(text):
        return PluginSpec.parse("policy", text)
    if is_rule_text(text):
        return _parse_rule(text)
    name, colon, _ = text.partition(":")
    if colon and name in PRIORITIES:
        raise InputError(f"{name} takes no parameters. The rules with parameters are {', '.join(RULES)}.")
    if colon and "=" in text:
        raise InputError(f"{name!r} is not a rule. {suggest_choice(name, RULES)}")
    raise InputError(
        f"{text!r} is not a choice. {suggest_choice(text, {**PRIORITIES, **RULES})} "
        "Specify a plug-in as module:factory or path.py:factory."
    )


def is_rule_text(text: str) -> bool:
    """Whether unvalidated `text` has the syntax of a built-in rule. Bare `backoff` and `frequency-cap` are priorities.

    This is for merging settings before validation, when the rule may still lack parameters.
    """
    return text.partition(":")[0].strip() in RULES and text not in PRIORITIES and not _is_plugin_text(text)


def replace_parameters(text: str, changes: Mapping[str, str]) -> str:
    """Return the canonical text of a rule with `changes` applied. `text` may lack the parameters in `changes`."""
    if not (text in RULES or is_rule_text(text)):
        raise InputError(f"--policy {text} has no parameters. The rules with parameters are {', '.join(RULES)}.")
    return str(_parse_rule(text, changes))


def _is_plugin_text(text: str) -> bool:
    """A user's module may have a rule's name: `backoff:Mine` is a plug-in, but `backoff:after` is an invalid rule."""
    source, _, factory = text.rpartition(":")
    rule_keys = RULES[source].__annotations__ if source in RULES else ()
    return source == "object" or (bool(source) and factory.isidentifier() and factory not in rule_keys)


def _parse_rule(text: str, changes: Mapping[str, str] = frozendict()) -> RuleSpec:
    rule_class = RULES[text.partition(":")[0].strip()]
    name, parameters = parse_parameters(text, rule_class.example)
    parsers = {field.name: _PARSERS[field.type] for field in fields(rule_class)}
    required_keys = [field.name for field in fields(rule_class) if field.default is MISSING]
    return rule_class(**parse_fields(name, {**parameters, **changes}, parsers, required_keys, rule_class.example))


def _parse_column(text: str) -> str:
    if not text:
        raise InputError("Expected a column name.")
    return text


def _parse_positive_duration(text: str) -> str:
    return validate_positive(normalize_duration(text))


def parse_span(text: str) -> str:
    """Return `session`, or the canonical text of a positive duration."""
    try:
        return text if text == "session" else _parse_positive_duration(text)
    except InputError as error:
        raise InputError(f"{error} Or write session.") from None


_PARSERS: dict[Any, Callable[[str], Any]] = {
    int: partial(parse_count, minimum=1),
    Duration: _parse_positive_duration,
    Span: parse_span,
    str | None: _parse_column,
}
