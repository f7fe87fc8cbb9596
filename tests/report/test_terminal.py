import io
import re
from itertools import combinations

import pytest
from rich.console import Console

from benchmarks.real_logs import DATA_DIRECTORY
from replay import Result, Scenario, compare, generate, read_log, run
from replay.api.report import build_result_page
from replay.formats import (
    format_change,
    format_count,
    format_estimate,
    format_magnitude,
    format_share,
    format_signed_count,
    format_signed_money,
    format_timestamp,
    format_with_interval,
)
from replay.output.descriptions import describe_policy
from replay.output.page import GLOSSARY, Table
from replay.output.terminal import print_page, print_table
from replay.scenario import PRESETS
from simulator.policy_specs import parse_policy
from tests.report.results import (
    CUSTOM_ARMS,
    OUTAGE,
    RULE,
    get_comparison,
    render_terminal,
    render_unwrapped,
    run_inspection,
    run_replay,
)

IPINYOU = DATA_DIRECTORY / "ipinyou"
ARM_SUBSETS = ["online", *map(",".join, combinations(PRESETS, 2)), "trimmed,online,feedback", ",".join(PRESETS)]


def get_answer(result):
    return build_result_page(result).answer


def test_answer_states_the_differences_the_withheld_share_and_the_revenue():
    result = run_replay()
    headline, step = get_comparison(result, "feedback", "static"), get_comparison(result, "feedback", "online")
    assert render_unwrapped(result).startswith(
        f"Against static, the feedback arm withholds "
        f"{format_share(1 - result.arms['feedback'].show_rate)} of the ads, "
        f"keeps learning and uses each user's feedback. That changes CTR by "
        f"{format_change(headline.ctr_lift.value)}, revenue by "
        f"{format_change(headline.revenue_change.value)} "
        f"({format_signed_money(headline.revenue_per_day.value)} a day) and clicks by "
        f"{format_change(headline.clicks_change.value)}."
    )
    assert (
        f"same volume as online, feedback changes CTR by {format_with_interval(step.ctr_lift)}"
        in get_answer(result).conclusion.reason
    )


def test_the_default_run_is_short_and_a_pipe_gets_plain_text():
    lines = render_terminal(run_replay()).splitlines()
    assert len(lines) <= 56
    assert all(re.fullmatch(r"([ -~]{0,79}[!-~])?", line) for line in lines)


def test_no_color_disables_colour_on_a_terminal():
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", _environ={"NO_COLOR": "1"})
    print_page(build_result_page(run_replay()), console)
    assert set(re.findall(r"\x1b\[(.*?)m", console.file.getvalue())) == {"0", "1", "2"}  # plain, bold and dim


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_table_wider_than_the_terminal_splits_no_number_or_word(width):
    headers = ["arm", "revenue a day", "calibration", "CTR", "revenue", "clicks"]
    row = ["a candidate with a long name", "1,234,567", "0.987", "+11.7% [+10.0, +13.4]", "-1.0% [-2.5, +0.2]", "99"]
    console = Console(file=io.StringIO(), width=width)
    print_table(console, Table(headers, [row]))
    printed = console.file.getvalue()
    assert all(cell in printed for cell in [*row[1:], *row[0].split(), *" ".join(headers).split()])
    assert max(map(len, printed.splitlines())) <= width


@pytest.mark.parametrize("delivery", [{}, {"keep": 1}, {"min_score": 0.1}], ids=str)
@pytest.mark.parametrize("arms", ARM_SUBSETS)
def test_every_lift_is_printed_with_its_cost_and_every_calibration_with_its_coverage(arms, delivery):
    result = run_replay(arms=arms, fatigue_correction="off", **delivery)
    lines, sentence = render_terminal(result).splitlines(), get_answer(result).sentence
    for name, arm in result.arms.items():
        row = next(
            line.split() for line in lines if line.startswith(f"{name}  ") and "[" not in line and "%" in line[:17]
        )
        assert row[2] == format_count(arm.clicks)
        expected = [f"{arm.calibration:.3f}"]
        if any(other.joiner for other in result.arms.values()):
            expected.append(format_share(arm.joiner and arm.joiner.coverage))
        assert row[-len(expected) :] == expected
    compares_ctr = "," in arms and "keep" not in delivery
    assert (
        bool(re.search(r"ithholds? [\d.]+% of the ads.* changes CTR by .* revenue .* clicks", sentence)) == compares_ctr
    )
    assert bool(get_answer(result).conclusion) == ("," in arms)
    if compares_ctr:
        last = get_comparison(result, *arms.split(",")[:-3:-1])
        assert any(
            format_estimate(last.ctr_lift) in line and format_estimate(last.revenue_change) in line for line in lines
        )


def test_arms_are_described_by_their_settings_and_not_their_names():
    result = run_replay(arm=CUSTOM_ARMS)
    sentence, text = get_answer(result).sentence, render_unwrapped(result)
    tables = [table for section in build_result_page(result).sections for table in section.tables if table]
    capped, narrow = get_comparison(result, "static", "production"), get_comparison(result, "narrow", "production")
    assert (
        f"the static arm withholds {format_magnitude(capped.shown_change)} of the ads and follows the rule {RULE}."
        in sentence
    )
    assert (
        f"the narrow arm has features device in place of all. That changes NE by "
        f"{format_change(narrow.ne_change.value)}"
    ) in sentence
    assert ["static vs production*"] in [list(row[:1]) for table in tables for row in table.rows]
    assert describe_policy(parse_policy(RULE)) in text


def test_compare_states_the_changes_or_why_they_are_inconclusive():
    def render_comparison(variant):
        return " ".join(str(compare(Result(run_replay(variant)), Result(run_replay(variant, keep=1)))).split())

    ctr = run_replay(keep=1).arms["feedback"].ctr / run_replay().arms["feedback"].ctr - 1
    assert re.search(f"For the feedback arm.*CTR by {re.escape(format_change(ctr))}", render_comparison("plain"))
    assert "This log can't tell. There are too few clicks" in render_comparison("sparse")


def test_a_rule_that_withholds_nothing_is_still_named():
    result = run_replay(arm=("a:preset=static", "b:preset=static,policy=frequency-cap:ads=9999,per=1d"))
    notes = [note.text for section in build_result_page(result).sections for note in section.notes]
    assert any("shows every ad, since the rule frequency-cap:ads=9999,per=1d never applies" in note for note in notes)


def test_no_change_is_attributed_to_feedback_in_a_log_without_users():
    table = generate(8000, seed=3, ctr=0.15).drop_columns("user_id")
    answer = get_answer(run(read_log(table), Scenario(model="lr", publish_every="1h")).findings)
    assert "user's feedback" not in answer.sentence
    assert "freshness changes" in answer.conclusion.reason


def test_frozen_models_are_compared_without_coverage_or_rig_as_a_key_figure():
    result = run_replay(arm=CUSTOM_ARMS[:2])
    assert "coverage" not in render_unwrapped(result)
    assert len(get_answer(result).key_figures) == 2


def test_a_fixed_score_is_not_described_as_learning():
    result = run_replay("scored", model="column:pctr")
    assert "learning" not in get_answer(result).sentence
    assert "freshness" not in render_unwrapped(result)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"min_score": 0.1}, "--keep in place of --min-score"),
        ({"arm": ("a:preset=trimmed", "b:preset=trimmed,keep=0.5")}, "the same keep"),
        ({"arm": ("a:preset=trimmed,keep=0.9", f"b:preset=static,policy={RULE}")}, "--max-loss"),
    ],
)
def test_arms_with_unequal_volumes_get_advice_on_equalizing_them(settings, advice):
    assert re.search(f"cannot be measured.*{advice}", get_answer(run_replay(**settings)).conclusion.reason)


class ByScore:
    def priority(self, wave):
        return wave.score


class MinScore:
    def show(self, wave):
        return wave.score > 0.15


@pytest.mark.parametrize(
    ("settings", "is_rule"),
    [
        (f"policy={__name__}:ByScore,keep=0.5", False),
        (f"policy={__name__}:ByScore,keep=1", False),
        (f"policy={__name__}:MinScore", True),
    ],
)
def test_a_plugin_policy_is_described_as_a_rule_only_if_it_sets_its_own_volume(settings, is_rule):
    page = build_result_page(run_replay(arm=("a:preset=trimmed,keep=0.9", f"b:preset=trimmed,{settings}")))
    advice = "A rule sets its own volume" if is_rule else "Give both the same keep"
    assert advice in page.answer.conclusion.reason
    assert ("Show rate" in [chart.title for section in page.sections for chart in section.charts]) == is_rule


def test_without_the_online_arm_the_change_is_attributed_to_feedback_and_freshness():
    assert (
        "freshness and feedback change CTR" in get_answer(run_replay(arms="static,trimmed,feedback")).conclusion.reason
    )
    assert "can raise CTR by itself" in get_answer(run_replay(arms="static,feedback")).sentence


def test_with_every_ad_shown_the_models_are_compared():
    result = run_replay(keep=1)
    step = get_comparison(result, "feedback", "online")
    assert f"feedback changes NE by {format_with_interval(step.ne_change)}" in render_unwrapped(result)
    assert f"{format_estimate(step.auc_change)} {format_estimate(step.rig_change)}" in render_unwrapped(result)


@pytest.mark.parametrize("variant", ["sparse", "unclicked"])
def test_a_run_with_too_few_clicks_states_the_cause_and_prints_no_ranking(variant):
    page = build_result_page(run_replay(variant, by="device"))
    text = render_unwrapped(run_replay(variant, by="device"))
    assert text.startswith("There are too few clicks")
    assert ("too short for its CTR" if variant == "sparse" else "no clicks at all") in page.answer.conclusion.reason
    assert not re.search(r"[+-][\d.]+%|\b0\.\d{4}\b|Strongest", text)
    assert not [chart for section in page.sections for chart in section.charts if chart.points]


def test_an_inspection_with_too_few_clicks_plots_no_rate():
    page = build_result_page(run_inspection("sparse"))
    assert "too short for its CTR" in page.answer.conclusion.reason
    assert [chart.title for section in page.sections for chart in section.charts] == ["Impressions"]


def test_a_min_score_above_every_score_is_reported_as_showing_no_ads():
    assert "showed 0% of the ads and drew 0 clicks" in render_unwrapped(run_replay(min_score=1, explore=0))


@pytest.mark.skipif(not IPINYOU.exists(), reason="the iPinYou sample is absent")
def test_ipinyou_has_too_few_clicks_because_most_match_no_impression():
    answer = get_answer(run(read_log(IPINYOU), Scenario(model="lr")).findings)
    assert "too few clicks" in answer.sentence
    assert "matched no impression" in answer.conclusion.reason


def test_assumed_delays_features_and_columns_left_out_are_named():
    text = render_unwrapped(run_replay("labelled"))
    assert "Delays are assumed, not measured: lognormal:median=25s,sigma=2" in text
    assert "user_id. Each must be known before the ad is shown" in text
    assert "Left out bought" in text
    assert "every click counts the same" in text


def test_notes_state_the_replacement_value_the_threshold_and_the_sample_size():
    result = run_replay()
    headline, step, text = (
        get_comparison(result, "feedback", "static"),
        get_comparison(result, "feedback", "online"),
        render_unwrapped(result),
    )
    assert (
        f"changes by {format_with_interval(headline.revenue_per_day, format_signed_money)}. A withheld slot stays empty"
        in text
    )
    assert f"{format_share(headline.replacement_share.value)} of an average ad" in text
    assert f"must earn {format_magnitude(headline.break_even.value)} more" in text
    assert f"threshold settled at {result.arms['feedback'].threshold:.3g}" in text
    users = int(re.search(r"about ([\d,]+) for CTR", text)[1].replace(",", ""))
    assert users == pytest.approx(step.test_users["ctr_lift"], rel=0.05)


def test_a_corrected_change_is_printed_with_its_uncorrected_value():
    headline = get_comparison(run_replay(), "feedback", "static")
    plain = format_change(headline.fatigue.users_differ.ctr_lift.value)
    assert f"Plain replay gives CTR {plain}" in render_unwrapped(run_replay())
    assert f"plain replay {plain}" in next(
        row.detail for row in get_answer(run_replay()).key_figures if "CTR" in row.label
    )
    assert "not corrected for fatigue" in render_unwrapped(run_replay(arms="static,trimmed", fatigue_correction="off"))


def test_the_most_important_feature_is_listed_first():
    result = run_replay(arms="static")
    assert (
        f"Strongest {max(result.arms['static'].importance, key=lambda row: row.weight).feature} "
        in render_unwrapped(result)
    )


def test_the_terminal_defines_only_the_terms_that_it_uses():
    assert all(GLOSSARY[term] in render_unwrapped(run_replay()) for term in ("NE", "calibration", "coverage", "window"))
    assert GLOSSARY["NE"] not in render_unwrapped(run_inspection())


def test_only_a_segment_that_is_significant_after_correction_is_marked():
    result = run_replay(by="device", arms="static,trimmed")
    segment = next(row for row in result.segments if not row.comparisons[0].too_few_clicks)

    def render_marked(keys):
        changed = [row.model_copy(update={"stands_out": keys}) for row in segment.comparisons]
        return render_unwrapped(
            result.model_copy(update={"segments": [segment.model_copy(update={"comparisons": changed})]})
        )

    lift = format_estimate(segment.comparisons[0].ctr_lift)
    assert f"! {lift}" in render_marked(["ctr_lift"])
    assert lift in render_marked([])
    assert "!" not in render_marked([])


def test_a_drill_answer_states_timestamps_and_one_cost():
    result = run_replay(fault=OUTAGE)
    incident, text = result.incidents[-1], render_unwrapped(result)
    [span], lost = incident.spans, incident.cost.clicks_lost
    assert text.startswith(
        f"The click-outage fault began at {format_timestamp(span.start)} UTC and ended at {format_timestamp(span.end)}."
    )
    assert f"The guard caught it at {span.caught[11:16]}" in text
    assert f"had recovered by {format_timestamp(span.recovered)}" in text
    assert f"clicks by {format_signed_count(-lost.value)} (95% interval {format_signed_count(-lost.high)} to" in text
    assert "lost" not in text


def test_a_fault_that_outlasts_the_log_is_not_called_harmless():
    answer = get_answer(run_replay(arms="online", fault="click-outage:start=5d,duration=90d"))
    assert "had not recovered" in answer.sentence
    assert answer.conclusion.status != "pass"


def test_a_recurring_fault_is_counted_over_all_seeds():
    result = run_replay(arms="online", fault="click-outage:mtbf=2d,mttr=3h", repeats=2)
    assert f"struck {result.incidents[0].episodes} times over 2 seeds." in get_answer(result).sentence
