"""Compares the settings and metrics of two completed runs."""

from typing import Any

from pydantic import BaseModel

from replay.logs.summary import LogSummary
from replay.metrics.schema import MIN_CLICKS
from replay.results.run import RunResult

_VOLUME_METRICS = ("show_rate", "clicks")
_RATE_METRICS = ("ctr", "revenue_per_day", "ne", "auc", "calibration")
_TRAFFIC_FIELDS = {"impressions", "clicks", "users", "start", "end"}


class MetricPair(BaseModel):
    arm: str
    metric: str
    a: float | None
    b: float | None
    change: float | None  # from a to b, relative


class RunDiff(BaseModel):
    logs: tuple[LogSummary, LogSummary]
    same_traffic: bool  # whether the logs have the same counts and times, and were scored from the same instant
    settings: dict[str, tuple[Any, Any]]  # only the settings that differ
    metrics: list[MetricPair]
    too_few_clicks: list[str]  # the arms whose rates are left out


def diff_runs(a: RunResult, b: RunResult) -> RunDiff:
    pairs, low_click_arms = [], []
    for name in a.arms | b.arms:
        arms = [run.arms.get(name) for run in (a, b)]
        if too_few_clicks := any(arm and arm.clicks < MIN_CLICKS for arm in arms):
            low_click_arms.append(name)
        for metric in _VOLUME_METRICS if too_few_clicks else _VOLUME_METRICS + _RATE_METRICS:
            old, new = (getattr(arm, metric, None) for arm in arms)
            change = new / old - 1 if old and new is not None and not too_few_clicks else None
            if old is not None or new is not None:
                pairs.append(MetricPair(arm=name, metric=metric, a=old, b=new, change=change))
    a_settings, b_settings = _flatten_settings(a), _flatten_settings(b)
    settings = {key: (a_settings.get(key), b_settings.get(key)) for key in a_settings | b_settings}
    a_traffic, b_traffic = ((run.log.model_dump(include=_TRAFFIC_FIELDS), run.warmup_end) for run in (a, b))
    return RunDiff(
        logs=(a.log, b.log),
        same_traffic=a_traffic == b_traffic,
        settings={key: (old, new) for key, (old, new) in settings.items() if old != new},
        metrics=pairs,
        too_few_clicks=low_click_arms,
    )


def _flatten_settings(run: RunResult) -> dict[str, Any]:
    shared = run.scenario.model_dump()
    overrides = {f"{arm}.{key}": value for arm, table in shared.pop("arm").items() for key, value in table.items()}
    return shared | overrides | {"features": list(shared["features"] or run.log.features)}
