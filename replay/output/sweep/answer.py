"""A sweep's decisions as text. `replay.experiments.sweep.decisions` has the rules."""

import math
import shlex
from dataclasses import replace

from replay.experiments.sweep.combinations import SettingPath
from replay.experiments.sweep.decisions import compute_loss, get_reportable_change
from replay.experiments.sweep.schema import (
    CandidateResult,
    ComparisonGroup,
    MaxLossChoice,
    Objective,
    SweepDecision,
    SweepReason,
    SweepResult,
    format_settings,
)
from replay.formats import (
    format_change,
    format_count,
    format_magnitude,
    format_number,
    format_plural,
    format_signed_money,
    join_names,
)
from replay.metrics.registry import METRICS
from replay.metrics.schema import MIN_CLICKS, Comparison
from replay.output.comparison import build_key_figure
from replay.output.descriptions import describe_policy, explain_few_clicks
from replay.output.page import Answer, Conclusion, KeyFigure
from replay.output.sweep import phrases
from replay.output.sweep.phrases import COST_LABELS, SUPERLATIVES, describe_tradeoff, format_percent, format_withheld
from replay.scenario import format_flag
from replay.scenario.scenario import format_flag_values

# The reasons for a decision on the cheapest setting, or on delivery.
_REASON_TEMPLATES = {
    SweepReason.WITHIN_LIMIT: "The whole interval of {name} is within the margin.",
    SweepReason.STRADDLES_LIMIT: (
        "The interval of {name} straddles the margin, so it may lose more than {margin} of {metric}. "
        "A longer log would narrow it."
    ),
    SweepReason.BEST_IS_CHEAPEST: "No setting that costs more than {name} does better.",
    SweepReason.CHEAPER_STRADDLES_LIMIT: "{undecided} may be good enough too: the interval reaches inside the margin.",
    SweepReason.CHEAPER_OVER_LIMIT: "Test {name}. Every setting that is as cheap is more than {margin} worse.",
    SweepReason.SIGNIFICANT_LEAD: "The lead of {name} is statistically significant.",
    SweepReason.LEAD_NOT_SIGNIFICANT: "Its lead over {undecided} is not statistically significant.",
    SweepReason.SIGNIFICANT_GAIN: "{name} gains {metric} against {against}.",
    SweepReason.UNEQUAL_VOLUME: (
        "These settings withhold different shares of ads, and withholding raises CTR by itself. To find the "
        "one that withholds the most within a loss that you accept, add --max-loss 1%."
    ),
}


def add_sentences(result: SweepResult) -> SweepResult:
    """Return a copy of `result` with the text that is stored: the answers, the conclusion and the handover."""
    if result.choice and result.choice.chosen is not None:
        handover = _format_handover(result, result.contests[0].standings[result.choice.chosen])
        result = result.model_copy(update={"choice": result.choice.model_copy(update=handover)})
    groups = [
        group.model_copy(update={"answer": _build_answer(result, group.decision).sentence}) for group in result.contests
    ]
    answer = build_sweep_answer(result)
    update = {"contests": groups, "answer": answer.sentence, "conclusion": str(answer.conclusion)}
    return result.model_copy(update=update)


def build_sweep_answer(result: SweepResult) -> Answer:
    if not result.contests:
        return Answer("Every run failed.", Conclusion("fail", "Each run's error is listed.", "No result"))
    answer = _build_answer(result, result.decision)
    if result.decision and result.failures:
        failed = f"{len(result.failures)} of {len(result.runs) + len(result.failures)}"
        return replace(answer, sentence=f"{answer.sentence} This leaves out {failed} runs, which failed.")
    return answer


def _build_answer(result: SweepResult, decision: SweepDecision | None) -> Answer:
    """A result from 0.1.0 has no `decision`, and keeps its stored sentence."""
    if decision is None:
        return Answer(result.answer)
    group = result.contests[decision.contests[0]]
    match decision.question:
        case "unranked":
            sentence, advice = _describe_unranked(result, group)
            return Answer(sentence, Conclusion("inconclusive", advice))
        case "sensitivity":
            return _build_sensitivity_answer(group, decision)
        case "cheapest":
            return _build_cheapest_answer(group, decision, format_percent(result.margin))
        case "delivery":
            return _build_delivery_answer(group, decision)
        case "max_loss":
            assert result.choice
            return _build_choice_answer(group, decision, result.choice)
        case "consistency":
            return _build_consistency_answer(result, decision)


def _get_candidates(group: ComparisonGroup, decision: SweepDecision) -> tuple[CandidateResult, CandidateResult]:
    """Return the selected candidate and its alternative."""
    assert decision.selected is not None
    assert decision.alternative is not None
    return group.standings[decision.selected], group.standings[decision.alternative]


def _build_conclusion(group: ComparisonGroup, decision: SweepDecision, name: str, margin: str = "") -> Conclusion:
    undecided = join_names((format_settings(group.standings[index].vary) for index in decision.undecided), 3)
    reason = _REASON_TEMPLATES[decision.reason].format(
        name=name, margin=margin, metric=METRICS[group.by].label, undecided=undecided, against=decision.against
    )
    label = "It depends on the loss that you accept" if decision.reason == SweepReason.UNEQUAL_VOLUME else ""
    return Conclusion.from_decision(decision, reason, label)


def _build_tradeoff_figures(comparison: Comparison | None, objective: Objective) -> list[KeyFigure]:
    return [
        build_key_figure(METRICS[name], change, comparison.against)
        for name in phrases.pair_objective(objective, comparison)
        if comparison and (change := get_reportable_change(name, comparison))
    ]


def _describe_unranked(result: SweepResult, group: ComparisonGroup) -> tuple[str, str]:
    """Return the sentence and the advice for a group whose candidates cannot be ranked."""
    prefix = "The settings cannot be ranked:"
    match group.obstacle:
        case "few clicks":
            clicks = format_plural(max(candidate.clicks or 0 for candidate in group.standings), "click")
            cause = f"None has more than {clicks} after the warm-up, and a comparison needs {MIN_CLICKS}."
            advice = explain_few_clicks(result.runs[0].result.log)
            return f"There are too few clicks to rank the settings. {cause}", advice
        case "unscored":
            return f"{prefix} every scored impression was clicked.", "Check that the log has its unclicked ads too."
        case "other rows":
            return f"{prefix} each was scored on different impressions.", "Give them all the same warm-up."
        case "all shown":
            advice = "Rank them with --objective ne, or judge an arm that withholds ads."
            return f"{prefix} each shows every ad, so all have the same {METRICS[group.by].label}.", advice
        case "alone":
            name, ne = format_settings(group.standings[0].vary), format_number(group.standings[0].ne)
            return f"There is nothing to compare {name} with. Its NE is {ne}.", "It takes two settings that run."
    ne_values = [candidate.ne or 0 for candidate in group.standings]
    sentence = f"Between seeds, NE runs from {format_number(min(ne_values))} to {format_number(max(ne_values))}."
    return sentence, "A seed is chance, not a choice. Treat smaller differences between settings as noise."


def _build_sensitivity_answer(group: ComparisonGroup, decision: SweepDecision) -> Answer:
    best, worst = _get_candidates(group, decision)
    effect = f"{format_settings(worst.vary)} {phrases.describe_changes(worst.against_best, group.by)}"
    sentence = f"{format_settings(best.vary)} has {SUPERLATIVES[group.by]}. Against it, {effect}."
    if decision.status == "pass":
        return Answer(sentence, Conclusion("pass", f"All have the same {METRICS[group.by].label}.", "No difference"))
    if decision.status == "fail":
        return Answer(sentence, Conclusion("fail", "The change is statistically significant.", "It matters"))
    return Answer(sentence, Conclusion("inconclusive", "The change is not statistically significant."))


def _build_cheapest_answer(group: ComparisonGroup, decision: SweepDecision, margin: str) -> Answer:
    selected, alternative = _get_candidates(group, decision)
    name, other_name, objective = format_settings(selected.vary), format_settings(alternative.vary), group.by
    key_figures = []
    if decision.selected == group.best:
        claim = f"no cheaper setting is within {margin} of it"
        if decision.reason == SweepReason.BEST_IS_CHEAPEST:
            claim = "is also the cheapest"
        effects = _describe_effects(alternative, selected, objective)
        sentence = f"{name} has {SUPERLATIVES[objective]}, and {claim}. Next comes {other_name}, which {effects}."
    else:
        sentence = f"{name} is the cheapest setting within {margin} of {SUPERLATIVES[objective]}."
        sentence += f" Against the reference, {other_name}, it {_describe_effects(selected, alternative, objective)}."
        if change := get_reportable_change(objective, selected.against_best):
            key_figures.append(build_key_figure(METRICS[objective], change, other_name))
        for cost_name, cost, best_cost in selected.cost.list_differences(alternative.cost)[:2]:
            value = format_change(cost / best_cost - 1) if best_cost else "more"
            detail = f"{format_count(cost)} in place of {format_count(best_cost)}"
            key_figures.append(KeyFigure(value, COST_LABELS[cost_name], detail))
    if decision.side_effect:
        sentence += f" But it also {describe_tradeoff(selected.against_best, decision.side_effect)}."
    if group.seeds > 1:
        agreeing = "all" if group.seeds_agreeing == group.seeds else f"only {group.seeds_agreeing} of"
        sentence += f" The choice is within the margin in {agreeing} {group.seeds} seeds."
    return Answer(sentence, _build_conclusion(group, decision, name, margin), key_figures)


def _describe_effects(candidate: CandidateResult, best: CandidateResult, objective: Objective) -> str:
    """Return how the costs and the objective of `candidate` differ from those of `best`."""
    effects = []
    for name, cost, best_cost in candidate.cost.list_differences(best.cost):
        verb = "cuts" if cost < best_cost else "raises"
        effects.append(f"{verb} {COST_LABELS[name]} from {format_count(best_cost)} to {format_count(cost)}")
    return join_names([*effects, phrases.describe_changes(candidate.against_best, objective)])


def _build_delivery_answer(group: ComparisonGroup, decision: SweepDecision) -> Answer:
    best, alternative = _get_candidates(group, decision)
    name, other_name = format_settings(best.vary), format_settings(alternative.vary)
    sentence = f"{name} {_describe_lead(group, best)}. It {_describe_delivery(group, best)}."
    if group.has_equal_volume:
        effects = describe_tradeoff(alternative.against_best, group.by)
        sentence += f" At the same volume, {other_name} comes next: against {name} it {effects}."
    else:
        sentence += f" At the other end, {other_name} {_describe_delivery(group, alternative)}."
    key_figures = [KeyFigure(format_withheld(best), "of ads withheld", name)]
    key_figures += _build_tradeoff_figures(best.against_baseline, group.by)
    return Answer(sentence, _build_conclusion(group, decision, name), key_figures)


def _describe_lead(group: ComparisonGroup, best: CandidateResult) -> str:
    """A best setting that still loses against the baseline must not read as a gain."""
    change = get_reportable_change(group.by, best.against_baseline)
    if group.by in ("revenue", "clicks") and change and change.value < 0:
        return "loses the least revenue" if group.by == "revenue" else "loses the fewest clicks"
    return f"has {SUPERLATIVES[group.by]}"


def _describe_delivery(group: ComparisonGroup, candidate: CandidateResult) -> str:
    phrase = f"withholds {format_withheld(candidate)} of ads"
    if comparison := candidate.against_baseline or candidate.against_best:
        phrase += f", and against {comparison.against} it {describe_tradeoff(comparison, group.by)}"
    return phrase


def _build_choice_answer(group: ComparisonGroup, decision: SweepDecision, choice: MaxLossChoice) -> Answer:
    objective, held_out = group.by, choice.held_out
    if decision.reason == SweepReason.TOO_FEW_CLICKS:
        advice = f"It takes {MIN_CLICKS} clicks on shown ads in each half of the users. Use a longer log."
        return Answer("There are too few clicks to choose a setting.", Conclusion(decision.status, advice))
    if decision.reason == SweepReason.NOTHING_WITHHELD:
        return Answer("No setting withholds any ads.", Conclusion(decision.status, "Try stricter settings."))
    within_limit = f"within a {format_percent(choice.max_loss)} loss of {METRICS[objective].label}"
    if decision.alternative is not None:
        nearest, trial = group.standings[decision.alternative], choice.trials[decision.alternative]
        sentence = (
            f"No setting that withholds ads stays {within_limit}. The nearest is {format_settings(nearest.vary)}, "
            f"which withholds {format_withheld(trial)} of ads and {describe_tradeoff(trial, objective)}."
        )
        advice = "Try settings that withhold fewer ads, or a larger --max-loss."
        if decision.reason == SweepReason.STRADDLES_LIMIT:
            advice = f"Its interval straddles the limit. {advice}"
        return Answer(sentence, Conclusion(decision.status, advice))
    assert held_out
    withheld, tradeoff = format_withheld(held_out), describe_tradeoff(held_out, objective)
    sentence = (
        f"{choice.flags} withholds the most ads {within_limit}. On the half of the users that had no part in the "
        f"choice, it withholds {withheld} of ads, and against {held_out.against} it {tradeoff}."
    )
    if held_out.revenue_per_day:
        sentence += f" For all users that is {format_signed_money(held_out.revenue_per_day.value)} of revenue a day."
    key_figures = [KeyFigure(withheld, "of ads withheld", "on the half that did not choose")]
    key_figures += _build_tradeoff_figures(held_out, objective)
    conclusion = Conclusion.from_decision(decision, _describe_held_out(held_out, objective, decision.reason))
    return Answer(sentence, conclusion, key_figures)


def _describe_held_out(held_out: Comparison, objective: Objective, reason: SweepReason) -> str:
    metric, loss = METRICS[objective], compute_loss(objective, held_out)
    if reason == SweepReason.WITHIN_LIMIT:
        text = "The whole interval is within the limit."
    elif reason == SweepReason.OVER_LIMIT:
        text = "It passed by chance: on the other half it is over the limit."
    else:
        upper_bound = format_magnitude(loss.high) if math.isfinite(loss.high) else "anything"
        text = f"The interval straddles the limit, so the loss could be up to {upper_bound}."
    uncorrected = metric.get_change(held_out.uncorrected)
    if uncorrected and (change := format_change(uncorrected.value)) != format_change(-loss.value):
        text += f" Without the correction for fatigue, the change in {metric.label} is {change}."
    return text


def _format_handover(result: SweepResult, candidate: CandidateResult) -> dict[str, str]:
    """Return the `flags` and the `handover` of a `MaxLossChoice`."""
    run = result.runs[candidate.runs[0]].result
    arm, threshold = run.scenario.of(candidate.arm), run.arms[candidate.arm].threshold
    handover, pacing = describe_policy(arm.policy_spec), []
    if arm.min_score is not None:
        pacing = ["min_score"]
        handover = f"Withhold an ad if its predicted CTR is below {arm.min_score:g}."
    elif threshold is not None:
        pacing = ["keep"]
        keep = format_percent(arm.keep)
        handover += f" To show {keep} of ads, withhold those whose priority is below {threshold:.4g}."
    if pacing and arm.explore:
        explore = format_percent(arm.explore)
        handover += f" Show a random {explore} of ads regardless, so that the model keeps learning about them."
    settings, flags = arm.model_dump(), []
    for name in dict.fromkeys(["policy", *pacing, *(SettingPath.parse(path).setting for path in candidate.vary)]):
        if name in settings:
            flags += [shlex.join([format_flag(name), value]) for value in format_flag_values(name, settings[name])]
    return {"flags": " ".join(flags), "handover": handover}


def _build_consistency_answer(result: SweepResult, decision: SweepDecision) -> Answer:
    """Describe the decision across groups that ran under different conditions."""
    conditions = join_names(result.contests[0].given)
    conclusion = Conclusion("inconclusive", "Each comparison is shown below.", f"It depends on {conditions}")
    if decision.selected is None:
        return Answer(f"No setting can be chosen for every value of {conditions}.", conclusion)
    agreeing, group_count = [result.contests[index] for index in decision.contests], len(result.contests)
    first, selected = agreeing[0], agreeing[0].standings[decision.selected]
    name, claim = format_settings(selected.vary), f"is the cheapest setting near {SUPERLATIVES[first.by]}"
    if first.delivery:
        claim = _describe_lead(first, selected)
    scope = f"{len(agreeing)} of {group_count}"
    if len(agreeing) == group_count:
        scope = "both" if group_count == 2 else f"all {group_count}"
    sentence = f"{name} {claim} in {scope} comparisons, one for each value of {conditions}."
    if first.delivery:
        for group in [first, agreeing[-1]] if len(agreeing) > 1 else agreeing:
            best = group.standings[group.best or 0]
            sentence += f" With {format_settings(group.given)} it {_describe_delivery(group, best)}."
    if decision.status == "pass":
        conclusion = Conclusion.from_decision(decision, f"Of these, test {name}. The intervals support it each time.")
    elif decision.reason == SweepReason.SAME_IN_ALL_CONDITIONS:
        pass_count = sum(group.decision.status == "pass" for group in agreeing if group.decision)
        reason = f"The intervals support it in {pass_count} of the {group_count}. Each is shown below."
        conclusion = Conclusion("inconclusive", reason)
    return Answer(sentence, conclusion)
