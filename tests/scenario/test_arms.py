import shlex
import tomllib

import numpy as np
import pandas as pd
import pytest

from replay import InputError, Scenario, read_log, run, sweep
from replay.experiments.generate import generate_table
from replay.runner.plan import build_plan
from simulator.plugins import PluginSpec

RULE = "frequency-cap:ads=2,per=1h,by=ad_type"
CONFIG_TEXT = f"""
window = "5m"
model = "lr"

[arm.production]
preset = "static"
features = ["site", "device"]

[arm.quick]
preset = "online"
publish-every = "1h"
keep = 0.5

[arm.capped]
policy = "{RULE}"
fault = ["click-loss:start=1d,duration=2h,rate=0.5", "crash:start=30h"]
"""
ARM_FLAGS = [
    "production:preset=static,features=site,device",
    "quick:preset=online,publish-every=60m,keep=0.5",
    f"capped:policy={RULE},fault=click-loss:start=1d,duration=2h,rate=0.5,fault=crash:start=30h",
]
FAST_SCENARIO = Scenario(model="lr", publish_every="1h")


@pytest.fixture(scope="module")
def log():
    return read_log(generate_table(8000, days=2, ctr=0.1))


def test_a_file_and_flags_give_the_same_arms():
    scenario = Scenario(**tomllib.loads(CONFIG_TEXT))
    assert scenario == Scenario(window="5m", model="lr", arm=ARM_FLAGS)
    assert scenario.arms == ("production", "quick", "capped")
    assert [scenario.of(arm).window for arm in scenario.arms] == ["5m"] * 3
    assert [scenario.of(arm).keep for arm in scenario.arms[:2]] == [1, 0.5]
    assert len(scenario.of("capped").fault) == 2


@pytest.mark.parametrize(
    "scenario", [Scenario(**tomllib.loads(CONFIG_TEXT)), Scenario(policy=RULE, by="site", arms="feedback")]
)
def test_a_scenario_round_trips_through_json_and_flags(scenario):
    assert Scenario(**scenario.model_dump(mode="json")) == scenario
    arguments = shlex.split(shlex.join(scenario.flags()))
    settings = {}
    for flag, value in zip(arguments[::2], arguments[1::2], strict=True):
        settings[flag[2:]] = [*settings.get(flag[2:], ()), value] if flag in ("--arm", "--by") else value
    assert Scenario(**settings) == scenario


def test_a_list_with_a_defined_arm_keeps_its_order():
    assert Scenario(arm="mine:keep=0.5", arms="mine,static").arms == ("mine", "static")


def test_a_list_of_presets_is_sorted_into_their_declared_order():
    assert Scenario(arms="online,static").arms == ("static", "online")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arm": "a:windw=5m"}, "give each setting once|Did you mean window"),
        ({"arm": {"a": {"windw": "5m"}}}, "In the arm a: .*Did you mean window"),
        ({"arm": {"a": {"seed": 1}}}, "--seed is the same for every arm"),
        ({"arm": {"a": {"name": "b"}}}, "no setting 'name'"),
        ({"arm": "a:preset=statik"}, "Did you mean static"),
        ({"arm": ["a:keep=0.5", "a:keep=0.6"]}, "Define the arm a once"),
        ({"arm": {"a.b": {}}}, "cannot name an arm"),
        ({"arm": 3}, "a table"),
        ({"arm": "a:keep=0.5", "arms": "b"}, "'b' is not an arm"),
        ({"policy": RULE, "keep": 0.8}, "is a rule.*Remove --keep"),
        ({"policy": RULE, "arm": "a:keep=0.5"}, "In the arm a: .*Remove --keep"),
    ],
)
def test_an_invalid_arm_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Scenario(**settings)


def test_an_arm_matches_a_separate_run_with_its_settings(log):
    combined = run(
        log, FAST_SCENARIO.having(arm=["a:preset=online,features=site,ad_id", "b:window=10s,session-gap=5m"])
    ).findings
    assert (
        combined.arms["a"]
        == run(log, FAST_SCENARIO.having(arms="online", features="ad_id,site")).findings.arms["online"]
    )
    separate = run(log, FAST_SCENARIO.having(arms="feedback", window="10s", session_gap="5m")).findings
    assert dict(combined.arms["b"], by_ignored=None) == dict(separate.arms["feedback"], by_ignored=None)
    assert {importance.feature for importance in combined.arms["a"].importance} == {"site", "ad_id"}


def test_a_score_column_is_a_feature_only_of_an_arm_that_names_it():
    table = generate_table(2000, ctr=0.1).to_pandas().assign(pctr=np.random.default_rng(0).random(2000))
    arms = build_plan(read_log(table), Scenario(arm=["a:model=column:pctr", "b", "c:features=pctr,site"])).arms
    assert "pctr" not in arms["b"][0].warmup.features
    assert arms["c"][0].warmup.features == ("pctr", "site")


@pytest.mark.parametrize("arms", ["static,trimmed,online,feedback", "trimmed"])
def test_trimmed_and_online_are_paced_to_a_rules_volume(log, tmp_path, arms):
    rule_show_rate = run(log, FAST_SCENARIO.having(policy=RULE, arms="feedback")).findings.arms["feedback"].show_rate
    findings = run(log, FAST_SCENARIO.having(policy=RULE, arms=arms), predictions=tmp_path / "scores.parquet").findings
    scores = pd.read_parquet(tmp_path / "scores.parquet").groupby("arm")
    assert 0.3 < rule_show_rate < 0.78
    for arm in findings.arms.keys() - {"static"}:
        assert findings.arms[arm].show_rate == pytest.approx(rule_show_rate, abs=0.005)
        assert scores["shown"].mean()[arm] == findings.arms[arm].show_rate
    assert len({tuple(rows["impression_id"]) for _, rows in scores}) == 1


def test_a_segment_cannot_be_an_outcome(log):
    with pytest.raises(InputError, match="dwell is not known until after"):
        run(log, FAST_SCENARIO.having(by="dwell"))


class ConstantModel:
    def __init__(self, probability):
        self.probability = probability

    def predict(self, rows):
        return np.full(len(rows.ids), self.probability)

    def learn(self, rows, clicked):
        pass


def test_a_scenario_copies_plugin_objects_when_it_is_created(log):
    class ReversedPriority:
        def priority(self, wave):
            return -wave.score

    model = ConstantModel(0.25)
    scenario = FAST_SCENARIO.having(
        arm={"steady": {"preset": "static", "model": model}, "worst": {"policy": ReversedPriority}, "best": {}}
    )
    model.probability = 0.5
    arms = run(log, scenario).findings.arms
    assert arms["steady"].calibration == pytest.approx(0.25 / arms["steady"].ctr)
    assert arms["worst"].ctr < arms["steady"].ctr < arms["best"].ctr


@pytest.fixture(scope="module")
def scored_log():
    table = generate_table(2000, ctr=0.1).to_pandas()
    return read_log(table.assign(pCTR=np.random.default_rng(0).random(2000)))


@pytest.mark.parametrize(
    "settings",
    [
        {"arm": ["a:model=column:pCTR", "b"]},
        {"arm": ["a:model=column:pctr", "b"], "arms": "b"},
        {"model": "column:pctr", "arm": "b:model=lr"},
    ],
)
def test_a_score_column_is_not_a_feature_for_any_spelling_or_arm_selection(scored_log, settings):
    assert "pctr" in scored_log.summary.features
    assert "pctr" not in build_plan(scored_log, Scenario(**settings)).arms["b"][0].warmup.features


def test_a_score_column_is_not_a_feature_of_other_models_in_a_sweep(scored_log):
    findings = (
        sweep(scored_log, {"model": "column:pctr,lr"}, FAST_SCENARIO.having(arms="static"), workers=1).runs[1].result
    )
    assert "site" in (features := {importance.feature for importance in findings.arms["static"].importance})
    assert "pctr" not in features
    assert run(scored_log, findings.scenario).findings == findings


def test_arms_that_show_the_same_ads_do_not_differ_by_their_session_gaps(log):
    scenario = FAST_SCENARIO.having(arm=["a:preset=trimmed", "b:preset=trimmed,session-gap=20s"], by="device")
    findings = run(log, scenario).findings
    assert findings.comparisons[0].fatigue_corrected
    assert findings.comparisons[0].ctr_lift.value == 0
    assert all(segment.arms["a"] == segment.arms["b"] for segment in findings.segments)
    group = sweep(log, {"session-gap": "20s,30m"}, FAST_SCENARIO.having(arms="trimmed"), workers=1).contests[0]
    assert [candidate.against_best.ctr_lift.value for candidate in group.standings if candidate.against_best] == [0]


def test_fault_cost_of_a_paced_arm_uses_the_fault_free_volume_of_its_rule(log):
    scenario = FAST_SCENARIO.having(policy=RULE, arms="online,feedback")
    faulty = run(log, scenario.having(fault="impression-outage:start=1d,duration=12h,scope=stream")).findings
    fault_free = run(log, scenario).findings
    for incident in faulty.incidents:
        assert incident.cost.ads_lost == fault_free.arms[incident.arm].shown - faulty.arms[incident.arm].shown < -100


def test_plugins_include_a_rule_that_is_only_a_volume_reference():
    assert Scenario(policy="mine.py:Rule", arms="static,trimmed").plugins == [PluginSpec("policy", "mine.py", "Rule")]


def test_the_order_of_simultaneous_ads_does_not_leak_clicks_to_a_rule():
    user_index = np.arange(4000) // 4
    clicked = np.random.default_rng(0).random(4000) < 0.2
    log = read_log(
        pd.DataFrame({"timestamp": 1_700_000_000 + 61 * user_index, "user_id": user_index, "clicked": clicked})
    )
    arm = run(log, FAST_SCENARIO.having(arms="feedback", policy="min-gap:gap=1s")).findings.arms["feedback"]
    assert arm.show_rate == 0.25
    assert arm.ctr == pytest.approx(0.2, abs=0.04)


def test_a_log_with_validation_errors_is_not_replayed():
    sampled = (
        generate_table(2000, ctr=0.1)
        .to_pandas()
        .assign(sample_weight=lambda table: np.where(table["click_time"].isna(), 10, 1))
    )
    with pytest.raises(InputError, match="sample"):
        run(read_log(sampled, ask=False), FAST_SCENARIO)


def test_an_arm_with_a_plugin_rule_ignores_inherited_pacing(log):
    class ScoreFloor:
        def show(self, wave):
            return wave.score > 0.1

    arms = build_plan(log, Scenario(keep=0.7, arm={"paced": {}, "rule": {"policy": ScoreFloor}})).arms
    assert [specs[0].delivery.keep for specs in arms.values()] == [0.7, None]
    with pytest.raises(InputError, match="Remove --keep"):
        build_plan(log, Scenario(arm={"rule": {"policy": ScoreFloor, "keep": 0.7}}))


def test_revenue_is_not_compared_between_arms_that_are_priced_differently(log):
    findings = run(
        log, FAST_SCENARIO.having(arm=["a:preset=static", "b:preset=trimmed,pricing=cpm"], by="device")
    ).findings
    [comparison] = findings.comparisons
    assert comparison.ctr_lift
    assert comparison.revenue_change is comparison.break_even is comparison.replacement_share is None
    assert "paid for clicks" in comparison.why_null["revenue_change"]
    assert not any(segment.comparisons[0].revenue_change for segment in findings.segments)


def test_exploring_does_not_make_a_static_arm_withhold_ads():
    assert Scenario(arm="a:preset=static,explore=0.1").of("a").keep == 1


def test_the_output_lists_used_features_and_unused_score_columns(scored_log):
    def render_text(**settings):
        return " ".join(str(run(scored_log, FAST_SCENARIO.having(**settings))).split())

    assert "pctr went to no model" in render_text(arm=["a:model=column:pctr", "b:preset=static"])
    assert "Features device and site. " in render_text(arms="static", features="site,device")
    assert "Features" not in render_text(arms="static", model="column:pctr")


def test_a_log_without_users_gets_one_note_and_no_sample_size():
    log = read_log(generate_table(8000, days=2, ctr=0.1).drop_columns("user_id"))
    result = run(log, FAST_SCENARIO.having(arms="static,feedback"))
    text = " ".join(str(result).split())
    assert text.count("there is no feedback") == 1
    assert "Live test" not in text
    assert result.findings.comparisons[0].test_users == {}


class EveryNth:
    def __init__(self, step_size):
        self.step_size = step_size

    def show(self, wave):
        return np.arange(len(wave)) % self.step_size == 0


def test_a_plugin_object_is_named_with_its_hash_only_if_two_share_a_class(log):
    def render_text(**steps):
        arms = {"all": {"preset": "static"}} | {
            name: {"policy": EveryNth(step_size)} for name, step_size in steps.items()
        }
        return " ".join(str(run(log, FAST_SCENARIO.having(arm=arms))).split())

    assert "policy EveryNth" in render_text(half=2)
    assert "policy object:EveryNth@" in render_text(half=2, third=3)


def test_a_share_may_be_a_percentage():
    assert Scenario(keep="57%", explore="7 %") == Scenario(keep=0.57, explore=0.07)
    assert Scenario(arm=["a:keep=50%"]).of("a").keep == 0.5
    with pytest.raises(InputError, match="--keep"):
        Scenario(keep="120%")


def test_a_table_under_arms_gets_an_error_that_suggests_arm():
    with pytest.raises(InputError, match=r"\[arm\.NAME\]"):
        Scenario(**tomllib.loads('[arms.a]\npreset = "static"'))


def test_a_model_cannot_read_an_outcome(log):
    model = ConstantModel(0.5)
    model.log_columns = ["site", "dwell"]
    with pytest.raises(InputError, match="dwell is not known until after"):
        run(log, FAST_SCENARIO.having(model=model))


def test_cpm_pricing_is_rejected_if_only_clicks_have_a_value():
    table = generate_table(4000, ctr=0.1).to_pandas()
    log = read_log(table.assign(value=table["value"].where(table["click_time"].notna())))
    with pytest.raises(InputError, match="the value follows a click"):
        run(log, FAST_SCENARIO.having(pricing="cpm"))
