from pathlib import Path

import pytest

from replay import Scenario, read_log, run

STATIC = {"preset": "static"}


@pytest.fixture(scope="module")
def log():
    return read_log(Path(__file__).parents[2] / "examples" / "ads.csv.gz")


def test_each_arm_is_compared_with_the_one_before_it_and_with_the_first(log):
    arms = {"live": STATIC, "most": STATIC | {"keep": 0.803}, "less": STATIC | {"keep": 0.8}}
    arms["random"] = STATIC | {"keep": 0.8, "policy": "random"}
    result = run(log, Scenario(model="lr", arm=arms)).findings
    assert [(comparison.against, comparison.arm) for comparison in result.comparisons] == [
        *(("live", "most"), ("most", "less"), ("less", "random")),
        *(("live", "less"), ("live", "random")),
    ]
    assert [comparison.volume == "different" for comparison in result.comparisons] == [True, True, False, True, True]


def test_the_converged_threshold_as_min_score_reproduces_the_show_rate(log):
    paced = run(log, Scenario(model="lr", arms="static,trimmed", keep=0.7, explore=0)).findings.arms
    fixed_threshold = Scenario(model="lr", arms="trimmed", min_score=paced["trimmed"].threshold, explore=0)
    assert paced["static"].threshold is None
    assert run(log, fixed_threshold).findings.arms["trimmed"].show_rate == pytest.approx(0.7, abs=0.03)


def test_a_rule_is_compared_at_equal_volume_only_with_the_arm_that_is_paced_to_it(log):
    arms = {"all": STATIC, "fewer": {"preset": "trimmed"}, "capped": STATIC | {"policy": "min-gap:gap=1m"}}
    result = run(log, Scenario(model="lr", arm=arms, by=["device"])).findings
    assert [comparison.volume == "different" for comparison in result.comparisons] == [True, False, True]
    for name, arm in result.arms.items():
        assert sum(segment.arms[name].clicks for segment in result.segments if segment.column == "device") == arm.clicks
