"""Every setting and its type, declared once. Flags, TOML keys, `--vary` names and the reference come from here."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    model_serializer,
    model_validator,
)

from policies.rules import RuleSpec
from simulator.durations import normalize_duration, validate_positive
from simulator.errors import InputError, suggest_choice
from simulator.faults.specs import FAULT_KINDS, FaultSpec
from simulator.models.optimizers import OPTIMIZERS
from simulator.parsing import parse_percent
from simulator.plugins import register_object
from simulator.policy_specs import POLICY_HELP, PolicySpec, is_rule_text, parse_policy
from simulator.settings import DurationText, PositiveDurationText, SettingsModel, define_setting, format_flag
from simulator.specs import MODELS, ModelSpec, parse_model


def _parse_cadence(value: object) -> str:
    if str(value).strip() == "never":
        return "never"
    try:
        return normalize_duration(value)
    except InputError as error:
        raise InputError(f"{error} Or write never.") from None


def _parse_warmup(value: object) -> str:
    text = str(value).strip()
    if not text.endswith("%"):
        try:
            return normalize_duration(text)
        except InputError:
            raise InputError(f"{text!r} is neither a percentage, such as 20%, nor a duration, such as 1d.") from None
    percent = parse_percent(text)
    if percent is None or percent >= 100:
        raise InputError(f"{text} is not a percentage from 0% to below 100%.")
    return f"{text[:-1].strip()}%"


def restrict_to(*choices: str) -> AfterValidator:
    def validate_choice(value: str) -> str:
        if value in choices:
            return value
        raise InputError(f"{value!r} is not a choice. {suggest_choice(value, choices)}")

    return AfterValidator(validate_choice)


def _validate_model(text: str) -> str:
    parse_model(text)
    return text


def _parse_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise InputError("This is a list of names, not a table. To define an arm, write [arm.NAME].")
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(dict.fromkeys(filter(None, (str(name).strip() for name in items))))


def _parse_features(value: Any) -> tuple[str, ...] | None:
    return None if value in (None, "all") else tuple(sorted(_parse_names(value)))


def _parse_faults(value: Any) -> tuple[FaultSpec, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    definitions = (item if isinstance(item, Mapping) else str(item) for item in items if item not in (None, "none"))
    return tuple(dict.fromkeys(map(FaultSpec.parse, definitions)))


def _parse_share(value: object) -> object:
    percent = parse_percent(value)
    return value if percent is None else float(percent / 100)  # divided exactly, so that 7% equals 0.07


Cadence = Annotated[str, BeforeValidator(_parse_cadence)]
Share = Annotated[float, BeforeValidator(_parse_share)]
OptionalNumber = Annotated[float | None, BeforeValidator(lambda value: None if value == "none" else value)]
Faults = Annotated[
    tuple[FaultSpec, ...], PlainValidator(_parse_faults), PlainSerializer(lambda faults: list(map(str, faults)))
]
WarmupLength = Annotated[str, BeforeValidator(_parse_warmup)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]
FeatureNames = Annotated[tuple[str, ...] | None, BeforeValidator(_parse_features)]
PluginName = Annotated[str, BeforeValidator(register_object)]
ModelText = Annotated[PluginName, AfterValidator(_validate_model)]
PolicyText = Annotated[PluginName, AfterValidator(lambda text: str(parse_policy(text)))]

PACING_SETTINGS = ("keep", "explore", "min_score")  # the settings that do not apply to a rule


class RunSettings(BaseModel):
    """The settings that all arms of a run share."""

    seed: int = define_setting("Run", 0, "The root of every random draw.", ge=0)
    repeats: int = define_setting("Run", 1, "How many seeds to run; intervals then include their noise.", ge=1, le=1000)
    warmup: WarmupLength = define_setting(
        "Run", "20%", "Unscored start: a share of the impressions, or a duration from the first. 0 starts an LR cold."
    )
    arms: NameList = define_setting(
        "Run", (), "The arms to compare: those that you define, or else static, trimmed, online and feedback."
    )
    by: NameList = define_setting(
        "Run", (), "A column whose values are segments, each with its comparisons. May be given again."
    )
    fatigue_correction: Annotated[str, restrict_to("on", "off")] = define_setting(
        "Run", "on", "Whether CTR, clicks and revenue are corrected for the fatigue measured in the log: on or off."
    )


class Settings(SettingsModel):
    """The settings that each arm may override."""

    model: ModelText = define_setting(
        "Model",
        "gbdt-lr",
        f"{', '.join(MODELS)}; column:NAME for a score in the log; lightgbm:FILE for a saved model; or module:factory "
        "for your own or river's.",
    )
    features: FeatureNames = define_setting(
        "Model", None, "The columns that the model gets; by default, all that have no role."
    )
    optimizer: Annotated[str, restrict_to(*OPTIMIZERS)] = define_setting(
        "Model", "adaptive", f"How the LR learns: {', '.join(OPTIMIZERS)}."
    )
    learning_rate: OptionalNumber = define_setting(
        "Model", None, "The optimizer's rate; each has its own default.", gt=0
    )
    trees: int = define_setting("Model", 32, "Boosted trees in a model that has them.", ge=1, le=10_000)
    leaves: int = define_setting("Model", 12, "The most leaves in a tree.", ge=2, le=64)
    tree_rows: int = define_setting(
        "Model", 50_000, "The most examples that an extractor, such as trees, sees.", ge=100
    )
    feedback: Annotated[str, restrict_to("all", "session")] = define_setting(
        "Model", "all", "Feedback features: session (Yang's), or all, which adds the user's longer history."
    )
    session_gap: PositiveDurationText = define_setting(
        "Model", "30m", "A session ends after this long without an ad opportunity."
    )

    window: DurationText = define_setting("Joiner", "10m", "How long an impression waits for its click.")
    emit: Annotated[str, restrict_to("at-close", "on-click")] = define_setting(
        "Joiner", "at-close", "When a positive leaves the joiner: at-close, or on-click."
    )
    late_clicks: Annotated[str, restrict_to("drop", "rescale", "resend")] = define_setting(
        "Joiner", "drop", "Clicks that miss the window: drop them, or correct for them by rescale or resend."
    )
    fault: Faults = define_setting(
        "Joiner",
        (),
        f"A failure, as KIND:start=36h,duration=2h,... The kinds: {', '.join(FAULT_KINDS)}. May be given again.",
    )
    fault_cost: Annotated[str, restrict_to("on", "off")] = define_setting(
        "Joiner", "on", "Whether to price each fault by also running without it: on or off."
    )
    guard: Annotated[str, restrict_to("cusum", "adwin", "page-hinkley", "off")] = define_setting(
        "Joiner", "cusum", "What watches the labels: cusum, adwin, page-hinkley or off."
    )

    publish_every: Cadence = define_setting(
        "Training",
        "1m",
        "How often serving sees what the LR has learned: a duration, 0 for after every label, or never.",
    )
    retrain_every: Annotated[Cadence, AfterValidator(validate_positive)] = define_setting(
        "Training", "1d", "How often the model is rebuilt from the offline log, or never."
    )
    retrain_takes: DurationText = define_setting("Training", "0", "From a retrain's start until it serves.")
    offline_lag: DurationText = define_setting(
        "Training", "1h", "How far the offline log is behind, for retrains and for the guard's audit."
    )
    train_rows: int = define_setting("Training", 250_000, "The most examples that a retrain takes.", ge=100)
    negative_rate: Share = define_setting("Training", 1.0, "The share of negatives that trainers see.", gt=0, le=1)
    sample_rate: Share = define_setting("Training", 1.0, "The share of all examples that trainers see.", gt=0, le=1)

    policy: PolicyText = define_setting("Delivery", "threshold", POLICY_HELP)
    keep: Share = define_setting("Delivery", 0.8, "The share of ads that trimming arms show.", gt=0, le=1)
    explore: Share = define_setting(
        "Delivery", 0.05, "The share of opportunities shown whatever the policy says, within --keep.", ge=0, le=1
    )
    min_score: OptionalNumber = define_setting(
        "Delivery", None, "A fixed floor on the score, in place of --keep.", ge=0, le=1
    )
    pricing: Annotated[str, restrict_to("cpc", "cpm")] = define_setting(
        "Delivery", "cpc", "cpc: the value column is earned on a click. cpm: on showing the ad."
    )

    @property
    def model_spec(self) -> ModelSpec:
        return parse_model(self.model)

    @property
    def policy_spec(self) -> PolicySpec:
        return parse_policy(self.policy)

    @model_validator(mode="after")
    def _validate_delivery(self) -> Self:
        if isinstance(self.policy_spec, RuleSpec):
            validate_no_pacing(self.policy, {name: getattr(self, name) for name in self.model_fields_set})
        elif self.min_score is None and self.explore > self.keep:
            raise InputError(f"--explore {self.explore} is part of --keep {self.keep}, so it cannot be larger.")
        elif self.min_score is not None and self.policy != "threshold":
            raise InputError(f"--min-score is a floor on the score, but --policy {self.policy} is paced by --keep.")
        return self

    @model_serializer(mode="wrap")
    def _omit_rule_pacing(self, dump: Any) -> dict[str, Any]:
        excluded = PACING_SETTINGS if isinstance(self.policy_spec, RuleSpec) else ()
        return {name: value for name, value in dump(self).items() if name not in excluded}


def merge_settings(settings: Mapping[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` updated with `changes`. Changing the policy to a rule drops the pacing settings."""
    dropped = PACING_SETTINGS if is_rule_text(str(changes.get("policy"))) else ()
    return {name: value for name, value in settings.items() if name not in dropped} | changes


def validate_no_pacing(rule: str, settings: Mapping[str, Any]) -> None:
    for name in PACING_SETTINGS:
        if settings.get(name) is not None:
            raise InputError(
                f"--policy {rule} is a rule, so the share of ads shown is its outcome. Remove {format_flag(name)}."
            )
