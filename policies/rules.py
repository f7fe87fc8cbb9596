"""The rules that `--policy NAME:key=value,...` names. A rule's fields are its keys, each parsed by its type."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NewType

from policies.counts import Count, Ignored, Shown

Duration = NewType("Duration", str)
Span = NewType("Span", str)  # a duration, or "session"

RULES: dict[str, type[RuleSpec]] = {}


@dataclass(frozen=True)
class RuleSpec(ABC):
    """A rule that withholds an ad once one of the user's counts has reached a limit."""

    name: ClassVar[str]
    example: ClassVar[str]

    def __init_subclass__(cls, example: str) -> None:
        cls.name, cls.example = example.partition(":")[0], example
        RULES[cls.name] = cls

    @abstractmethod
    def get_limit(self) -> tuple[Count, int]: ...

    def format_parameters(self) -> str:
        return ",".join(f"{key}={value}" for key, value in vars(self).items() if value is not None)

    def __str__(self) -> str:
        return f"{self.name}:{self.format_parameters()}"


@dataclass(frozen=True)
class Backoff(RuleSpec, example="backoff:after=3,rest=20m"):
    """Withhold an ad if the user has ignored `after` consecutive ads, until `rest` has passed with none shown."""

    after: int
    rest: Duration

    def get_limit(self) -> tuple[Count, int]:
        return Ignored(self.rest), self.after


@dataclass(frozen=True)
class FrequencyCap(RuleSpec, example="frequency-cap:ads=5,per=1d,by=campaign_id"):
    """Withhold an ad if `ads` with its value of the column `by` were shown to the user less than `per` ago."""

    ads: int
    per: Span
    by: str | None = None

    def get_limit(self) -> tuple[Count, int]:
        return Shown(self.per, self.by), self.ads


@dataclass(frozen=True)
class MinGap(RuleSpec, example="min-gap:gap=2m"):
    """Withhold an ad if the user's last one was shown less than `gap` ago."""

    gap: Duration

    def get_limit(self) -> tuple[Count, int]:
        return Shown(self.gap), 1
