import pickle
import subprocess
import sys

import pytest

from policies.rules import RULES
from replay import InputError, Scenario, read_log, run
from simulator.plugins import PluginSpec
from simulator.policy_specs import PrioritySpec, is_rule_text, parse_policy, replace_parameters
from tests.policies.logs import get_log, get_table


@pytest.mark.parametrize("rule", RULES.values())
def test_rule_example_is_in_canonical_form(rule):
    assert str(parse_policy(rule.example)) == rule.example
    assert type(parse_policy(rule.example)) is rule


def test_scenario_normalizes_rule_text():
    assert Scenario(policy="backoff: rest=1200s, after=03").policy == "backoff:after=3,rest=20m"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("backoff", PrioritySpec("backoff")),
        ("frequency-cap", PrioritySpec("frequency-cap")),
        ("backoff:Mine", PluginSpec("policy", "backoff", "Mine")),
        ("runs/day=1/mine.py:Mine", PluginSpec("policy", "runs/day=1/mine.py", "Mine")),
    ],
)
def test_priority_or_plugin_is_not_parsed_as_a_rule(text, expected):
    assert parse_policy(text) == expected
    assert str(expected) == text
    assert not is_rule_text(text)


def test_loading_a_stored_scenario_does_not_run_its_plugin(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("raise SystemExit")
    scenario = Scenario.model_validate({"policy": f"{path}:Mine"})
    assert scenario.model_dump()["policy"] == f"{path}:Mine"
    assert set(pickle.loads(pickle.dumps(scenario.plugins))) == {scenario.policy_spec}


def test_parameters_can_be_read_and_changed():
    assert vars(parse_policy("frequency-cap:ads=5,per=24h")) == {"ads": 5, "per": "1d", "by": None}
    assert replace_parameters("backoff:rest=20m", {"after": "2"}) == "backoff:after=2,rest=20m"
    assert (
        replace_parameters("frequency-cap:ads=5,per=1d,by=site", {"per": "48h"}) == "frequency-cap:ads=5,per=2d,by=site"
    )
    with pytest.raises(InputError, match="threshold has no parameters"):
        replace_parameters("threshold", {"after": "2"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "backoff:afer=3,rest=20m"}, "no key 'afer'. Did you mean after?"),
        ({"policy": "backof:after=3,rest=20m"}, "not a rule. Did you mean backoff?"),
        ({"policy": "backoff:after=3"}, "needs rest=, as in backoff:after=3,rest=20m"),
        ({"policy": "backoff:after=3,after=4,rest=1h"}, "each key once"),
        ({"policy": "backoff:after"}, "each key once, as key=value"),
        ({"policy": "backoff:after=2.5,rest=1h"}, "Expected an integer"),
        ({"policy": "frequency-cap:ads=1,per=1d,by="}, "Expected a column name"),
        ({"policy": "min-gap"}, "needs gap="),
        ({"policy": "min-gap:gap=0"}, "longer than 0"),
        ({"policy": "min-gap:gap=120"}, "not a duration"),
        ({"policy": "threshold:keep=0.5"}, "takes no parameters"),
        ({"policy": "frequency-cap:ads=0,per=1d"}, "ads=0. Expected an integer from 1"),
        ({"policy": "frequency-cap:ads=1,per=day"}, "Or write session"),
        ({"policy": "frequency-cap:ads=1,per=1d,by=advertizer"}, "no such column.*Did you mean advertiser?"),
        ({"policy": "frequency-cap:ads=1,per=1d,by=dwell"}, "known before the ad is shown"),
        ({"policy": "min-gap:gap=2m", "keep": 0.5}, "--keep"),
    ],
)
def test_invalid_rule_error_names_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        run(get_log(5000), Scenario(model="lr", **settings))


def test_rule_requires_a_user_id_column():
    with pytest.raises(InputError, match="--column user_id=NAME"):
        run(read_log(get_table(5000).drop_columns("user_id")), Scenario(model="lr", policy="min-gap:gap=2m"))


def test_policy_specs_does_not_import_numpy():
    code = "import sys, simulator.policy_specs; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_by_column_is_case_insensitive():
    names = [name.title() if name == "advertiser" else name for name in get_table(5000).column_names]
    log = read_log(get_table(5000).rename_columns(names))
    scenarios = (
        Scenario(model="lr", arms="feedback", policy=f"frequency-cap:ads=1,per=1d,by={by}")
        for by in ("Advertiser", "advertiser")
    )
    first, second = (run(log, scenario).findings.arms["feedback"].show_rate for scenario in scenarios)
    assert first == second < 1
