import json
from pathlib import Path

import pytest

from replay import InputError, Scenario, check
from replay.experiments.gate.baseline import Baseline, read_baseline
from replay.experiments.gate.verdict import check_metrics

# As the first release wrote it. It tests backward compatibility, so never update it.
FORMAT_1 = Path(__file__).parent / "format-1.json"


def compute_status(metric, old, new, **sections):
    stored = json.loads(FORMAT_1.read_text()) | {
        "metrics": {"online": {metric: old}},
        "tolerances": {},
        "limits": {},
    }
    (metric_check,) = check_metrics(Baseline(**stored | sections), {"online": {metric: new}})
    assert bool(metric_check.failure) == (metric_check.status in ("worse", "limit", "null"))
    return metric_check.status


@pytest.mark.parametrize(
    ("metric", "old", "worse", "better"),
    [
        ("ne", 0.9, 0.91, 0.89),
        ("auc", 0.7, 0.69, 0.71),
        ("calibration", 0.95, 1.1, 1.01),
        ("calibration", 1.05, 0.9, 0.99),
        ("ctr", 0.05, 0.04, 0.06),
        ("clicks", 1000, 980, 1020),
        ("revenue", 100, 90, 110),
        ("coverage", 0.9, 0.8, 1),
        ("discarded_share", 0.01, 0.02, 0),
        ("label_age_seconds", 600, 900, 300),
    ],
)
def test_each_metric_regresses_in_its_own_direction(metric, old, worse, better):
    assert (compute_status(metric, old, worse), compute_status(metric, old, better)) == ("worse", "better")


def test_a_tolerance_is_absolute_or_relative_and_an_arm_can_override_it():
    assert compute_status("ne", 0.5, 0.55, tolerances={"ne": 0.05}) == "within"
    assert compute_status("ne", 0.5, 0.55, tolerances={"ne": "5%"}) == "worse"
    assert compute_status("ne", 0.5, 0.55, tolerances={"ne": "5%", "online.ne": "10%"}) == "within"
    assert compute_status("ne", 0.5, 0.55, tolerances={"ne": "off"}) == "within"


def test_a_limit_applies_regardless_of_the_baseline_value():
    assert compute_status("ne", 0.9, 0.9, limits={"ne": {"max": 0.8}}) == "limit"
    assert compute_status("ne", 0.9, 0.9, limits={"ne": {"max": 0.8}, "online.ne": {"max": 0.9}}) == "same"
    assert compute_status("ne", 0.9, 0.9, limits={"ne": {"min": 0.95}, "online.ne": {"max": 2}}) == "limit"


def test_a_null_on_either_side_never_passes():
    for old, new in (None, 0.9), (0.9, None), (None, None):
        assert compute_status("ne", old, new, tolerances={"ne": "off"}) == "null"


def test_a_limit_on_an_arm_that_did_not_run_fails(log, write_baseline):
    path = write_baseline(limits={"static.ne": {"max": 2}})
    assert check(log, path).failures == ["The static arm is in the baseline, but did not run."]


def test_a_baseline_stores_every_setting_and_is_deterministic(log, write_baseline, baseline_text):
    assert json.loads(baseline_text)["scenario"].keys() == Scenario.model_fields.keys()
    assert check(log, path := write_baseline(), update=True).updated
    assert path.read_text() == baseline_text


def test_an_update_keeps_the_scenario_tolerances_and_limits(log, write_baseline):
    path = write_baseline(tolerances={"ne": "3%", "online.ctr": "off"}, limits={"coverage": {"min": 0.9}})
    verdict = check(log, path, {"window": "1m"}, update=True)
    new = read_baseline(path)
    assert (new.scenario["model"], new.scenario["window"]) == ("lr", "1m")
    assert (new.get_tolerance("online", "ne"), new.get_tolerance("online", "ctr")) == ("3%", "off")
    assert not verdict
    assert "below its limit of 0.9" in repr(verdict)


def test_a_format_1_baseline_opens():
    baseline = read_baseline(FORMAT_1)
    assert Scenario(**baseline.scenario).window == "5m"
    assert baseline.get_tolerance("online", "ne") == "1%"
    assert baseline.get_limit("online", "coverage").min == 0.8


def test_a_baseline_from_before_the_offline_lag_keeps_a_lag_of_0_through_an_update(log, write_baseline, baseline_text):
    scenario = {name: value for name, value in json.loads(baseline_text)["scenario"].items() if name != "offline_lag"}
    check(log, path := write_baseline(scenario=scenario), update=True)
    assert (json.loads(baseline_text)["scenario"]["offline_lag"], read_baseline(path).scenario["offline_lag"]) == (
        "1h",
        "0",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_opens_in_other_encodings_and_line_endings(baseline_text, write_baseline, tmp_path, encoding):
    (tmp_path / "other.json").write_text(baseline_text, encoding=encoding, newline="\r\n")
    assert read_baseline(tmp_path / "other.json") == read_baseline(write_baseline())


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"format": 2, "new_key": 1}, "has format 2"),
        ({"tolerances": {"calibraton": 0.1}}, "Did you mean calibration"),
        ({"tolerances": {"ne": -1}}, "at tolerances.ne: -1 is not a tolerance"),
        ({"tolerances": {"ne": "1e2%"}}, "is not a tolerance"),
        ({"tolerances": {"ne": "+1%"}}, "is not a tolerance"),
        ({"limits": {"onlin.ne": {"max": 1}}}, "Did you mean online.ne"),
        ({"limits": {"ne": {"maximum": 1}}}, "at limits.ne.maximum"),
        ({"limits": {"ne": {"max": float("nan")}}}, "at limits.ne.max"),
        ({"metrics": {}}, "at metrics"),
        ({"scenario": {"window": "soon"}}, "baseline.json: --window"),
    ],
)
def test_a_validation_error_names_its_location(log, write_baseline, sections, message):
    with pytest.raises(InputError, match=message):
        check(log, write_baseline(**sections))


@pytest.mark.parametrize("text", ["timestamp,clicked", '{"name": "other"}', '{"format": 1, "format": 1, "metrics": 1}'])
def test_an_update_never_overwrites_a_file_that_it_cannot_read(log, tmp_path, text):
    (path := tmp_path / "existing").write_text(text)
    with pytest.raises(InputError, match="is not a"):
        check(log, path, update=True)
    assert path.read_text() == text


def test_a_missing_baseline_or_an_output_at_its_path_is_rejected(log, write_baseline, tmp_path):
    with pytest.raises(InputError, match="Write one with --update"):
        check(log, tmp_path / "absent.json")
    with pytest.raises(InputError, match="a file of its own"):
        check(log, write_baseline(), junit=write_baseline())
