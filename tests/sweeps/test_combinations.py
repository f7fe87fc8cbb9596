import pytest

from replay import InputError, Scenario
from replay.experiments.sweep.combinations import expand_grid, find_first_rule, merge_grid
from replay.scenario import read_config
from tests.sweeps.fixtures import ROOT

OUTAGE, SKEW = "click-outage:start=36h,duration=2h", "clock-skew:start=1d,duration=1h,offset=+5s"


def expand_scenarios(vary):
    return [combination.scenario for combination in expand_grid(vary, Scenario())]


def test_the_last_setting_varies_fastest_and_names_keep_their_spelling():
    combinations = expand_grid({"publish-every": "1m, 1h,", "seed": range(2)}, Scenario(window="5m"))
    assert [combination.vary for combination in combinations] == [
        {"publish-every": interval, "seed": seed} for interval in ("1m", "1h") for seed in "01"
    ]
    assert combinations[3].scenario == Scenario(window="5m", publish_every="1h", seed=1)


def test_every_setting_can_be_varied():
    for name, default in Scenario().model_dump(exclude={"arm", "by", "features"}).items():
        assert expand_scenarios({name: [default]}) == [Scenario()]


def test_faults_keep_their_commas_and_join_with_a_plus():
    expected = [Scenario(), Scenario(fault=OUTAGE), Scenario(fault=[SKEW, OUTAGE])]
    assert expand_scenarios({"fault": f"none,{OUTAGE},{SKEW}+{OUTAGE}"}) == expected
    table = {"kind": "click-outage", "start": "36h", "duration": "2h"}
    assert expand_scenarios({"fault": [[], table, [SKEW, table]]}) == expected


def test_arms_join_with_a_plus():
    expected = [Scenario(arms="static,online"), Scenario(arms="online")]
    assert expand_scenarios({"arms": "static+online,online"}) == expected
    assert expand_scenarios({"arms": [["static", "online"], "online"]}) == expected


def test_features_join_with_a_plus():
    expected = [Scenario(features="site"), Scenario(features="device,site"), Scenario()]
    assert expand_scenarios({"features": "site,site+device,all"}) == expected
    assert expand_scenarios({"features": [["site"], ["site", "device"], "all"]}) == expected


def test_commas_inside_a_rule_do_not_split_values():
    policies = ["backoff:after=3,rest=20m", "threshold", "frequency-cap:ads=5,per=1d,by=site", "min-gap:gap=2m"]
    assert [combination.policy for combination in expand_scenarios({"policy": ",".join(policies)})] == policies


@pytest.mark.parametrize(
    "vary", [{"policy.after": "2,5", "policy.rest": "1h"}, {"policy": {"after": [2, 5], "rest": "1h"}}]
)
@pytest.mark.parametrize("policy", ["backoff", "backoff:after=3,rest=20m"])
def test_the_parameters_of_a_rule_are_varied(vary, policy):
    combinations = expand_grid(vary, Scenario(policy=policy))
    assert [combination.scenario.policy for combination in combinations] == [
        "backoff:after=2,rest=1h",
        "backoff:after=5,rest=1h",
    ]
    assert combinations[0].vary == {"policy.after": "2", "policy.rest": "1h"}


def test_a_rule_may_lack_the_parameters_that_are_varied():
    assert find_first_rule("frequency-cap:per=1d", {"policy.ads": "2,5"}) == "frequency-cap:ads=2,per=1d"
    assert find_first_rule("threshold", {"policy": "min-gap:gap=1m,random"}) is None


def test_varying_an_arm_override_leaves_other_arms_unchanged():
    base = Scenario(arm={"production": {"preset": "static"}, "candidate": {"policy": "min-gap:gap=1m"}})
    combinations = expand_grid({"arm.candidate.model": "lr,gbdt", "arm.candidate.policy.gap": "5m"}, base)
    candidates = [combination.scenario.of("candidate") for combination in combinations]
    assert [(arm.model, arm.policy) for arm in candidates] == [("lr", "min-gap:gap=5m"), ("gbdt", "min-gap:gap=5m")]
    assert {combination.scenario.of("production") for combination in combinations} == {base.of("production")}
    (preset,) = expand_scenarios({"arm.online.window": "1h"})
    assert (preset.arms, preset.of("online").window, preset.of("feedback").window) == (Scenario().arms, "1h", "10m")


def test_one_value_spelled_two_ways_runs_once():
    assert len(expand_scenarios({"window": "60s,1m,2m"})) == 2


def test_flags_override_the_file():
    from_file = {"publish_every": ["1m"], "window": ["1m"], "keep": [0.5]}
    assert merge_grid(from_file, {"publish-every": "1h,1d"}, {"window": "5m"}) == {
        "keep": [0.5],
        "publish-every": "1h,1d",
    }
    with pytest.raises(InputError, match="must be a table"):
        merge_grid("window=1m,2m", {})


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({}, "Nothing is varied"),
        ({"windw": "1m"}, "Did you mean window"),
        ({"window": "1m,5"}, "'5' is not a duration"),
        ({"window": ""}, "has no values"),
        ({"policy.after": "2,3"}, "threshold has no parameters"),
        ({"policy": "min-gap", "policy.after": "2"}, "min-gap has no key 'after'"),
        ({"policy": "frequency-cap:per=1d", "policy.ads": "0,1"}, "ads=0"),
        ({"policy": "min-gap:gap=1m", "keep": "0.5,0.9"}, "Remove --keep"),
        ({"arm.onlin.window": "1m"}, "Did you mean online"),
        ({"window.short": "1m"}, "names no setting"),
        ({"publish-every": "1m", "publish_every": "1h"}, "set twice"),
        ({"seed": range(40), "trees": range(1, 41)}, "1,600 runs"),
    ],
)
def test_an_invalid_grid_is_rejected_before_any_run(vary, message):
    with pytest.raises(InputError, match=message):
        expand_scenarios(vary)


@pytest.mark.parametrize("name", ["update-frequency", "waiting-window", "outage-drill", "policies", "rules"])
def test_each_example_scenario_is_a_valid_sweep(name):
    settings = read_config(ROOT / "examples" / f"{name}.toml")
    combinations = expand_grid(merge_grid(settings.pop("vary"), {}), Scenario(**settings))
    assert len(combinations) > 1
    assert all(isinstance(combination.scenario, Scenario) for combination in combinations)
