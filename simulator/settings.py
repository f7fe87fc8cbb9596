"""The base of the settings models, `Scenario` and `World`: their field types, and errors that name the flag."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from simulator.durations import normalize_duration, validate_positive
from simulator.errors import InputError, suggest_choice

DurationText = Annotated[str, BeforeValidator(normalize_duration)]
PositiveDurationText = Annotated[DurationText, AfterValidator(validate_positive)]


class SettingsModel(BaseModel):
    """Immutable settings. Keys may have hyphens or underscores; the first invalid value raises `InputError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, defer_build=True
    )

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**normalize_keys(settings))
        except ValidationError as error:
            raise InputError(_format_validation_error(type(self), error)) from None


def define_setting(group: str, default: Any, description: str, **constraints: Any) -> Any:
    """Return a field that `--help` and the reference list under `group`."""
    return Field(default, description=description, json_schema_extra={"group": group}, **constraints)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normalize_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` keyed by field name, with underscores in place of hyphens."""
    normalized: dict[str, Any] = {}
    for key, value in settings.items():
        name = key.replace("-", "_")
        if name in normalized:
            raise InputError(f"{format_flag(name)} is set twice, with a hyphen and with an underscore. Keep one.")
        normalized[name] = value
    return normalized


def _format_validation_error(model: type[BaseModel], error: ValidationError) -> str:
    details = error.errors()[0]
    cause = str(details.get("ctx", {}).get("error") or f"{details['msg']}, not {details['input']!r}.")
    if not details["loc"]:
        return cause
    name = format_flag(str(details["loc"][0]))
    if details["type"] == "extra_forbidden":
        valid_keys = [format_flag(field)[2:] for field in model.model_fields]
        return f"There is no setting {name[2:]!r}. {suggest_choice(name[2:], valid_keys)}"
    return f"{name}: {cause}"
