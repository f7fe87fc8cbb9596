import math

import pytest

from replay.experiments.sweep.decisions import Loss
from replay.experiments.sweep.schema import SweepResult
from replay.output.sweep.answer import add_sentences, build_sweep_answer
from tests.sweeps.fixtures import run_sweep

_DECISION_KEYS = {"decision": True, "contests": {"__all__": {"decision"}}}


@pytest.fixture(scope="module")
def cadence_sweep(log):
    return run_sweep(log, {"publish-every": ["1h", "2d"]}, margin=0.5)


@pytest.fixture(scope="module")
def rule_sweep(log):
    settings = {"policy": "backoff:after=3,rest=20m", "arms": "feedback", "fatigue_correction": "off"}
    return run_sweep(log, {"policy.after": [2, 10]}, max_loss="15%", **settings)


def dump_without_decisions(result):
    return result.model_dump(exclude=_DECISION_KEYS)


def make_estimate(low, value, high):
    return {"low": low, "value": value, "high": high}


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0, 0.1, "pass"), (0.1, 0.2, "inconclusive"), (0.11, 0.2, "fail"), (-math.inf, math.inf, "inconclusive")],
)
def test_a_limit_is_checked_against_the_entire_interval(low, high, expected):
    assert Loss(low, 0.1, high).check_limit(0.1) == expected


@pytest.mark.parametrize(
    ("cheapest", "ne_change", "expected"),
    [
        (1, (0.1, 0.2, 0.3), ("pass", "within_limit", [])),
        (1, (0.1, 0.4, 0.7), ("inconclusive", "straddles_limit", [])),
        (0, (0.4, 0.6, 0.8), ("inconclusive", "cheaper_straddles_limit", [1])),
        (0, (0.6, 0.7, 0.8), ("pass", "cheaper_over_limit", [])),
    ],
)
def test_the_cheapest_setting_is_judged_by_the_interval_against_the_margin(
    cadence_sweep, cheapest, ne_change, expected
):
    stored = dump_without_decisions(cadence_sweep)
    stored["contests"][0]["cheapest"] = cheapest
    stored["contests"][0]["standings"][1]["against_best"]["ne_change"] = make_estimate(*ne_change)
    decision = SweepResult.model_validate(stored).decision
    assert (decision.question, decision.selected, decision.alternative) == ("cheapest", cheapest, 1 - cheapest)
    assert (decision.status, decision.reason, decision.undecided) == expected


@pytest.mark.parametrize(
    ("revenue_change", "expected"),
    [
        ((-0.14, -0.1, -0.06), ("pass", "within_limit")),
        ((-0.25, -0.14, -0.03), ("pass", "straddles_limit")),
        ((-0.35, -0.14, 0.07), ("inconclusive", "straddles_limit")),
        ((-0.25, -0.16, -0.07), ("inconclusive", "straddles_limit")),
        ((-0.3, -0.25, -0.2), ("fail", "over_limit")),
    ],
)
def test_a_chosen_rule_is_judged_on_the_held_out_users(rule_sweep, revenue_change, expected):
    stored = dump_without_decisions(rule_sweep)
    stored["choice"]["held_out"]["revenue_change"] = make_estimate(*revenue_change)
    decision = SweepResult.model_validate(stored).decision
    assert (decision.arm, decision.against, decision.selected) == ("feedback", "static", rule_sweep.choice.chosen)
    assert (decision.status, decision.reason) == expected


def test_a_sweep_stored_without_decisions_gets_the_same_ones(cadence_sweep):
    assert SweepResult.model_validate(dump_without_decisions(cadence_sweep)).model_dump() == cadence_sweep.model_dump()


def test_the_conclusion_follows_the_stored_decision(cadence_sweep):
    stored = cadence_sweep.model_dump()
    stored["decision"] |= {"status": "inconclusive", "reason": "straddles_limit"}
    assert cadence_sweep.conclusion.startswith("Worth a live test")
    assert build_sweep_answer(SweepResult.model_validate(stored)).conclusion.label == "This log can't tell"


def test_adding_sentences_does_not_mutate_the_result(rule_sweep):
    stored = rule_sweep.model_dump(exclude={"answer", "conclusion"})
    stored["contests"][0]["answer"] = stored["choice"]["flags"] = stored["choice"]["handover"] = ""
    result = SweepResult.model_validate(stored)
    before = result.model_dump()
    assert add_sentences(result).model_dump() == rule_sweep.model_dump()
    assert result.model_dump() == before
