"""The inputs that determine an arm's outcome. Arms with equal specs are simulated once. This imports no NumPy."""

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from simulator.errors import InputError, suggest_choice
from simulator.faults.specs import FaultSpec
from simulator.plugins import PluginSpec
from simulator.policy_specs import PolicySpec


class BuiltinModel(StrEnum):
    GBDT_LR = "gbdt-lr"
    LR = "lr"
    GBDT = "gbdt"
    PCA_LR = "pca-lr"
    CNN_LR = "cnn-lr"


@dataclass(frozen=True)
class LoggedColumn:
    """`column:NAME`: the scores in a column of the log."""

    name: str


@dataclass(frozen=True)
class LightGbmFile:
    """`lightgbm:FILE`: a saved LightGBM text model."""

    path: str
    is_process_local: ClassVar[bool] = False  # as in `PluginSpec`: a worker can load it


type ModelSpec = BuiltinModel | LoggedColumn | LightGbmFile | PluginSpec

MODELS = tuple(model.value for model in BuiltinModel)
TREE_MODELS = frozenset({BuiltinModel.GBDT_LR, BuiltinModel.GBDT, BuiltinModel.CNN_LR})  # those that train LightGBM


def parse_model(text: str) -> ModelSpec:
    match text.split(":", 1):
        case ["column", name]:
            return LoggedColumn(name)
        case ["lightgbm", path]:
            return LightGbmFile(path)
        case [_, _]:
            return PluginSpec.parse("model", text)
    if text not in MODELS:
        raise InputError(
            f"{text!r} is not a choice. {suggest_choice(text, MODELS)} "
            "Specify a plug-in as module:factory or path.py:factory."
        )
    return BuiltinModel(text)


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: str
    learning_rate: float | None
    trees: int
    leaves: int
    tree_rows: int
    # The share of negatives that a plug-in is trained on. Built-in models accept any ratio, so theirs is always 1.
    negative_rate: float = 1.0


@dataclass(frozen=True)
class WarmupSpec:
    """The model that an arm starts with."""

    seed: int
    end_us: int  # the last timestamp of the warm-up
    session_gap_us: int
    feedback: str | None  # "session" or "all"
    features: tuple[str, ...]  # the model's input columns
    model: ModelSpec
    hyperparameters: Hyperparameters
    max_rows: int


@dataclass(frozen=True)
class LearningSpec:
    window_us: int
    emit_on_click: bool
    late_clicks: str
    publish_every_us: int | None  # None is never, and 0 is after every label
    retrain_every_us: int | None
    retrain_takes_us: int
    offline_lag_us: int
    train_rows: int
    negative_rate: float
    sample_rate: float
    guard: str
    faults: tuple[FaultSpec, ...]


@dataclass(frozen=True)
class DeliverySpec:
    """A priority that is paced to `keep`, a fixed threshold of `min_score`, or a rule."""

    policy: PolicySpec
    keep: float | None = None
    min_score: float | None = None
    explore: float = 0.0
    volume_of: ArmSpec | None = None  # the arm whose show rate the runner will assign to `keep`


@dataclass(frozen=True)
class MetricsSpec:
    """How arms are measured. It is the same for all the arms of a run, so that they can be compared."""

    by: tuple[str, ...]  # the columns whose values are segments
    fatigue_correction: bool
    session_gap_us: int


@dataclass(frozen=True)
class ArmSpec:
    warmup: WarmupSpec
    learning: LearningSpec | None  # None for a frozen model
    delivery: DeliverySpec | None  # None shows every ad
    pricing: str
    metrics: MetricsSpec

    @property
    def volume_reference(self) -> ArmSpec | None:
        """The arm with a rule whose show rate this arm is paced to."""
        return self.delivery.volume_of if self.delivery else None

    @property
    def is_paced(self) -> bool:
        return bool(self.volume_reference or (self.delivery and self.delivery.keep))
