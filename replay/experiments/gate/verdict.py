"""Replays a baseline's scenario, and compares the run with the baseline or writes a new one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from replay.experiments.gate.baseline import (
    DEFAULT_TOLERANCES,
    Baseline,
    LogIdentity,
    read_baseline,
    validate_metric_keys,
)
from replay.files import write_text
from replay.formats import format_metric, format_plural, join_names
from replay.metrics.registry import GATE_METRICS
from replay.metrics.schema import MIN_CLICKS, NullReason
from replay.notes import format_note
from replay.provenance import get_versions
from replay.results.run import RunResult
from replay.runner.execution import Progress, replay_log
from replay.scenario import Scenario, format_flag
from simulator.errors import InputError
from simulator.parsing import parse_percent
lazy from replay.logs import Log

CheckStatus = Literal["same", "within", "better", "worse", "limit", "null"]


class Check(BaseModel):
    """One metric of one arm. It is `better` or `worse` if it has changed by more than its tolerance."""

    arm: str
    metric: str
    baseline: float | None
    value: float | None
    tolerance: float | str
    status: CheckStatus
    failure: str | None

    @property
    def name(self) -> str:
        return f"{self.arm}.{self.metric}"


class GateResult(BaseModel):
    format: Literal[1] = 1
    baseline: str
    updated: bool = False
    problems: list[str] = []  # failures that are not specific to one metric
    checks: list[Check] = []
    notes: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def has_regression(self) -> bool:
        """Whether a metric is worse than its tolerance allows."""
        return any(check.status == "worse" for check in self.checks)

    @property
    def failures(self) -> list[str]:
        return [*self.problems, *(check.failure for check in self.checks if check.failure)]


def run_gate(
    log: Log, path: Path, changes: Mapping[str, Any] | Scenario | None, update: bool, progress: Progress | None
) -> GateResult:
    """Check a run against the baseline at `path`. With `update`, first rewrite the baseline from that run."""
    stored = None if update and not (path.exists() and path.stat().st_size) else read_baseline(path)
    base = Scenario(**stored.scenario) if stored else Scenario()
    scenario = changes if isinstance(changes, Scenario) else base.having(**changes or {})
    notes = list(_iter_setting_notes(base, scenario, stored.versions)) if stored else []
    if update or not stored:
        baseline, run = _update_baseline(log, scenario, stored, path, progress)
    elif difference := _describe_log_difference(stored.log, log):
        problem = format_note("log_differs", path=path, difference=difference)
        return GateResult(baseline=str(path), problems=[problem], notes=notes)
    else:
        baseline, run = stored, _replay_arms(log, scenario, progress)
        if feature_notes := list(_iter_feature_notes(stored.log, log, base, scenario)):
            notes.append(" ".join(feature_notes))
    checks = check_metrics(baseline, _collect_metrics(run, log))
    problems = list(_iter_problems(baseline, run, checks))
    notes += _iter_run_notes(baseline, run)
    return GateResult(baseline=str(path), updated=update, problems=problems, checks=checks, notes=notes)


def _replay_arms(log: Log, scenario: Scenario, progress: Progress | None) -> RunResult:
    """The gate reads only per-arm metrics, which depend on neither the fatigue correction nor segments."""
    return replay_log(log, scenario.having(fatigue_correction="off", by=()), progress=progress)


def _update_baseline(
    log: Log, scenario: Scenario, stored: Baseline | None, path: Path, progress: Progress | None
) -> tuple[Baseline, RunResult]:
    """Replay `scenario` and write its baseline to `path`, with the tolerances and limits of `stored`."""
    tolerances, limits = (stored.tolerances, stored.limits) if stored else ({}, {})
    validate_metric_keys(f"{path} was not written. Its tolerances or limits", [*tolerances, *limits], scenario)
    run = _replay_arms(log, scenario, progress)
    metrics = _collect_metrics(run, log)
    for arm, values in metrics.items():
        for metric, value in values.items():
            if value is None:
                reason = run.arms[arm].why_null.get(metric, NullReason.NO_CLICK_SHOWN)
                raise InputError(f"{path} was not written: {arm}.{metric} is null ({reason}), so no check could pass.")
    baseline = Baseline(
        versions=get_versions(),
        log=LogIdentity(fingerprint=log.fingerprint, **log.summary.model_dump(include=set(LogIdentity.model_fields))),
        scenario=scenario.model_dump(mode="json"),
        scored=_get_scored_count(run),
        metrics=metrics,
        tolerances=DEFAULT_TOLERANCES | tolerances,
        limits=limits,
    )
    write_text(path, baseline.format_json())
    return baseline, run


def _collect_metrics(run: RunResult, log: Log) -> dict[str, dict[str, float | None]]:
    """Return the gate's metrics that apply to each arm, to six digits. One that could not be computed is None."""
    metrics = {}
    for arm_name, arm in run.arms.items():
        values = arm.model_dump(include=set(GATE_METRICS))
        if not log.schema.has_value:
            del values["revenue"]
        if arm.joiner and arm.guard:
            values |= {"coverage": arm.joiner.coverage, "discarded_share": arm.guard.discarded_share}
            if arm.joiner.mean_label_age_seconds is not None:
                values["label_age_seconds"] = arm.joiner.mean_label_age_seconds
        values |= {name: float(f"{value:.6g}") for name, value in values.items() if isinstance(value, float)}
        metrics[arm_name] = {name: values[name] for name in GATE_METRICS if name in values}
    return metrics


def _get_scored_count(run: RunResult) -> int:
    return next(iter(run.arms.values())).opportunities


def check_metrics(baseline: Baseline, metrics: dict[str, dict[str, float | None]]) -> list[Check]:
    """For each arm in `metrics`, check every metric that `baseline` records or limits."""
    checks = []
    for arm, values in metrics.items():
        recorded = baseline.metrics.get(arm, {})
        for metric in GATE_METRICS:
            if metric in recorded or f"{arm}.{metric}" in baseline.limits or metric in values.keys() & baseline.limits:
                value, tolerance = values.get(metric), baseline.get_tolerance(arm, metric)
                status, failure = _check_metric(baseline, arm, metric, value)
                fields = {"baseline": recorded.get(metric), "value": value, "tolerance": tolerance}
                checks.append(Check(arm=arm, metric=metric, status=status, failure=failure, **fields))
    return checks


def _check_metric(baseline: Baseline, arm: str, metric: str, value: float | None) -> tuple[CheckStatus, str | None]:
    """Return the status of `value`, and the failure message if it fails."""
    name, recorded = f"{arm}.{metric}", baseline.metrics.get(arm, {})
    old, tolerance, limit = recorded.get(metric), baseline.get_tolerance(arm, metric), baseline.get_limit(arm, metric)
    if value is None:
        return "null", format_note("null_in_run", name=name)
    if old is None and metric in recorded:
        return "null", format_note("null_in_baseline", name=name)
    format_failure = partial(format_note, name=name, value=format_metric(value))
    if limit.max is not None and value > limit.max:
        return "limit", format_failure("above_limit", limit=format_metric(limit.max))
    if limit.min is not None and value < limit.min:
        return "limit", format_failure("below_limit", limit=format_metric(limit.min))
    if old is None or tolerance == "off" or value == old:
        return "same" if value == old else "within", None
    percent = parse_percent(tolerance)
    allowed = float(tolerance) if percent is None else abs(old) * float(percent) / 100
    # Rounded, so that a change of exactly the tolerance passes despite floating-point error.
    regression, allowed = round(GATE_METRICS[metric].compute_regression(old, value), 12), round(allowed, 12)
    if regression > allowed:
        return "worse", format_failure("regressed", baseline=format_metric(old), tolerance=tolerance)
    return "better" if -regression > allowed else "within", None


def _iter_problems(baseline: Baseline, run: RunResult, checks: list[Check]) -> Iterator[str]:
    limited_arms = [key.partition(".")[0] for key in baseline.limits if "." in key]
    for arm in dict.fromkeys([*baseline.metrics, *limited_arms]):
        if arm not in run.arms:
            yield format_note("arm_did_not_run", arm=arm)
    if _get_scored_count(run) != baseline.scored:
        yield format_note("scored_count_differs", count=_get_scored_count(run), baseline_count=baseline.scored)
    unchecked = GATE_METRICS.keys() - {check.metric for check in checks}
    yield from (format_note("unused_limit", metric=key) for key in baseline.limits if key in unchecked)


def _iter_run_notes(baseline: Baseline, run: RunResult) -> Iterator[str]:
    if added := [arm for arm in run.arms if arm not in baseline.metrics]:
        yield format_note("arms_not_in_baseline", arms=join_names(added))
    if (min_clicks := min(arm.clicks for arm in run.arms.values())) < MIN_CLICKS:
        yield format_note("few_clicks_to_gate", clicks=format_plural(min_clicks, "click"))
    if run.log.click_times == "assumed":
        yield format_note("delays_assumed", click_delay=run.log.click_delay)


def _describe_log_difference(stored: LogIdentity, log: Log) -> str | None:
    """Return the first difference that makes `log` another log. A different feature list alone does not."""
    for name in ("impressions", "clicks", "users"):
        count, baseline_count = getattr(log.summary, name), getattr(stored, name)
        if count != baseline_count:
            return format_note("log_count_differs", name=name, count=count, baseline_count=baseline_count)
    if log.summary.click_delay != stored.click_delay:
        delays, baseline_delays = log.summary.click_delay or "logged", stored.click_delay or "logged"
        return format_note("log_delays_differ", delays=delays, baseline_delays=baseline_delays)
    if _can_compare_rows(stored, log) and log.compute_fingerprint(stored.features) != stored.fingerprint:
        return format_note("log_values_differ")
    return None


def _iter_feature_notes(stored: LogIdentity, log: Log, base: Scenario, scenario: Scenario) -> Iterator[str]:
    """Yield notes on the features that were added, removed or retyped since the baseline's scenario, `base`."""
    old = set(stored.features if base.features is None else _resolve_features(log, base.features) or base.features)
    new = set(log.summary.features if scenario.features is None else log.resolve_features(scenario.features))
    retyped = _find_retyped_features(stored, log)
    for code, names in ("features_added", new - old), ("features_removed", old - new), ("features_retyped", retyped):
        if names:
            noun = "features" if len(names) > 1 else "feature"
            yield format_note(code, features=f"the {noun} {join_names(sorted(names))}")
    if not _can_compare_rows(stored, log):
        yield format_note("rows_not_compared")


def _can_compare_rows(stored: LogIdentity, log: Log) -> bool:
    return not _find_retyped_features(stored, log) and _resolve_features(log, stored.features) is not None


def _find_retyped_features(stored: LogIdentity, log: Log) -> set[str]:
    """Return the features that are numeric in one log and categorical in the other."""
    return (set(stored.quantities) ^ set(log.summary.quantities)) & set(stored.features) & set(log.summary.features)


def _resolve_features(log: Log, features: Sequence[str]) -> tuple[str, ...] | None:
    """Return `features` as `log` spells them, or None if it lacks one."""
    try:
        return log.resolve_features(features)
    except InputError:
        return None


def _iter_setting_notes(base: Scenario, scenario: Scenario, baseline_versions: dict[str, str]) -> Iterator[str]:
    """Yield a note on the settings that differ from those of `base`, and one on the library versions that differ."""
    old = base.model_dump(mode="json", exclude={"features"})
    new = scenario.model_dump(mode="json", exclude={"features"})
    old_arms, new_arms = old.pop("arm"), new.pop("arm")
    changes = [f"{format_flag(name)} {change}" for name, change in _diff_values(old, new)]
    for arm, settings in new_arms.items():
        for name, change in _diff_values(old_arms.get(arm, {}), settings):
            changes.append(f"{name} {change} in the {arm} arm")
    if changes:
        yield format_note("settings_changed", changes=join_names(changes))
    installed = get_versions()
    current = {name: installed.get(name, version) for name, version in baseline_versions.items()}
    if upgrades := [f"{name} {change}" for name, change in _diff_values(baseline_versions, current)]:
        yield format_note("versions_changed", changes=join_names(upgrades))


def _diff_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key whose value differs, with `NEW (was OLD)`."""
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield name, f"{_format_value(new.get(name))} (was {_format_value(old.get(name))})"


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return " + ".join(value) or "none"
    return "unset" if value is None else str(value)
