"""Generates the flags for a log, a scenario and a world from their declarations, and reads their values."""

import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from replay.files import validate_output_paths
from replay.logs.options import FLAGS, get_flag_name
from replay.process import load_libraries
from replay.scenario import Scenario, format_flag, read_config
from replay.scenario.settings import merge_settings
from simulator.errors import InputError
from simulator.parsing import parse_pairs
lazy from replay.logs import Log, read_log

Flags = dict[str, Any]  # keyed by parameter name

_LOG_HELP = "A file, folder or glob of impressions, or - for standard input. Required; repeats."
_METAVARS = {
    "arms": "A,B",
    "arm": "NAME:SETTINGS",
    "by": "COLUMN",
    "features": "A,B",
    "fault": "FAULT",
    "warmup": "LENGTH",
    "click_delay": "DELAY",
}
_REPEATABLE_SETTINGS = ("arm", "by", "fault")


def make_flag(panel: str, name: str, metavar: str, text: str, show_default: bool = False, **options: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=show_default, **options)


def add_flag_groups(function: Callable[..., None], groups: dict[str, Flags]) -> Callable[..., None]:
    """Wrap `function` for Typer, with a parameter for each flag in `groups`.

    The parameter with a group's name receives a dict of its flags that were passed. Groups may share a flag.
    """
    declared = [parameter for name, parameter in signature(function).parameters.items() if name not in groups]

    def invoke(**values: Any) -> None:
        arguments = {parameter.name: values[parameter.name] for parameter in declared}
        for group, flags in groups.items():
            arguments[group] = {name: values[name] for name in flags if values[name] is not None}
        function(**arguments)

    parameters = {parameter.name: parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in declared}
    for flags in groups.values():
        for name, annotation in flags.items():
            parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    invoke.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
    invoke.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return invoke


def define_log_flags() -> Flags:
    annotations: Flags = {"log": Annotated[list[str] | None, make_flag("Log", "--log", "PATH", _LOG_HELP)]}
    for keyword, declaration in FLAGS.items():
        value_type = list[str] if declaration.repeatable else str
        typer_option = make_flag("Log", get_flag_name(keyword), declaration.metavar, declaration.help)
        annotations[keyword] = Annotated[value_type | None, typer_option]
    return annotations


def parse_mapping(flag_name: str, syntax: str, entries: list[str]) -> dict[str, str]:
    """Parse the `key=value` entries of a flag. `syntax`, such as `ROLE=NAME`, appears in the error message."""
    usage = f"write {flag_name} {syntax}, once for each {syntax.partition('=')[0].lower()}."
    return dict(parse_pairs(entries, lambda entry: f"{flag_name} {entry}: {usage}"))


def open_log(flags: Flags, *outputs: Path | None, strict: bool = True) -> Log:
    """Read the log that `flags` describe, and check that no path in `outputs` is one of its files."""
    if "log" not in flags:
        raise InputError("Name the log with --log PATH.")
    options = dict(flags)
    for keyword, declaration in FLAGS.items():
        if declaration.pair_syntax and keyword in flags:
            entries = flags[keyword]
            if not declaration.repeatable:
                # Split `a=1,2,b=3` only at a comma that precedes a key, since one entry may list several values.
                entries = [entry for entry in re.split(r",(?=[^,]*=)", entries) if entry]
            options[keyword] = parse_mapping(get_flag_name(keyword), declaration.pair_syntax, entries) or None
    log = read_log(options.pop("log"), ask=strict, **options)
    validate_output_paths(filter(None, outputs), log.files)
    return log


def _get_metavar(name: str, default: object) -> str:
    if name in _METAVARS and not isinstance(default, int):
        return _METAVARS[name]
    if isinstance(default, str):
        return "DURATION" if default[:1].isdigit() else "NAME"
    return "N" if isinstance(default, int) else "NUMBER"


def format_default(default: Any) -> str:
    if isinstance(default, list | tuple):
        return ",".join(default)
    return "" if default is None else str(default)


def define_setting_flags(model: type[BaseModel], *names: str, without: str = "") -> Flags:
    """Return a flag for each field in `names`, by default all. Flags take strings, which `model` validates."""
    flags = {}
    for name, field in model.model_fields.items():
        default_text = format_default(field.default)
        help_text = f"{field.description} Default: {default_text}." if default_text else str(field.description)
        panel = str(field.json_schema_extra["group"])  # type: ignore[index]
        typer_option = make_flag(panel, format_flag(name), _get_metavar(name, field.default), help_text)
        value_type = list[str] if name in _REPEATABLE_SETTINGS else str
        flags[name] = Annotated[value_type | None, typer_option]
    return {name: flags[name] for name in names or flags if name != without}


def load_settings(config: Path | None, flags: Flags) -> tuple[Flags, Any]:
    """Return the settings of `config` overridden by `flags`, and its `vary` table."""
    settings = read_config(config) if config else {}
    vary = settings.pop("vary", {})
    return merge_settings(settings, flags), vary


def load_scenario(config: Path | None, flags: Flags) -> Scenario:
    scenario = Scenario(**load_settings(config, flags)[0])
    if not scenario.plugins:
        load_libraries(scenario.models)
    return scenario
