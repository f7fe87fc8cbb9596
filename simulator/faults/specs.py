"""Fault specs: a fault's schedule, and one class for each kind, with its parameters and effect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from simulator.durations import (
    NEVER,
    format_approx_duration,
    format_duration,
    format_time,
    parse_duration,
    parse_offset,
    parse_time,
)
from simulator.errors import InputError, suggest_choice
from simulator.parsing import parse_count, parse_fields, parse_parameters
lazy from simulator.events import Batch
lazy from simulator.faults.injection import Episodes, FaultEffect

FAULT_KINDS: dict[str, type[FaultSpec]] = {}


@dataclass(frozen=True)
class TimePoint:
    """An absolute timestamp, or an offset from the log's first impression."""

    time_us: int
    is_absolute: bool = False

    @classmethod
    def parse(cls, text: str) -> TimePoint:
        try:
            if re.match(r"\d{4}-", text):
                return cls(parse_time(text.removesuffix(" UTC")), is_absolute=True)
            return cls(parse_duration(text.removeprefix("+")))
        except ValueError, OverflowError:
            raise InputError(
                f"{text!r} is neither a time since the first impression, such as 36h, nor a date and time, such as "
                "2026-03-01T14:00 (UTC unless it names a zone)."
            ) from None

    def resolve(self, first_us: int) -> int:
        return self.time_us if self.is_absolute else first_us + self.time_us

    def __str__(self) -> str:
        return format_time(self.time_us) if self.is_absolute else format_duration(self.time_us)


SCHEDULE_PARSERS: dict[str, Callable[[str], Any]] = {
    "start": TimePoint.parse,
    "end": TimePoint.parse,
    "duration": parse_duration,
    "mtbf": parse_duration,
    "mttr": parse_duration,
}


@dataclass(frozen=True)
class Schedule:
    """With `mtbf_us` and `mttr_us` the fault recurs, and the other fields bound the period in which it does."""

    start: TimePoint | None
    end: TimePoint | None
    duration_us: int | None
    mtbf_us: int | None
    mttr_us: int | None

    @classmethod
    def from_values(cls, kind: str, values: Mapping[str, Any], can_be_instant: bool) -> Schedule:
        """Validate the combination of `values`, each of which was converted by its entry in `SCHEDULE_PARSERS`."""
        start, end, duration, mtbf, mttr = map(values.get, SCHEDULE_PARSERS)
        if end and duration is not None:
            raise InputError(f"{kind} has both duration= and end=. Keep one.")
        if mtbf is not None or mttr is not None:
            if not mtbf or mttr is None:
                raise InputError(f"A recurring {kind} needs both mtbf= (above 0) and mttr=.")
        elif not start or not (end or duration is not None or can_be_instant):
            raise InputError(
                f"{kind} needs start= with duration= or end=, as in start=36h,duration=2h, or mtbf= and mttr=."
            )
        if not can_be_instant and 0 in (duration, mttr):
            raise InputError(f"{kind} has no effect if duration= or mttr= is 0. Use a positive value, such as 2h.")
        return cls(start, end, duration, mtbf, mttr)

    def resolve_span(self, first_us: int) -> tuple[int, int]:
        """Return the start and end timestamps in a log whose first impression is at `first_us`."""
        start_us = self.start.resolve(first_us) if self.start else first_us
        if self.end:
            return start_us, self.end.resolve(first_us)
        if self.duration_us is None and self.mtbf_us:
            return start_us, NEVER
        return start_us, start_us + (self.duration_us or 0)

    def validate_span(self, fault: str, first_us: int, scored_from_us: int, last_us: int) -> None:
        """Raise `InputError` unless the schedule overlaps the scored rows, from `scored_from_us` to `last_us`."""
        start_us, end_us = self.resolve_span(first_us)
        if self.end and end_us <= start_us:
            raise InputError(f"--fault {fault} must end after it starts, at {format_time(start_us)}.")
        if start_us > last_us or end_us <= scored_from_us:
            first, last = (
                f"{format_time(us)} ({format_approx_duration(us - first_us)})" for us in (scored_from_us, last_us)
            )
            raise InputError(
                f"--fault {fault} lies outside the replayed span. Put it between the end of warm-up, at {first}, and "
                f"the last impression, at {last}. The durations count from the first impression."
            )

    def __str__(self) -> str:
        durations = (us if us is None else format_duration(us) for us in (self.duration_us, self.mtbf_us, self.mttr_us))
        pairs = zip(SCHEDULE_PARSERS, (self.start, self.end, *durations), strict=True)
        return ",".join(f"{key}={value}" for key, value in pairs if value)


def _define_parameter(key: str, example: str, parser: Callable[[str], Any], formatter: Callable[..., str] = str) -> Any:
    """Return a required dataclass field that is written as `key=example`."""
    return field(metadata={"key": key, "example": f"{key}={example}", "parser": parser, "formatter": formatter})


def _parse_rate(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text) or not 0 < float(text) <= 1:
        raise InputError("Expected a number above 0 and at most 1, such as 0.5.")
    return float(text)


@dataclass(frozen=True)
class FaultSpec(ABC):
    schedule: Schedule
    in_stream: bool  # whether the fault affects the feedback features as well as the joiner

    kind: ClassVar[str]
    scopes: ClassVar[tuple[str, ...]] = ("joiner", "stream")
    can_be_instant: ClassVar[bool] = False

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, FAULT_KINDS[kind] = kind, cls

    @abstractmethod
    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        """Add the effect of this fault's `episodes` on each row of `batch` to `effect`."""

    @staticmethod
    def parse(value: str | Mapping[str, Any]) -> FaultSpec:
        """Parse `KIND:key=value,...`, or a table with the key `kind`."""
        if isinstance(value, str):
            kind, parameters = parse_parameters(value, "click-outage:start=36h,duration=2h")
        else:
            parameters = {key: str(item) for key, item in value.items()}
            kind = parameters.pop("kind", "")
        if kind not in FAULT_KINDS:
            raise InputError(f"{kind!r} is not a kind of fault. {suggest_choice(kind, FAULT_KINDS)}")
        fault_class = FAULT_KINDS[kind]
        declarations = [field.metadata for field in fields(fault_class) if field.metadata]
        parsers = {declaration["key"]: declaration["parser"] for declaration in declarations}
        example = ",".join(declaration["example"] for declaration in declarations)
        values = parse_fields(kind, parameters, {**SCHEDULE_PARSERS, "scope": str, **parsers}, parsers, example)
        scope = values.get("scope", "joiner")
        if scope not in fault_class.scopes:
            raise InputError(f"{kind} cannot have scope={scope}. Its scope must be {' or '.join(fault_class.scopes)}.")
        schedule = Schedule.from_values(kind, values, fault_class.can_be_instant)
        return fault_class(schedule, scope == "stream", *(values[key] for key in parsers))

    def __str__(self) -> str:
        parameters = [str(self.schedule)]
        for parameter in fields(self):
            if declaration := parameter.metadata:
                parameters.append(f"{declaration['key']}={declaration['formatter'](getattr(self, parameter.name))}")
        if self.in_stream:
            parameters.append("scope=stream")
        return f"{self.kind}:{','.join(parameters)}"


@dataclass(frozen=True)
class ClickOutage(FaultSpec, kind="click-outage"):
    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["click_lost"] |= episodes.get_click_mask(batch)


@dataclass(frozen=True)
class ClickLoss(FaultSpec, kind="click-loss"):
    rate: float = _define_parameter("rate", "0.5", _parse_rate)

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["click_lost"] |= episodes.get_click_mask(batch) & episodes.draw_sample_mask(batch, self.rate)


@dataclass(frozen=True)
class ClickLag(FaultSpec, kind="click-lag"):
    delay_us: int = _define_parameter("delay", "20m", parse_duration, format_duration)

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["lag_us"] += episodes.get_click_mask(batch) * self.delay_us


@dataclass(frozen=True)
class ClickFlood(FaultSpec, kind="click-flood"):
    rate: float = _define_parameter("rate", "0.1", _parse_rate)

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["false_click"] |= episodes.get_impression_mask(batch) & episodes.draw_sample_mask(batch, self.rate)


@dataclass(frozen=True)
class ImpressionOutage(FaultSpec, kind="impression-outage"):
    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["capacity"][episodes.get_impression_mask(batch)] = 0


@dataclass(frozen=True)
class Crash(FaultSpec, kind="crash"):
    can_be_instant = True

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["capacity"][episodes.get_impression_mask(batch)] = 0
        effect["click_lost"] |= episodes.get_click_mask(batch)
        effect["crash_us"] = effect["crash_us"].clip(max=episodes.find_next_start(batch))


@dataclass(frozen=True)
class Overflow(FaultSpec, kind="overflow"):
    capacity: int = _define_parameter("capacity", "10000", parse_count)
    scopes = ("joiner",)

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        mask = episodes.get_impression_mask(batch)
        effect["capacity"][mask] = effect["capacity"][mask].clip(max=self.capacity)


@dataclass(frozen=True)
class ClockSkew(FaultSpec, kind="clock-skew"):
    offset_us: int = _define_parameter("offset", "-30s", parse_offset, format_duration)

    def apply(self, effect: FaultEffect, episodes: Episodes, batch: Batch) -> None:
        effect["skew_us"] += episodes.get_click_mask(batch) * self.offset_us
