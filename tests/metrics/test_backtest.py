import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from benchmarks.ab_tests import CounterfactualLogs
from replay import InputError, Scenario, backtest, read_log
from replay.cli.commands import app
from simulator.users.world import World

RULE = "backoff:after=2,rest=30m"
SCENARIO = Scenario(model="lr", policy=RULE, publish_every="never", retrain_every="never")


def simulate_logs(rows, **settings):
    world = World(days=2, ctr=0.15, users=8000, ads_per_session=10, features=1, user_spread=0.3, **settings)
    return CounterfactualLogs.from_scenario(SCENARIO.having(warmup="0"), rows, world)


@pytest.fixture(scope="module")
def logs():
    return simulate_logs(80_000, fatigue=0, bursts=0, type_fatigue=0)


def run_backtest(frame, scenario=SCENARIO, **design):
    return backtest(read_log(frame), scenario, **{"bucket": "bucket", "control": "A", "treatment": "B"} | design)


def test_the_true_policy_agrees_with_the_observed_treatment(logs):
    result = run_backtest(frame := logs.sample_ab_test(0))
    assert (result.agrees, result.split.is_valid) == (True, True)

    frame = frame.assign(clicks=frame.click_time.notna(), revenue=frame.value * frame.click_time.notna())
    sums = frame.groupby("bucket").agg(ads=("clicks", "size"), clicks=("clicks", "sum"), revenue=("revenue", "sum"))
    per_user = sums.div(frame.groupby("bucket").user_id.nunique(), axis=0).assign(ctr=sums.clicks / sums.ads)
    observed = (per_user.loc["B"] / per_user.loc["A"] - 1)[["ads", "clicks", "ctr", "revenue"]]
    assert [agreement.observed.value for agreement in result.metrics.values()] == pytest.approx(list(observed))
    for agreement in result.metrics.values():
        assert agreement.difference.value == pytest.approx(agreement.predicted.value - agreement.observed.value)


def test_the_fatigue_correction_reduces_the_error_of_plain_replay():
    result = run_backtest(simulate_logs(120_000, fatigue=0.8, patience=3).sample_ab_test(0))
    ctr = result.metrics["ctr"]
    assert ctr.plain.agrees is False
    assert abs(ctr.difference.value) < abs(ctr.plain.difference.value)
    assert "Plain replay" in str(result)


def test_another_policy_disagrees(logs):
    result = run_backtest(logs.sample_ab_test(0), SCENARIO.having(policy="backoff:after=6,rest=30m"))
    assert (result.agrees, result.metrics["ads_per_user"].agrees) == (False, False)
    assert "the policy that the treatment really ran" in " ".join(str(result).split())


def test_an_uneven_split_is_imbalanced_unless_planned(logs):
    frame = logs.sample_ab_test(1, share=0.45)
    assert "The split is imbalanced" in " ".join(str(run_backtest(frame)).split())
    assert run_backtest(frame, treatment_share=0.45).split.balanced


def test_shared_users_and_different_periods_are_detected(logs):
    frame = logs.sample_ab_test(1)[::8]
    overlapping = frame.assign(bucket=frame.bucket.mask(frame.impression_id % 20 == 0, "A"))
    split = run_backtest(overlapping).split
    assert (split.users_in_both, split.separate) == (
        (overlapping.groupby("user_id").bucket.nunique() == 2).sum(),
        False,
    )
    assert not run_backtest(
        frame[(frame.bucket == "A") | (frame.timestamp > frame.timestamp.median())]
    ).split.simultaneous


def test_too_few_clicks_give_no_conclusion(logs):
    frame = logs.sample_ab_test(1)
    result = run_backtest(frame[frame.user_id < 30])
    assert (result.too_few_clicks, result.agrees, result.metrics["ctr"].agrees) == (True, None, None)
    assert "CTR by" not in str(result)


@pytest.mark.parametrize(
    ("design", "dropped_columns", "message"),
    [
        ({"treatment": "A"}, [], "two different buckets"),
        ({"treatment": "C"}, [], "A.*B|B.*A"),
        ({"bucket": "buket"}, [], "bucket"),
        ({"treatment_share": 50}, [], "between 0 and 1"),
        ({}, ["user_id"], "--column user_id"),
    ],
)
def test_an_invalid_design_raises_input_error(logs, design, dropped_columns, message):
    with pytest.raises(InputError, match=message):
        run_backtest(logs.sample_ab_test(1)[::100].drop(columns=dropped_columns), **design)


def test_the_command_prints_json_and_writes_a_report(logs, tmp_path):
    frame = logs.sample_ab_test(1)[::10].drop(columns="value")
    pd.DataFrame(frame.assign(bucket=frame.bucket.map({"A": 0, "B": 1}))).to_csv(tmp_path / "test.csv", index=False)
    flags = ["--bucket", "bucket", "--control", "0", "--treatment", "1", "--out", str(tmp_path / "out"), "--json"]
    invocation = CliRunner().invoke(app, ["backtest", "--log", str(tmp_path / "test.csv"), *flags, *SCENARIO.flags()])
    assert list(json.loads(invocation.stdout)["metrics"]) == ["ads_per_user", "clicks_per_user", "ctr"]
    assert "Predicted and observed" in (tmp_path / "out" / "report.html").read_text()
