"""A scenario and its arms. An arm is a name and a set of settings; its preset selects those that it inherits."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import PlainSerializer, PlainValidator, model_validator

from replay.scenario.settings import RunSettings, Settings, merge_settings, restrict_to
from simulator.errors import InputError, suggest_choice
from simulator.parsing import parse_pairs
from simulator.plugins import PluginSpec
from simulator.policy_specs import is_rule_text
from simulator.settings import define_setting, format_flag, normalize_keys
from simulator.specs import LightGbmFile, ModelSpec


class Preset(NamedTuple):
    withholds: bool  # whether it may show fewer ads than the log has
    learns: bool  # whether its model is updated after the warm-up
    feedback: bool  # whether it uses the feedback features and the scenario's policy


PRESETS = {
    "static": Preset(withholds=False, learns=False, feedback=False),
    "trimmed": Preset(withholds=True, learns=False, feedback=False),
    "online": Preset(withholds=True, learns=True, feedback=False),
    "feedback": Preset(withholds=True, learns=True, feedback=True),
}
_VOLUME_SETTINGS = ("policy", "keep", "min_score")  # an arm that sets one of these sets its own volume
_EXAMPLE = "--arm production:preset=static,model=column:pctr"
_ARM_KEYS = ["preset", *(format_flag(name)[2:] for name in Settings.model_fields)]
# A comma starts the next setting only before a setting's name: rules, faults and lists have commas of their own.
_SETTING_SEPARATOR = re.compile(rf",(?=\s*(?:{'|'.join(_ARM_KEYS).replace('-', '[-_]')})\s*=)")


class ArmSettings(Settings):
    """An arm's effective settings. For example, an arm that shows every ad has a `keep` of 1."""

    name: str
    preset: Annotated[str, restrict_to(*PRESETS)] = "feedback"
    overridden_names: frozenset[str]

    @property
    def learns(self) -> bool:
        return PRESETS[self.preset].learns

    @property
    def uses_feedback(self) -> bool:
        return PRESETS[self.preset].feedback

    @property
    def matches_volume(self) -> bool:
        """Whether the arm matches another arm's volume, and so is paced to that of a rule if there is one."""
        preset = PRESETS[self.preset]
        return preset.withholds and not preset.feedback and self.overridden_names.isdisjoint(_VOLUME_SETTINGS)


@dataclass(frozen=True)
class ArmTable:
    """An arm as the user defined it."""

    name: str
    settings: tuple[tuple[str, Any], ...] = ()

    def resolve(self, shared: Settings) -> ArmSettings:
        """Return the arm's effective settings, inheriting from `shared`."""
        overrides = dict(self.settings)
        preset_name = overrides.get("preset", self.name if self.name in PRESETS else "feedback")
        preset = PRESETS.get(preset_name, PRESETS["feedback"])
        preset_values: dict[str, Any] = {} if preset.feedback else {"policy": "threshold"}
        if not preset.withholds and overrides.keys().isdisjoint(_VOLUME_SETTINGS):
            preset_values |= {"keep": 1.0, "min_score": None}
        elif overrides.keys() & {"policy", "keep"} and not is_rule_text(str(overrides.get("policy"))):
            preset_values["min_score"] = None
        inherited = shared.model_dump(include=set(Settings.model_fields), exclude_defaults=True)
        settings = merge_settings(inherited, preset_values | overrides | {"preset": preset_name})
        try:
            if run_keys := overrides.keys() & RunSettings.model_fields.keys():
                raise InputError(f"{format_flag(min(run_keys))} is the same for every arm. Set it for the whole run.")
            if unknown_keys := overrides.keys() - {"preset", *Settings.model_fields}:
                key = format_flag(min(unknown_keys))[2:]
                raise InputError(f"There is no setting {key!r}. {suggest_choice(key, _ARM_KEYS)}")
            return ArmSettings(**settings, name=self.name, overridden_names=frozenset(overrides))
        except InputError as error:
            raise InputError(f"In the arm {self.name}: {error}") from None

    def normalize(self, shared: Settings) -> ArmTable:
        """Return a copy with validated values in canonical form."""
        values = self.resolve(shared).model_dump()
        hashable = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        return ArmTable(self.name, tuple((name, hashable[name]) for name, _ in self.settings if name in hashable))

    def __str__(self) -> str:
        pairs = _iter_flag_pairs(dict(self.settings))
        return f"{self.name}:" + ",".join(f"{flag[2:]}={text}" for flag, text in pairs)


def format_flag_values(name: str, value: Any) -> list[str]:
    """Return `value` as command-line strings, one for each occurrence of its flag."""
    if value is None:
        return ["all" if name == "features" else "none"]
    if not isinstance(value, list | tuple):
        return [str(value)]
    return ([*value] or ["none"]) if name in ("fault", "by") else [",".join(value)]


def _iter_flag_pairs(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        for text in format_flag_values(name, value):
            yield format_flag(name), text


def _parse_arm_flag(text: str) -> tuple[str, dict[str, Any]]:
    name, _, parameters = text.partition(":")
    items = _SETTING_SEPARATOR.split(parameters) if parameters.strip() else []
    error_message = f"In {text!r}, give each setting once, as in {_EXAMPLE}"
    settings: dict[str, Any] = {}
    for key, value in parse_pairs(items, lambda _: error_message, repeatable=["fault"]):
        if key == "fault":
            settings.setdefault(key, []).append(value.strip())
        else:
            settings[key] = value.strip()
    return name, settings


def _parse_arm_tables(value: Any) -> tuple[ArmTable, ...]:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, Mapping | list | tuple):
        raise InputError(f"Define each arm in a table, such as [arm.production], or as in {_EXAMPLE}")
    tables: dict[str, ArmTable] = {}
    definitions = entries.items() if isinstance(entries, Mapping) else (_parse_arm_flag(str(text)) for text in entries)
    for name, settings in definitions:
        name = str(name).strip()
        if not re.fullmatch(r"\w[\w +-]{0,39}", name):
            raise InputError(f"{name!r} cannot name an arm. Use up to 40 letters, digits, spaces, hyphens and _.")
        if name in tables or not isinstance(settings, Mapping):
            raise InputError(f"Define the arm {name} once, in a table [arm.{name}] or as in {_EXAMPLE}")
        tables[name] = ArmTable(name, tuple(normalize_keys(settings).items()))
    return tuple(tables.values())


ArmTables = Annotated[
    tuple[ArmTable, ...],
    PlainValidator(_parse_arm_tables),
    PlainSerializer(lambda tables: {table.name: dict(table.settings) for table in tables}),
]


class Scenario(Settings, RunSettings):
    """The settings of a run. Values may be command-line strings; invalid ones raise `InputError`."""

    arm: ArmTables = define_setting(
        "Run",
        (),
        "An arm of your own, as NAME:setting=value,... It may set preset (static, trimmed, online or "
        "feedback) and any model, joiner, training or delivery setting. May be given again; the first is the baseline.",
    )

    @model_validator(mode="after")
    def _resolve_arms(self) -> Self:
        defined_names = [table.name for table in self.arm]
        valid_names = [*defined_names, *PRESETS]
        for name in self.arms:
            if name not in valid_names:
                raise InputError(f"--arms: {name!r} is not an arm. {suggest_choice(name, valid_names)}")
        if "arms" in self.model_fields_set and not self.arms:
            raise InputError(f"--arms is empty. {suggest_choice('', valid_names)}")
        names = self.arms or defined_names or list(PRESETS)
        if not defined_names:
            # Presets alone keep their declared order, in which each adds one factor to the previous one.
            names = [name for name in PRESETS if name in names]
        vars(self).update(arms=tuple(names), arm=tuple(table.normalize(self) for table in self.arm))
        return self

    def of(self, arm: str) -> ArmSettings:
        """Return the effective settings of `arm`."""
        return next((table for table in self.arm if table.name == arm), ArmTable(arm)).resolve(self)

    @property
    def models(self) -> set[ModelSpec]:
        return {self.of(arm).model_spec for arm in self.arms}

    @property
    def plugins(self) -> list[PluginSpec | LightGbmFile]:
        """The models and policies from the user's code or files, including a rule that is only a volume reference."""
        arms = [*map(self.of, self.arms), self.of("feedback")]
        models = [arm.model_spec for arm in arms if isinstance(arm.model_spec, PluginSpec | LightGbmFile)]
        policies = [arm.policy_spec for arm in arms if isinstance(arm.policy_spec, PluginSpec)]
        return list(dict.fromkeys([*models, *policies]))

    def having(self, **settings: Any) -> Self:
        """Return a copy with `settings` changed. A new `arm` replaces all defined arms."""
        changes = normalize_keys(settings)
        merged = merge_settings(self.model_dump(exclude_defaults=True), changes)
        if "arm" in changes and "arms" not in changes:
            del merged["arms"]
        return type(self)(**merged)

    def flags(self) -> list[str]:
        """Return the command-line arguments that reproduce this scenario."""
        settings = self.model_dump(exclude_defaults=True, exclude={"arm"})
        if self.arms == (tuple(table.name for table in self.arm) or tuple(PRESETS)):
            del settings["arms"]
        pairs = [*_iter_flag_pairs(settings), *(("--arm", str(table)) for table in self.arm)]
        return [argument for pair in pairs for argument in pair]


def read_config(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the settings of a TOML file by field name, including any `vary` table for sweeps."""
    try:
        return normalize_keys(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f'{path} is not UTF-8 TOML: {error}. Strings need quotes, as in window = "10m".') from error
