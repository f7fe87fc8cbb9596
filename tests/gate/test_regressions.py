import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from replay import InputError, Scenario, check, read_log, run
from replay.cli.commands import app
from simulator.serving.features import FeedbackState
from tests.gate.conftest import EXAMPLE


def get_failed_names(verdict):
    assert not verdict
    return {metric_check.name for metric_check in verdict.checks if metric_check.failure}


def test_an_unchanged_run_passes_with_identical_metrics(log, write_baseline):
    verdict = check(log, write_baseline())
    assert verdict
    assert {metric_check.status for metric_check in verdict.checks} == {"same"}
    assert not verdict.notes


def test_harmless_numeric_noise_passes(log, write_baseline):
    verdict = check(log, write_baseline(), {"learning-rate": 0.401})
    assert verdict
    assert "within" in {metric_check.status for metric_check in verdict.checks}


@pytest.mark.parametrize(
    ("changes", "metrics"),
    [
        ({"window": "5s"}, {"online.ne", "online.calibration", "online.coverage"}),
        ({"publish_every": "never", "retrain_every": "never"}, {"online.ne", "online.label_age_seconds"}),
        ({"fault": "click-outage:start=84h,duration=6h", "guard": "off"}, {"online.ne", "online.coverage"}),
        ({"fault": "click-outage:start=84h,duration=6h"}, {"online.discarded_share"}),
    ],
)
def test_a_regression_fails(log, write_baseline, changes, metrics):
    assert get_failed_names(check(log, write_baseline(), changes | {"fault_cost": "off"})) >= metrics


def test_broken_feedback_features_fail_the_feedback_arm_alone(log, write_baseline, monkeypatch):
    load = FeedbackState.load_batch

    def load_without_features(self, batch, shown, clicked, values, *args):
        """Features are computed, but never reach the model, in training or in serving."""
        return load(self, batch, shown, clicked, None if values is None else values.copy(), *args)

    monkeypatch.setattr(FeedbackState, "load_batch", load_without_features)
    names = get_failed_names(check(log, write_baseline()))
    assert "feedback.ne" in names
    assert all(name.startswith("feedback.") for name in names)


def test_a_missing_arm_fails(log, write_baseline):
    assert (
        "The feedback arm is in the baseline, but did not run."
        in check(log, write_baseline(), {"arms": "online"}).failures
    )


def test_a_run_scored_on_other_rows_fails(log, write_baseline, baseline_text):
    lenient = dict.fromkeys(json.loads(baseline_text)["tolerances"], "off")
    assert "cannot be compared" in str(check(log, write_baseline(tolerances=lenient), {"warmup": "50%"}))


def test_a_null_metric_fails_and_is_never_written(log, write_baseline):
    assert (
        "online.ctr has no value in this run." in check(log, write_baseline(), {"min_score": 1, "explore": 0}).failures
    )
    before = write_baseline().read_text()
    with pytest.raises(InputError, match="ctr is null"):
        check(log, path := write_baseline(), {"min_score": 1, "explore": 0}, update=True)
    assert path.read_text() == before


def test_a_different_log_fails_but_shuffled_rows_pass(write_baseline):
    frame = pd.read_csv(EXAMPLE)
    assert check(read_log(frame.sample(frac=1, random_state=0)), write_baseline())
    assert "49,999 impressions, not 50,000" in str(check(read_log(frame[1:]), write_baseline()))
    frame.loc[40_000, "site"] += 1
    assert check(read_log(frame), write_baseline()).failures[0].startswith("This log differs from the one that")


def test_the_exit_status_is_1_for_a_regression(write_baseline):
    def invoke_check(*flags):
        return CliRunner().invoke(app, ["check", "--log", str(EXAMPLE), "--baseline", str(write_baseline()), *flags])

    passing, failing = invoke_check("--json"), invoke_check("--window", "5s")
    assert (passing.exit_code, failing.exit_code) == (0, 1)
    assert json.loads(passing.stdout)["passed"] is True
    assert failing.stdout.startswith("Failed on")
    assert "--window 5s (was 10m)" in failing.stdout


def test_metrics_are_compared_across_a_changed_list_of_features(log, write_baseline):
    frame = pd.read_csv(EXAMPLE)
    assert "online.ne" in get_failed_names(check(log, write_baseline(), {"features": "region"}))

    added = check(read_log(frame.assign(constant=1)), write_baseline())
    assert (added.problems, len(added.checks)) == ([], 18)
    assert added.notes == ["This run has the feature constant, and the baseline does not."]

    removed = check(read_log(frame.drop(columns=["site", "placement"])), write_baseline())
    assert "online.ne" in get_failed_names(removed)
    assert "has the features placement and site, and this run does not. As their columns differ" in removed.notes[0]

    frame.loc[40_000, "site"] += 1
    assert check(read_log(frame.assign(constant=1)), write_baseline()).failures[0].startswith("This log differs")


def test_user_defined_arms_are_gated_on_uncorrected_metrics(log, tmp_path):
    arms = {"live": {"preset": "static"}, "capped": {"preset": "static", "policy": "backoff:after=9,rest=20m"}}
    check(log, path := tmp_path / "own.json", {"model": "lr", "arm": arms}, update=True)
    stored = json.loads(path.read_text())
    assert stored["metrics"]["capped"]["clicks"] == run(log, Scenario(model="lr", arm=arms)).arms.clicks["capped"]

    path.write_text(json.dumps(stored | {"tolerances": {"capped.revenue": "off"}}))
    arms["capped"]["policy"] = "backoff:after=4,rest=20m"
    verdict = check(log, path, {"arm": arms})
    assert get_failed_names(verdict) == {"capped.clicks"}
    assert "backoff:after=4,rest=20m (was backoff:after=9,rest=20m) in the capped arm" in verdict.notes[0]
    with pytest.raises(InputError, match=r"was not written.*capped\.revenue"):
        check(log, path, {"arm": {"live": arms["live"]}}, update=True)
