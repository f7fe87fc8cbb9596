"""Parses the grid of varied settings, and expands it to one scenario for each combination of values."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from replay.experiments.sweep.schema import SettingValues
from replay.scenario import Scenario
from simulator.errors import InputError, suggest_choice
from simulator.faults.specs import FaultSpec
from simulator.plugins import register_object
from simulator.policy_specs import is_rule_text, replace_parameters

MAX_RUNS = 1000
SEED_SETTINGS = {"seed", "repeats"}
_EXAMPLE = "--vary publish-every=1m,1h,1d"
# The commas inside a fault or a rule come before a key, as in backoff:after=3,rest=20m. Any other starts a new value.
_VALUE_SEPARATOR = re.compile(r",(?!\s*\w+\s*=)")
_FAULT_SEPARATOR = re.compile(r"\+(?=\s*[a-z])")  # between the faults of one run; must not match offset=+5s
_LIST_SETTINGS = ("arms", "features", "by")  # a plus joins their items, since a comma starts the next value
_SETTING_PATH = re.compile(r"(?:arm\.(?P<arm>[^.]+)\.)?(?P<setting>[^.]+)(?:\.(?P<parameter>[^.]+))?")


class Combination(NamedTuple):
    vary: SettingValues
    scenario: Scenario | str  # the error message, if the values are valid separately but not together


class SettingPath(NamedTuple):
    """A parsed `--vary` name. `arm.capped.policy.ads` is the parameter `ads` of the policy of the arm `capped`."""

    arm: str | None
    setting: str
    parameter: str | None

    @classmethod
    def parse(cls, name: str) -> SettingPath:
        match = _SETTING_PATH.fullmatch(name)
        if not match or match["setting"] == "arm" or (match["parameter"] and match["setting"] != "policy"):
            raise InputError(
                f"--vary {name} names no setting. Vary a setting (window), a rule's parameter (policy.after), "
                "or one arm's setting (arm.candidate.model)."
            )
        return cls(match["arm"], match["setting"].replace("-", "_"), match["parameter"])


def filter_names(names: Iterable[str], settings: set[str]) -> list[str]:
    """Return the `--vary` names that set one of `settings`."""
    return [name for name in names if SettingPath.parse(name).setting in settings]


def exclude_names(names: Iterable[str], settings: set[str]) -> list[str]:
    return [name for name in names if SettingPath.parse(name).setting not in settings]


def merge_grid(from_file: Any, from_flags: Mapping[str, str], pinned: Iterable[str] = ()) -> dict[str, Any]:
    """Merge a scenario file's `vary` table with the `--vary` flags, which override it, as do `pinned` settings."""
    if not isinstance(from_file, Mapping):
        raise InputError('vary must be a table. Write [vary] on a line, and below it window = ["1m", "10m"].')
    overridden = {(None, name, None) for name in pinned} | set(map(SettingPath.parse, from_flags))
    kept = {name: values for name, values in _flatten_table(from_file) if SettingPath.parse(name) not in overridden}
    return kept | dict(from_flags)


def find_first_rule(policy: str, vary: Mapping[str, Any]) -> str | None:
    """Return the first run's rule, if every run has one. `policy` may lack the parameters that are varied."""
    grid = {SettingPath.parse(name): _parse_values(name, values) for name, values in _flatten_table(vary)}
    policies = grid.get(SettingPath.parse("policy"), [policy])
    if parameters := {path.parameter: values[0] for path, values in grid.items() if path.parameter and not path.arm}:
        return replace_parameters(policies[0], parameters)
    return policies[0] if all(map(is_rule_text, policies)) else None


def expand_grid(vary: Mapping[str, Any], base: Scenario) -> list[Combination]:
    """Return the Cartesian product of `vary`, last setting fastest. Combinations with equal scenarios count once."""
    grid = {name: _parse_values(name, values) for name, values in _flatten_table(vary)}
    if not grid:
        raise InputError(f"Nothing is varied. Add {_EXAMPLE}, or a [vary] table to the --config file.")
    if len(set(map(SettingPath.parse, grid))) < len(grid):
        raise InputError("In --vary, a setting is set twice, with a hyphen and with an underscore. Keep one.")
    if (run_count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"--vary expands to {run_count:,} runs, and the limit is {MAX_RUNS:,}. Vary fewer values.")
    combinations = [_build_combination(dict(zip(grid, row, strict=True)), base) for row in product(*grid.values())]
    valid = [combination for combination in combinations if isinstance(combination.scenario, Scenario)]
    valid_values = {item for combination in valid for item in combination.vary.items()}
    distinct: dict[int | Scenario, Combination] = {}
    for index, combination in enumerate(combinations):
        # A value that is valid in no combination is a typo, so fail before any run starts.
        if not valid_values.issuperset(combination.vary.items()):
            raise InputError(f"In --vary: {combination.scenario}")
        distinct.setdefault(index if isinstance(combination.scenario, str) else combination.scenario, combination)
    return list(distinct.values())


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted names and their values. TOML parses `policy.after = [2, 3]` as a nested table."""
    for name, values in table.items():
        if isinstance(values, Mapping) and name != "fault":
            yield from _flatten_table(values, f"{prefix}{name}.")
        else:
            yield prefix + name, values


def _parse_values(name: str, values: Any) -> list[str]:
    if isinstance(values, str):
        values = _VALUE_SEPARATOR.split(values)
    elif isinstance(values, Mapping) or not isinstance(values, Iterable):
        values = [values]
    texts = [text for value in values if (text := _format_value(SettingPath.parse(name).setting, value))]
    if not texts:
        raise InputError(f"--vary {name} has no values. List them, as in {_EXAMPLE}")
    return texts


def _format_value(setting: str, value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        return "+".join(_format_value(setting, item) for item in value)
    if isinstance(value, Mapping) and setting == "fault":
        return str(FaultSpec.parse(value))
    if setting in ("model", "policy"):
        return str(register_object(value)).strip()
    return "none" if value in (None, [], ()) else str(value).strip()


def _build_combination(vary: SettingValues, base: Scenario) -> Combination:
    overrides = base.model_dump()["arm"]
    shared: dict[str, Any] = {}
    parameters: dict[str | None, SettingValues] = {}
    for name, value in vary.items():
        arm, setting, parameter = SettingPath.parse(name)
        if arm and arm not in base.arms:
            raise InputError(f"--vary {name} names no arm of this run. {suggest_choice(arm, base.arms)}")
        settings = overrides.setdefault(arm, {}) if arm else shared
        if parameter:
            parameters.setdefault(arm, {})[parameter] = value
        elif setting == "fault":
            settings[setting] = [fault.strip() for fault in _FAULT_SEPARATOR.split(value)]
        else:
            settings[setting] = value.replace("+", ",") if setting in _LIST_SETTINGS else value
    try:
        for arm in sorted(parameters, key=bool):  # the shared policy first, because an arm may inherit it
            settings = overrides[arm] if arm else shared
            policy = settings.get("policy", shared.get("policy", base.policy))
            settings["policy"] = replace_parameters(policy, parameters[arm])
        return Combination(vary, base.having(**{"arms": base.arms, "arm": overrides} | shared))
    except InputError as error:
        return Combination(vary, str(error))
