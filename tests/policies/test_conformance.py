from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from policies.conformance import check_policy
from policies.counts import Shown
from policies.priorities import PRIORITIES
from replay import InputError, Scenario, run
from tests.policies.logs import get_log


@cache
def run_feedback_arm(policy, row_count=125_000):
    scenario = Scenario(arms="feedback", model="lr", publish_every="1h", retrain_every="never", policy=policy)
    return run(get_log(row_count), scenario).findings.arms["feedback"]


def write_plugin(tmp_path, expression):
    path = tmp_path / "mine.py"
    path.write_text(f"import numpy as np\nclass Mine:\n    def priority(self, wave):\n        return {expression}\n")
    return f"{path}:Mine"


@pytest.mark.parametrize("name", PRIORITIES)
def test_builtin_priority_conforms_and_is_paced_within_tolerance(name):
    check_policy(PRIORITIES[name]())
    assert run_feedback_arm(name).show_rate == pytest.approx(0.8, abs=0.001)


@pytest.mark.parametrize(
    ("priority", "message"),
    [
        (lambda wave: 1.0, "one number for each ad"),
        (lambda wave: -wave.session_shown, "not return NaN"),
        (lambda wave: wave.score > 0.5, "booleans from show"),
        (lambda wave: np.random.default_rng().random(len(wave)), "be deterministic"),
        (lambda wave: wave.score / wave.score.mean(), "its own row"),
    ],
)
def test_check_policy_names_the_violated_requirement(priority, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(SimpleNamespace(priority=priority))


@pytest.mark.parametrize("name", ["backoff", "frequency-cap"])
def test_show_rate_falls_with_ignored_count(name):
    rates = {level.ignored: level.show_rate for level in run_feedback_arm(name).by_ignored}
    assert rates[0] > rates[10] + 0.1


def test_feedback_features_lower_show_rate_at_high_ignored_counts():
    arms = run(get_log(125_000), Scenario(arms="online,feedback", model="lr", publish_every="1h")).findings.arms
    without_feedback, with_feedback = (
        {level.ignored: level.show_rate for level in arm.by_ignored} for arm in arms.values()
    )
    assert with_feedback[0] > without_feedback[0]
    assert all(with_feedback[ignored] < without_feedback[ignored] - 0.05 for ignored in (6, 8, 10))


def test_random_has_uniform_show_rate_and_lower_ctr_than_threshold():
    rates = [level.show_rate for level in run_feedback_arm("random").by_ignored if level.opportunities > 2000]
    assert rates == pytest.approx([0.8] * len(rates), abs=0.025)
    assert run_feedback_arm("threshold").ctr > 1.1 * run_feedback_arm("random").ctr


def test_plugin_equivalent_to_builtin_priority_gives_equal_result(tmp_path):
    assert run_feedback_arm(write_plugin(tmp_path, "-np.nan_to_num(wave.ignored_in_a_row)"), 5000) == run_feedback_arm(
        "backoff", 5000
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [("1 / 0", "ZeroDivisionError"), ("wave.score[:, None]", "shape"), ("wave.seconds_since_click", "NaN")],
)
def test_plugin_error_names_the_plugin(tmp_path, expression, message):
    with pytest.raises(InputError, match=rf"mine\.py:Mine .*{message}"):
        run_feedback_arm(write_plugin(tmp_path, expression), 5000)


def test_check_policy_supplies_columns_and_counts_to_a_rule():
    rule = SimpleNamespace(columns=["country"], counts={"today": Shown("1d")})
    rule.show = lambda wave: (wave.today < 2) | (wave["country"] == "NZ")
    check_policy(rule, {"country": ["NZ", "DE"]})
    rule.show = lambda wave: wave.today < wave.today.mean()
    with pytest.raises(AssertionError, match="its own row"):
        check_policy(rule)
