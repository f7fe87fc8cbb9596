"""A run's decision and its text, for comparisons whose estimates are overridden."""

import json

import pytest

from replay import Result, load
from replay.api.report import build_result_page
from replay.metrics.schema import Estimate, FatigueBound, FatigueRange
from replay.results.decision import Decision
from replay.results.run import RunResult
from tests.report.results import CUSTOM_ARMS, run_replay

GAIN, LOSS, NOT_SIGNIFICANT, NEGLIGIBLE = (
    (0.03, 0.01, 0.05),
    (-0.03, -0.05, -0.01),
    (0.01, -0.02, 0.04),
    (0.0, -0.0005, 0.0005),
)
LABELS = {"pass": "Worth a live test", "fail": "Not worth a live test", "inconclusive": "This log can't tell"}


def make_estimate(values):
    return values and Estimate(**dict(zip(("value", "low", "high"), values, strict=True)))


def override_changes(result, fatigue=None, **changes):
    """Return `result` with `changes` in its only comparison, and with its decision computed again."""
    [comparison] = result.comparisons
    update = {key: make_estimate(values) for key, values in changes.items()} | {"fatigue": fatigue}
    return RunResult(**dict(result) | {"comparisons": [comparison.model_copy(update=update)], "decision": None})


def assert_decision(result, status, reason, label_suffix=""):
    assert (result.decision.status, result.decision.reason) == (status, reason)
    assert build_result_page(result).answer.conclusion.label == LABELS[status] + label_suffix


@pytest.mark.parametrize(
    ("ctr", "revenue", "status", "reason"),
    [
        (GAIN, GAIN, "pass", "significant_gain"),
        (GAIN, None, "pass", "significant_gain"),
        (GAIN, NOT_SIGNIFICANT, "pass", "significant_gain"),
        (LOSS, GAIN, "pass", "significant_gain"),
        (GAIN, (-0.02, -0.05, 0.01), "inconclusive", "revenue_may_fall"),
        (GAIN, LOSS, "fail", "significant_loss"),
        (LOSS, NOT_SIGNIFICANT, "fail", "significant_loss"),
        (NOT_SIGNIFICANT, NOT_SIGNIFICANT, "inconclusive", "not_significant"),
        (NEGLIGIBLE, NOT_SIGNIFICANT, "inconclusive", "not_significant"),
        (NEGLIGIBLE, NEGLIGIBLE, "fail", "negligible_gain"),
        ((0.03, None, None), None, "inconclusive", "not_significant"),
    ],
)
def test_at_equal_volume_revenue_decides_and_then_ctr(ctr, revenue, status, reason):
    result = override_changes(
        run_replay(arms="trimmed,online"), ctr_lift=ctr, clicks_change=ctr, revenue_change=revenue
    )
    assert_decision(result, status, reason)


def test_a_gain_that_depends_on_the_fatigue_correction_is_inconclusive():
    uncorrected = FatigueBound(ctr_lift=make_estimate(NOT_SIGNIFICANT), clicks_change=make_estimate(NOT_SIGNIFICANT))
    fatigue = FatigueRange(users_differ=uncorrected, users_tire=uncorrected)
    result = override_changes(run_replay(arms="trimmed,online"), fatigue, ctr_lift=GAIN, revenue_change=None)
    assert_decision(result, "inconclusive", "depends_on_fatigue")


@pytest.mark.parametrize(
    ("ne", "auc", "status", "reason"),
    [
        (LOSS, NOT_SIGNIFICANT, "pass", "significant_gain"),
        (GAIN, GAIN, "pass", "better_ranking"),
        (GAIN, LOSS, "fail", "significant_loss"),
        (NEGLIGIBLE, NEGLIGIBLE, "fail", "negligible_gain"),
        (NOT_SIGNIFICANT, NOT_SIGNIFICANT, "inconclusive", "not_significant"),
    ],
)
def test_between_models_a_lower_ne_or_a_higher_auc_decides(ne, auc, status, reason):
    result = override_changes(run_replay(arms="static,online", keep=1), ne_change=ne, auc_change=auc)
    assert_decision(result, status, reason)


@pytest.mark.parametrize(
    ("revenue", "status", "reason", "label_suffix"),
    [
        (GAIN, "pass", "gain_with_fewer_ads", ""),
        ((-0.1, -0.12, -0.08), "pass", "better_than_random", ", if you want fewer ads"),
        ((-0.19, -0.22, -0.16), "inconclusive", "similar_to_random", " whether trimmed beats withholding at random"),
        ((-0.3, -0.33, -0.27), "fail", "worse_than_random", ""),
    ],
)
def test_withholding_a_fifth_of_the_ads_must_cost_less_than_a_fifth_of_the_revenue(
    revenue, status, reason, label_suffix
):
    result = override_changes(run_replay(arms="static,trimmed"), revenue_change=revenue, replacement_share=None)
    assert_decision(result, status, reason, label_suffix)


def test_the_last_step_decides_an_ablation():
    decision = run_replay().decision
    assert (decision.arm, decision.against, decision.step) == ("feedback", "static", ("feedback", "online"))


def test_each_user_defined_arm_has_a_decision_against_the_first():
    result = run_replay(arm=CUSTOM_ARMS, by="device")
    decisions = [result.decision, *result.other_decisions]
    assert {(decision.arm, decision.against) for decision in decisions} == {
        ("narrow", "production"),
        ("static", "production"),
    }


def test_a_single_arm_has_no_decision():
    assert run_replay(arms="static").decision is None


def test_too_few_clicks_are_inconclusive():
    decision = run_replay("sparse").decision
    assert (decision.status, decision.reason) == ("inconclusive", "too_few_clicks")


def test_loading_computes_a_missing_decision_and_keeps_a_stored_one(tmp_path):
    result, path = run_replay(), tmp_path / "result.json"
    stored = json.loads(Result(result).to_json())
    del stored["decision"], stored["other_decisions"]
    path.write_text(json.dumps(stored))
    assert load(path).findings.decision == result.decision

    stored["decision"] = {"arm": "online", "against": "static", "status": "fail", "reason": "identical_arms"}
    path.write_text(json.dumps(stored))
    assert load(path).findings.decision == Decision(**stored["decision"])
