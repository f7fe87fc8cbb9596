"""Detects where one setting masks another, so that a flat curve is not misread as the other having no effect."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from replay.experiments.sweep.combinations import SEED_SETTINGS, SettingPath, exclude_names
from replay.experiments.sweep.runs import CompletedRun, group_runs, list_varied_names
from replay.experiments.sweep.schema import format_settings
from replay.formats import format_seconds, join_names
from replay.notes import format_note
from replay.scenario.settings import Settings
from simulator.durations import NEVER, SECOND, parse_duration, parse_time

# A cadence this many times shorter than the window adds little to the age of a label.
_MASKING_RATIO = 10
_LEARNING_SETTINGS = {
    name
    for name, field in Settings.model_fields.items()
    if field.json_schema_extra in ({"group": "Joiner"}, {"group": "Training"})
}


def iter_masking_notes(runs: list[CompletedRun]) -> Iterator[str]:
    varied = list_varied_names(runs)
    for name in exclude_names(varied, SEED_SETTINGS | {"by", "fatigue_correction", "fault_cost"}):
        path, other_names = SettingPath.parse(name), [other for other in varied if other != name]
        groups = [list(group.values()) for group in group_runs(enumerate(runs), other_names)]
        if path.setting in ("publish_every", "retrain_every"):
            yield from _iter_cadence_notes(name, runs)
        if path.setting == "publish_every":
            for group in groups:
                yield from _iter_publish_notes(name, group)
        pairs = [pair for group in groups for pair in combinations(group, 2)]
        if pairs and all(_have_equal_aggregates(*pair) for pair in pairs):
            cause = _explain_no_effect(path, runs[0])
            yield format_note("setting_without_effect", name=name, arm=runs[0].arm, cause=cause)
    if tripped := [run for run in runs if (guard := run.result.arms[run.arm].guard) and guard.false_alarms]:
        yield format_note("false_alarms", runs=join_names([format_settings(run.vary) for run in tripped], 5))


def _parse_cadence(cadence: str) -> int:
    return NEVER if cadence == "never" else parse_duration(cadence)


def _iter_cadence_notes(name: str, runs: list[CompletedRun]) -> Iterator[str]:
    for run in runs:
        span_us = parse_time(run.result.log.end) - parse_time(run.result.warmup_end)
        if span_us < _parse_cadence(run.vary[name]) < NEVER:
            scored_duration = format_seconds(span_us / SECOND)
            yield format_note("cadence_exceeds_log", name=name, value=run.vary[name], scored_duration=scored_duration)


def _iter_publish_notes(name: str, runs: list[CompletedRun]) -> Iterator[str]:
    """Yield notes on the publish cadences that retrains or the window mask. `runs` differ only in `name`."""
    cadences = [run.vary[name] for run in runs]
    retrain_every, window = runs[0].settings.retrain_every, runs[0].settings.window
    training = runs[0].result.arms[runs[0].arm].training
    masked = [cadence for cadence in cadences if _parse_cadence(cadence) >= _parse_cadence(retrain_every)]
    if masked and training and training.retrains:
        yield format_note("masked_by_retrains", name=name, values=join_names(masked), retrain_every=retrain_every)
    masked = [cadence for cadence in cadences if _parse_cadence(cadence) * _MASKING_RATIO <= _parse_cadence(window)]
    if len(masked) > 1:
        yield format_note("masked_by_window", name=name, values=join_names(masked), window=window)


def _have_equal_aggregates(run: CompletedRun, other: CompletedRun) -> bool:
    first, second = run.aggregates[run.arm], other.aggregates[other.arm]
    return all(np.array_equal(first[seed].by_bucket, second[seed].by_bucket) for seed in first.keys() & second.keys())


def _explain_no_effect(path: SettingPath, run: CompletedRun) -> str:
    """Return the clause that says why varying `path` changed nothing, or "" if the cause is unknown."""
    arm, setting, spec = run.settings, path.setting, run.get_spec()
    if not path.arm and setting in arm.overridden_names:
        return ", which has its own value for it"
    if setting == "keep" and arm.min_score is not None:
        return ": --min-score overrides it"
    if setting in ("policy", "feedback") and not arm.uses_feedback and setting not in arm.overridden_names:
        return ": only an arm with the feedback preset uses it"
    if setting in ("policy", "explore", "keep") and not spec.delivery:
        return ", which shows every ad"
    if setting in ("retrain_takes", "train_rows") and arm.retrain_every == "never":
        return ": there is no retrain"
    if setting in _LEARNING_SETTINGS and not spec.learning:
        return ", which does not learn"
    if setting in ("window", "emit", "late_clicks", "guard") and arm.publish_every == "never":
        return ": what the joiner sends is never published"
    return ""
