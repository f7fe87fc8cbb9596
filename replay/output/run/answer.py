"""The answer of a run's page: what differs between the arms, what that changes, and the decision."""

from collections.abc import Iterator
from dataclasses import replace

from replay.formats import (
    format_change,
    format_interval,
    format_magnitude,
    format_money,
    format_number,
    format_plural,
    format_share,
    format_signed_money,
    format_with_interval,
    join_names,
)
from replay.metrics.registry import DELIVERY_METRICS, METRICS
from replay.metrics.schema import MIN_CLICKS, Comparison
from replay.output.comparison import build_key_figure, select_changes
from replay.output.descriptions import explain_few_clicks
from replay.output.page import Answer, Conclusion, KeyFigure
from replay.output.run.arms import describe_differences, is_rule_arm
from replay.results import arms
from replay.results.arms import Difference, Factor
from replay.results.decision import MIN_GAINS, Decision, Reason, get_step, select_reportable
from replay.results.run import RunResult

_MAX_HEADLINES = 3
_VOLUME_FACTORS = {Factor.FEWER_ADS, Factor.MORE_ADS, Factor.VOLUME}
# RIG only restates NE, and from a weak baseline its relative change is huge.
MAIN_MODEL_METRICS = [METRICS["ne"], METRICS["auc"]]


def build_answer(result: RunResult) -> Answer:
    reported = select_reportable(result)[:_MAX_HEADLINES]
    if not reported:
        return _build_undecided_answer(result)
    (decision, headline), *others = reported
    conclusion = _build_conclusion(result, decision)
    sentences = [_format_headline(result, headline), *_qualify_lift(result, headline)]
    for other_decision, comparison in others:
        label = _build_conclusion(result, other_decision).label
        sentences.append(_format_headline(result, comparison))
        conclusion.reason += f" For {comparison.arm}: {label[0].lower()}{label[1:]}."
    if omitted_count := len(arms.select_headlines(result)) - len(reported):
        sentences.append(f"The table has {format_plural(omitted_count, 'more arm')}.")
    return Answer(" ".join(sentences), conclusion, list(_iter_key_figures(result, headline)))


def _build_undecided_answer(result: RunResult) -> Answer:
    """Describe a run that has too few clicks, or only one arm."""
    name, arm = min(result.arms.items(), key=lambda item: item[1].clicks)
    outcome = f"showed {format_share(arm.show_rate)} of the ads and drew {format_plural(arm.clicks, 'click')}"
    if result.comparisons or arms.has_too_few_clicks(result):
        cause = f"After warm-up, {name} {outcome}, and each arm needs at least {MIN_CLICKS}."
        conclusion = Conclusion("inconclusive", explain_few_clicks(result.log))
        return Answer(f"There are too few clicks to judge by. {cause}", conclusion)
    sentence = f"The {name} arm {outcome}, for a CTR of {format_share(arm.ctr)} and an NE of {format_number(arm.ne)}."
    if arm.revenue_per_day:
        sentence += f" It earned {format_money(arm.revenue_per_day)} a day."
    return Answer(f"{sentence} No other arm was run.")


def _format_headline(result: RunResult, headline: Comparison) -> str:
    predicates = list(describe_differences(result, headline).values())
    if not predicates:
        return f"In this run, {headline.arm} does just what {headline.against} does."
    opening = f"Against {headline.against}, the {headline.arm} arm {join_names(predicates)}."
    why_null = headline.why_null
    if arms.compares_models(result, headline):
        if not (headline.ne_change and headline.auc_change):
            return f"{opening} NE cannot be compared: {why_null.get('ne_change') or why_null['auc_change']}."
        return (
            f"{opening} That changes NE by {format_change(headline.ne_change.value)} (lower is better) and AUC by "
            f"{format_change(headline.auc_change.value)}. Both show every ad, so their clicks are the same."
        )
    if not headline.ctr_lift:
        return f"{opening} CTR cannot be compared: {why_null['ctr_lift']}."
    if not any(difference.factor in _VOLUME_FACTORS for difference in arms.find_differences(result, headline)):
        withheld, baseline = (_format_withheld(result, arm) for arm in (headline.arm, headline.against))
        if headline.volume == "different":
            opening += f" It withholds {withheld} of the ads, not {baseline}."
        else:
            opening += f" Both withhold {withheld} of the ads."
    changes = []
    for metric, change in select_changes(headline, DELIVERY_METRICS).items():
        changes.append(f"{metric.label} by {format_change(change.value)}")
        if metric.name == "revenue" and headline.revenue_per_day:
            changes[-1] += f" ({format_signed_money(headline.revenue_per_day.value)} a day)"
    return f"{opening} That changes {join_names(changes)}."


def _format_withheld(result: RunResult, arm: str) -> str:
    return format_share(arms.get_withheld_share(result, arm))


def _qualify_lift(result: RunResult, headline: Comparison) -> list[str]:
    """Withholding the lowest-scored ads raises CTR whatever else an arm does, so a lift is always qualified."""
    if headline.volume != "different" or (headline.shown_change or 0) >= 0:
        return []
    for step in arms.select_steps(result):
        if step.against == headline.against and arms.find_differences(result, step) == [Difference(Factor.FEWER_ADS)]:
            if step is headline or step.too_few_clicks or not step.ctr_lift:
                return []
            return [f"Merely withholding the lowest-scored ads changes CTR by {format_change(step.ctr_lift.value)}."]
    return ["Showing fewer ads can raise CTR by itself."]


def _iter_key_figures(result: RunResult, headline: Comparison) -> Iterator[KeyFigure]:
    metrics = MAIN_MODEL_METRICS
    if not arms.compares_models(result, headline):
        metrics = DELIVERY_METRICS
        yield KeyFigure(_format_withheld(result, headline.arm), "of the ads withheld", f"by {headline.arm}")
    for metric, change in select_changes(headline, metrics).items():
        uncorrected = metric.get_change(headline.uncorrected) if headline.fatigue_corrected else None
        details = [f"plain replay {format_change(uncorrected.value)}"] if uncorrected else []
        yield build_key_figure(metric, change, headline.against, *details)
        if metric.name == "revenue" and (amount := headline.revenue_per_day):
            interval = format_interval(amount, format_signed_money)
            yield KeyFigure(format_signed_money(amount.value), "revenue a day", interval)


_WITHHOLDS = "The {arm} arm withholds {shown_change} of the ads, and changes {metric} by {change}."
_TEMPLATES = {
    Reason.SIGNIFICANT_GAIN: "{evidence} The gain in {metric} is statistically significant.",
    Reason.SIGNIFICANT_LOSS: "{evidence} The loss of {metric} is statistically significant.",
    Reason.NEGLIGIBLE_GAIN: "{evidence} Any gain is under {min_gain:.1%}.",
    Reason.NOT_SIGNIFICANT: "{evidence} That is not statistically significant.",
    Reason.BETTER_RANKING: "{evidence} It ranks ads significantly better, by AUC, but check its calibration first.",
    Reason.REVENUE_MAY_FALL: "{evidence} CTR rises, but revenue may fall.",
    Reason.DEPENDS_ON_FATIGUE: (
        "{evidence} That rests on the correction for fatigue: in plain replay it is not significant."
    ),
    Reason.GAIN_WITH_FEWER_ADS: "With {shown_change} fewer ads, {metric} changes by {change}.",
    Reason.BETTER_THAN_RANDOM: _WITHHOLDS + " Withholding as many at random would cost significantly more.",
    Reason.WORSE_THAN_RANDOM: _WITHHOLDS + " Withholding as many at random would cost less.",
    Reason.SIMILAR_TO_RANDOM: _WITHHOLDS + " That is not significantly better than withholding as many at random.",
    Reason.UNEQUAL_VOLUME: (
        "Which arm picks better ads cannot be measured, since {arm} shows {shown_change} {direction} ads than "
        "{against}. {advice}"
    ),
    Reason.IDENTICAL_ARMS: "The arms do not differ.",
    Reason.TOO_FEW_CLICKS: "{against} or {arm} has too few clicks to measure the part due to {cause}.",
    Reason.UNDEFINED_METRIC: "",
}
# NE is an error, so "a gain in NE" would read as a rise.
_MODEL_TEMPLATES = _TEMPLATES | {
    Reason.SIGNIFICANT_GAIN: "{evidence} The gain is statistically significant.",
    Reason.SIGNIFICANT_LOSS: "{evidence} That is significantly worse.",
}


def _build_conclusion(result: RunResult, decision: Decision) -> Conclusion:
    step = get_step(result, decision)
    conclusion = Conclusion.from_decision(decision, _format_reason(result, decision, step))
    if decision.reason is Reason.SIMILAR_TO_RANDOM:
        return replace(conclusion, label=f"{conclusion.label} whether {step.arm} beats withholding at random")
    if decision.status == "inconclusive" and decision.step:  # the headline may be significant while its step is not
        return replace(conclusion, label=f"{conclusion.label} whether {step.arm} beats {step.against}")
    return conclusion


def _format_reason(result: RunResult, decision: Decision, step: Comparison) -> str:
    causes = list(describe_differences(result, step)) if arms.is_ablation(result) else [step.arm]
    shown_change = step.shown_change or 0
    fields: dict[str, object] = {
        "arm": step.arm,
        "against": step.against,
        "cause": join_names(causes),
        "evidence": _format_evidence(result, step, causes),
        "shown_change": format_magnitude(shown_change),
        "direction": "fewer" if shown_change < 0 else "more",
        "advice": _suggest_equal_volume(result, step),
    }
    if decision.metric:
        metric = METRICS[decision.metric]
        fields |= {"metric": metric.label, "min_gain": MIN_GAINS.get(metric.name)}
        if change := metric.get_change(step):
            fields["change"] = format_with_interval(change)
    templates = _MODEL_TEMPLATES if arms.compares_models(result, step) else _TEMPLATES
    return templates[decision.reason].format_map(fields)


def _format_evidence(result: RunResult, step: Comparison, causes: list[str]) -> str:
    """Return the sentence with the changes that decide between two models, or two policies at equal volume."""
    if arms.compares_models(result, step):
        opening, metrics = f"Against {step.against}", [METRICS["ne"]]
    else:
        opening, metrics = f"At the same volume as {step.against}", [METRICS["ctr"], METRICS["revenue"]]
        policy, baseline_policy = (result.scenario.of(arm).policy for arm in (step.arm, step.against))
        if baseline_policy == "threshold" and policy != "threshold":
            opening += ", which withholds the lowest-scored ads"
    changes = select_changes(step, metrics)
    effects = join_names(f"{metric.label} by {format_with_interval(change)}" for metric, change in changes.items())
    return f"{opening}, {join_names(causes)} {'change' if len(causes) > 1 else 'changes'} {effects}."


def _suggest_equal_volume(result: RunResult, step: Comparison) -> str:
    treatment, baseline = result.scenario.of(step.arm), result.scenario.of(step.against)
    if treatment.min_score is not None or baseline.min_score is not None:
        return "Use --keep in place of --min-score to compare them at equal volume."
    has_rule = is_rule_arm(result, step.arm) or is_rule_arm(result, step.against)
    if has_rule and not (treatment.matches_volume or baseline.matches_volume):
        return "A rule sets its own volume. To choose among rules, use sweep with --max-loss."
    if treatment.keep != baseline.keep:
        return "Give both the same keep to compare them at equal volume."
    return "The pacer could not hold them to one volume; it does better on a longer log, or with finer times."
