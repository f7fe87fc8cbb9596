"""The baseline file. Users keep it in their repositories and edit it, so every later release must open it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from replay.metrics.registry import GATE_METRICS
from replay.results.migrations import migrate_baseline
from replay.scenario import PRESETS, Scenario
from simulator.errors import InputError, suggest_choice

FORMAT = 1
DEFAULT_TOLERANCES = {name: metric.tolerance for name, metric in GATE_METRICS.items() if metric.tolerance is not None}


def _validate_tolerance(value: Any) -> float | str:
    # Stricter than `parse_percent`: a typo such as "1e2%" must not disable a check.
    if isinstance(value, str) and re.fullmatch(r"off|(\d+\.?\d*|\.\d+) ?%", value):
        return value
    if type(value) in (int, float) and 0 <= value < float("inf"):
        return value
    raise InputError(f'{json.dumps(value)} is not a tolerance. Use a number (0.01), a percentage ("1%") or "off".')


Tolerance = Annotated[float | str, PlainValidator(_validate_tolerance)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class LogIdentity(_StrictModel):
    """`fingerprint` identifies the log. The other fields explain a mismatch."""

    fingerprint: str
    impressions: int
    clicks: int
    users: int
    features: list[str]
    quantities: list[str]
    click_delay: str | None = None


class Limit(_StrictModel):
    min: float | None = None
    max: float | None = None


class Baseline(_StrictModel):
    """A key of `tolerances` or `limits` is a metric, or `arm.metric` for one arm."""

    format: int = FORMAT
    versions: dict[str, str]
    log: LogIdentity
    scenario: dict[str, Any]  # every setting, so that a change of default cannot affect the run
    scored: int  # impressions after the warm-up
    metrics: dict[str, Annotated[dict[str, int | float | None], Field(min_length=1)]] = Field(min_length=1)
    tolerances: dict[str, Tolerance] = {}
    limits: dict[str, Limit] = {}

    @model_validator(mode="after")
    def _validate_metric_keys(self) -> Self:
        scenario = Scenario(**self.scenario)
        recorded = [f"{arm}.{metric}" for arm, values in self.metrics.items() for metric in values]
        for section, keys in ("metrics", recorded), ("tolerances", self.tolerances), ("limits", self.limits):
            validate_metric_keys(section, keys, scenario)
        return self

    def get_tolerance(self, arm: str, metric: str) -> float | str:
        return self.tolerances.get(f"{arm}.{metric}", self.tolerances.get(metric, DEFAULT_TOLERANCES[metric]))

    def get_limit(self, arm: str, metric: str) -> Limit:
        """Return the metric's limit, with each bound overridden by that of `arm.metric`."""
        arm_limit = self.limits.get(f"{arm}.{metric}", Limit())
        return self.limits.get(metric, Limit()).model_copy(update=arm_limit.model_dump(exclude_none=True))

    def format_json(self) -> str:
        """Return the file's text, with one value on each line for readable diffs."""
        limits = {key: limit.model_dump(exclude_none=True) for key, limit in self.limits.items()}
        return json.dumps(self.model_dump() | {"limits": limits}, indent=2, ensure_ascii=False) + "\n"


def validate_metric_keys(location: str, keys: Iterable[str], scenario: Scenario) -> None:
    """Each of `keys` must be a metric, or `arm.metric` for an arm of `scenario` or a preset."""
    arms = [*(table.name for table in scenario.arm), *PRESETS]
    arm_keys = [f"{arm}.{metric}" for arm in arms for metric in GATE_METRICS]
    for key in keys:
        if key not in (choices := arm_keys if "." in key else GATE_METRICS):
            raise InputError(f"{location}: there is no metric {key!r}. {suggest_choice(key, choices)}")


def read_baseline(path: Path) -> Baseline:
    try:
        stored = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except FileNotFoundError:
        raise InputError(f"There is no baseline at {path}. Write one with --update.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a JSON baseline: {error}. Fix it, or remove it and use --update.") from error
    if not isinstance(stored, dict) or not {"format", "metrics"} <= stored.keys():
        raise InputError(f"{path} is not a baseline. Name another file, and write it with --update.")
    if stored["format"] != FORMAT:
        raise InputError(f"{path} has format {stored['format']}, but this release reads {FORMAT}. Upgrade adreplay.")
    migrate_baseline(stored)
    try:
        return Baseline.model_validate(stored)
    except ValidationError as error:
        first_error = error.errors()[0]
    location = f" at {'.'.join(map(str, first_error['loc']))}" if first_error["loc"] else ""
    raise InputError(f"In {path}{location}: {first_error.get('ctx', {}).get('error') or first_error['msg']}")


def _reject_duplicate_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """`json.loads` keeps the last of duplicate keys, which would silently undo a user's edit."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"an object has the duplicate key {key!r}")
        values[key] = value
    return values
