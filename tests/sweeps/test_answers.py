import pandas as pd
import pytest

from replay import InputError, read_log, run
from replay.api.sweep import SweepReport
from replay.output.sweep.answer import add_sentences
from replay.output.sweep.page import build_sweep_page
from tests.sweeps.fixtures import FAST_SCENARIO, render_text, run_sweep

CADENCES = {"publish-every": ["1h", "12h", "2d", "never"]}


@pytest.fixture(scope="module")
def cadence_sweep(log):
    return run_sweep(log, CADENCES)


def test_ne_worsens_with_the_publish_interval_on_a_drifting_log(cadence_sweep):
    table = cadence_sweep.table
    assert table["ne"].is_monotonic_increasing
    assert table["publishes"].is_monotonic_decreasing
    assert list(table["best"]) == list(table["cheapest"]) == [True, False, False, False]
    assert list(table["ne_change.value"][1:]) == pytest.approx(list(table["ne"][1:] / table["ne"][0] - 1))
    assert (table["ne_change.low"][2:] > 0).all()


def test_the_cheapest_is_the_longest_interval_within_the_margin(log, cadence_sweep):
    margin = cadence_sweep.table["ne_change.value"][1:3].mean()
    result = run_sweep(log, CADENCES, margin)
    assert list(result.table["within_margin"]) == [True, True, False, False]
    assert result.answer.startswith("publish-every=12h is the cheapest")
    hourly, twice_daily = result.table["publishes"][:2]
    assert f"cuts publishes from {hourly} to {twice_daily}" in result.answer


@pytest.mark.parametrize("limits", [{"margin": None}, {"margin": [1]}, {"max_loss": False}])
def test_a_limit_that_is_not_a_number_is_rejected(log, limits):
    with pytest.raises(InputError, match="must be at least 0 and below 1"):
        run_sweep(log, CADENCES, **limits)


def test_an_interval_that_straddles_the_margin_is_inconclusive(log, cadence_sweep):
    margin = cadence_sweep.table["ne_change.value"][1] + 1e-6
    inconclusive = run_sweep(log, CADENCES, margin)
    assert inconclusive.conclusion.startswith("This log can't tell. The interval of publish-every=12h straddles")
    assert "chosen, straddles" in render_text(inconclusive)
    assert run_sweep(log, CADENCES, 0.5).conclusion.startswith("Worth a live test")


def test_the_reference_row_is_labelled_reference_and_not_best(cadence_sweep):
    assert [line.split()[0] for line in str(cadence_sweep).splitlines() if "  reference" in line] == ["1h", "1h"]
    assert "best" not in render_text(cadence_sweep)


@pytest.mark.parametrize(
    ("vary", "cheapest"), [({"model": "gbdt-lr,lr"}, "lr"), ({"features": "ad_id+site+placement,site"}, "site")]
)
def test_the_cost_includes_the_scoring_cost_of_the_model(log, vary, cheapest):
    table = run_sweep(log, vary, margin=0.5, trees=4).table
    assert list(table.iloc[:, 0][table["cheapest"]]) == [cheapest]


def test_the_arm_whose_setting_is_varied_is_evaluated(log):
    arms = {"production": {"preset": "static"}, "candidate": {"preset": "static"}, "other": {"preset": "trimmed"}}
    result = run_sweep(log, {"arm.candidate.features": "site,all"}, arm=arms)
    assert list(result.table["arm"]) == ["candidate"] * 2
    assert list(result.table["ne"]) == [sweep_run.result.arms["candidate"].ne for sweep_run in result.runs]
    assert result.table["ne"][0] != result.table["ne"][1] == result.runs[0].result.arms["production"].ne


def test_an_objective_that_no_setting_affects_ranks_nothing(log):
    result = run_sweep(log, {"window": "1m,1h"}, objective="revenue", keep=1)
    assert (result.contests[0].best, result.contests[0].cheapest) == (None, None)
    assert "each shows every ad" in result.answer


def test_comparing_runs_matches_comparing_arms_in_one_replay(log):
    (group,) = run_sweep(log, {"arms": "trimmed,online"}).contests
    (replayed,) = run(log, FAST_SCENARIO.having(arms="trimmed,online")).findings.comparisons
    comparison = group.standings[0].against_best
    assert comparison.volume == replayed.volume != "different"
    assert 1 + comparison.ctr_lift.value == pytest.approx(1 / (1 + replayed.ctr_lift.value))


def test_seeds_are_pooled_and_never_chosen(log):
    windows = {"window": "5s,10m"}
    varied, repeated = run_sweep(log, windows | {"seed": range(3)}), run_sweep(log, windows, repeats=3)
    assert varied.table[["ne", "ne_change.low"]].equals(repeated.table[["ne", "ne_change.low"]])
    assert varied.answer == repeated.answer
    assert "in all 3 seeds" in varied.answer
    assert run_sweep(log, {"seed": range(2)}).contests[0].cheapest is None


def test_the_answer_reports_how_many_seeds_agree(log):
    result = run_sweep(log, {"sample-rate": [0.5, 0.51], "seed": range(6)}, margin=0)
    losses = [[sweep_run.result.arms["online"].ne for sweep_run in result.runs[start : start + 6]] for start in (0, 6)]
    (group,) = result.contests
    win_count = sum(
        loss <= other_loss for loss, other_loss in zip(losses[group.cheapest], losses[1 - group.cheapest], strict=True)
    )
    assert 0 < group.seeds_agreeing == win_count < 6
    assert f"only {win_count} of 6 seeds" in result.answer


@pytest.mark.parametrize(
    ("vary", "settings", "message"),
    [
        ({"publish-every": "1h,2d"}, {"retrain_every": "1d"}, "A retrain every 1d hides publish-every=2d"),
        ({"publish-every": "1h,2h"}, {"window": "1d"}, "A window of 1d hides the difference"),
        ({"retrain-every": "2d,1w"}, {}, "retrain-every=1w is longer than"),
        ({"keep": "0.5,0.7"}, {"min_score": 0.05}, "--min-score overrides it"),
        ({"policy": "random,backoff"}, {}, "only an arm with the feedback preset"),
        ({"window": "1m,1h"}, {"arms": "static"}, "static arm, which does not learn"),
    ],
)
def test_a_masked_setting_gets_a_note(log, cadence_sweep, vary, settings, message):
    assert message in " ".join(run_sweep(log, vary, **settings).notes)
    assert message not in " ".join(cadence_sweep.notes)


def test_a_fault_is_a_condition_and_never_the_cheapest_choice(log):
    outage = "click-outage:start=2d,duration=1d"
    assert run_sweep(log, {"fault": ["none", outage]}, margin=0.9).contests[0].cheapest is None
    result = run_sweep(log, {"fault": ["none", outage], "guard": "cusum,off"}, fault_cost="off")
    assert [group.given for group in result.contests] == [{"fault": "none"}, {"fault": outage}]
    assert result.contests[1].answer.startswith("guard=cusum has the lowest NE")


def test_policies_get_a_curve_each_and_are_compared_at_equal_volume(log):
    result = run_sweep(log, {"policy": "random,threshold", "keep": [0.9, 0.5]}, arms="static,feedback")
    random_curve, threshold_curve = result.tradeoff
    assert [point.show_rate for point in threshold_curve.points] == pytest.approx([0.5, 0.9], abs=0.01)
    assert [point.clicks_kept for point in random_curve.points] == pytest.approx([0.5, 0.9], abs=0.05)
    for point in threshold_curve.points:
        arms = result.runs[point.run].result.arms
        assert point.clicks_kept == arms["feedback"].clicks / arms["static"].clicks > point.show_rate
        assert point.ctr_lift.low > 0
    assert all(group.standings[0].against_best.volume != "different" for group in result.contests)
    assert result.answer.startswith("policy=threshold loses the least revenue in both")
    assert "With keep=0.5 it withholds" in result.answer
    assert result.conclusion.startswith("Worth a live test, if you want fewer ads.")
    assert "revenue change" in render_text(result)


@pytest.mark.parametrize(
    ("vary", "max_loss"),
    [
        ({"policy": "random,revenue"}, None),
        ({"policy": "random,revenue", "keep": "0.5,0.6"}, None),
        ({"keep": "0.8,0.9"}, "50%"),
    ],
    ids=["lead", "several groups", "max loss"],
)
def test_a_pass_is_qualified_unless_the_setting_earns_more_than_the_baseline(log, vary, max_loss):
    result = run_sweep(log, vary, max_loss=max_loss, arms="static,feedback", keep=0.5)
    assert result.decision.trades_revenue
    assert result.conclusion.startswith("Worth a live test, if you want fewer ads.")

    stored = result.model_dump() | {"decision": None}
    comparisons = [candidate["against_baseline"] for group in stored["contests"] for candidate in group["standings"]]
    for comparison in [stored["choice"]["held_out"]] if max_loss else comparisons:
        comparison.update(revenue_change={"value": 0.2, "low": 0.1, "high": 0.3}, fatigue=None)
    result = add_sentences(SweepReport.model_validate(stored))
    assert not result.decision.trades_revenue
    assert result.conclusion.startswith("Worth a live test.")


def test_with_values_policies_are_ranked_by_revenue_and_otherwise_by_ctr(log, log_path):
    vary, settings = {"policy": "threshold,revenue"}, {"arms": "static,feedback", "keep": 0.5}
    by_revenue, by_ctr = run_sweep(log, vary, **settings), run_sweep(log, vary, objective="ctr", **settings)
    assert by_revenue.answer.startswith("policy=revenue loses the least revenue. It withholds")
    assert by_ctr.answer.startswith("policy=threshold has the highest CTR")
    assert "and revenue by -" in by_ctr.answer
    valueless_log = read_log(pd.read_parquet(log_path).drop(columns="value"))
    assert run_sweep(valueless_log, {"policy": "threshold,random"}, **settings).contests[0].by == "ctr"
    assert run_sweep(valueless_log, {"policy": "min-gap:gap=1m,random"}, **settings).contests[0].by == "clicks"


def test_different_keeps_are_never_corrected_to_one_volume(log):
    result = run_sweep(log, {"keep": [0.8, 0.803]})
    (group,) = result.contests
    assert group.standings[1 - group.best].against_best.volume == "different"
    assert group.cheapest is None
    assert "Volumes differ" in str(result)


@pytest.mark.parametrize("clicks", [0, 20])
@pytest.mark.parametrize("vary", [{"window": "1m,1h"}, {"policy": "threshold,random", "keep": "0.5,0.9"}])
def test_without_enough_clicks_nothing_is_ranked_or_drawn(log_path, clicks, vary):
    frame = pd.read_parquet(log_path)
    frame["click_time"] = frame["click_time"].where(frame["click_time"].notna()[::-1].cumsum() <= clicks)
    result = run_sweep(read_log(frame), vary, arms="static,feedback")
    assert result.answer.startswith("There are too few clicks")
    assert result.conclusion.startswith("This log can't tell. The log")
    assert not result.table[["best", "cheapest"]].any(axis=None)
    assert not any(chart.points for section in build_sweep_page(result).sections for chart in section.charts)
    assert "change" not in render_text(result).partition("What was tried")[2].partition("Arm")[0]


def test_terminal_output_starts_with_the_answer_and_escapes_user_text(cadence_sweep):
    result = SweepReport.model_validate_json(cadence_sweep.model_dump_json())
    result.contests[0].standings[1].vary["publish-every"] = "[red]\x1b[2J"
    text = str(result)
    assert text.startswith("publish-every=1h has the lowest NE")
    assert "[red]\\x1b[2J" in text
    assert max(map(len, text.splitlines())) <= 80
