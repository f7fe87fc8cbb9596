"""Converts the JSON that an earlier release stored to the current schemas, before it is validated.

A migration tests for the missing key and not for `version`: a result keeps its version when it is loaded and saved
again, and users edit baselines. A value of the wrong type is left unchanged, for validation to report.
"""

from typing import Any

# Settings that 0.1.0 did not have, with the values that reproduce its behaviour.
_ADDED_SETTINGS = frozendict(offline_lag="0", fatigue_correction="off")


def migrate_result(result: Any) -> None:
    """Migrate the result of any command in place. Only those of a replay, a simulation and a sweep need changes."""
    match result:
        case {"runs": list(runs)}:
            for run in runs:
                if isinstance(run, dict):
                    migrate_result(run.get("result"))
        case {"timeline": _}:
            _add_settings(result)
            _add_arm_features(result)


def migrate_baseline(baseline: dict[str, Any]) -> None:
    """Migrate a baseline in place."""
    _add_settings(baseline)


def _add_settings(stored: dict[str, Any]) -> None:
    match stored:
        case {"scenario": dict(settings)}:
            for name, value in _ADDED_SETTINGS.items():
                if name.replace("_", "-") not in settings:  # an edited file may spell it as the flag
                    settings.setdefault(name, value)


def _add_arm_features(run: dict[str, Any]) -> None:
    """0.1.0 did not record an arm's features, because every model got those of the log."""
    match run:
        case {"arms": dict(arms), "log": {"features": features}}:
            for arm in arms.values():
                if isinstance(arm, dict) and arm.get("features") is None:
                    arm["features"] = features
