"""The notes of a run's page: revenue, fatigue, serving, the size of a live test, and the assumptions."""

from collections.abc import Iterable, Iterator

from policies.rules import RuleSpec
from replay.formats import (
    format_change,
    format_magnitude,
    format_money,
    format_share,
    format_signed_money,
    format_timestamp,
    format_with_interval,
    join_names,
)
from replay.metrics.registry import DELIVERY_METRICS
from replay.metrics.schema import Comparison
from replay.output.comparison import select_changes
from replay.output.descriptions import build_log_notes, describe_fatigue, describe_policy
from replay.output.page import PageNote
from replay.output.run.arms import describe_differences, find_importance_arm
from replay.results import arms
from replay.results.decision import get_step, select_reportable
from replay.results.run import RunResult
from simulator.durations import format_approx_duration, parse_time

_MAX_TOP_FEATURES = 4
_PRIORITY_LABELS = {"threshold": "score", "revenue": "score times value"}


def build_impact_notes(result: RunResult) -> list[PageNote]:
    """Return the practical consequences of the first headline comparison."""
    if not (reportable := select_reportable(result)):
        return []
    decision, headline = reportable[0]
    if arms.compares_models(result, headline):
        return []
    step = get_step(result, decision)
    topics = {
        "Money": _describe_revenue(result, headline),
        "Fatigue": describe_fatigue(result.fatigue) if result.fatigue else (),
        "Correction": _describe_correction(result, headline, step),
        "Serving": _describe_serving(result, headline.arm) if arms.get_withheld_share(result, headline.arm) else (),
        "Live test": _describe_sample_size(result, step),
    }
    return [PageNote(topic, text) for topic, sentences in topics.items() if (text := " ".join(sentences))]


def _describe_revenue(result: RunResult, headline: Comparison) -> Iterator[str]:
    pricing = result.scenario.of(headline.arm).pricing
    if headline.revenue_per_day and headline.revenue_per_day.value:
        change = format_with_interval(headline.revenue_per_day, format_signed_money)
        yield f"In the log's currency, revenue a day ({pricing}) changes by {change}."
    if headline.volume != "different" or (headline.shown_change or 0) >= 0 or not headline.break_even:
        return
    yield "A withheld slot stays empty."
    if headline.break_even.value <= 0:
        yield "By the estimate, the ads still shown make up for it."
        return
    condition = f"the ads still shown must earn {format_magnitude(headline.break_even.value)} more"
    if (share := headline.replacement_share) and share.value > 0:
        amount = f"{format_money(headline.replacement_value.value)}, or " if headline.replacement_value else ""
        amount += f"{format_share(share.value)} of an average ad"
        condition = f"a replacement in each must earn {amount}; or else {condition}"
    yield f"To break even, {condition}."
    if not headline.revenue_change:
        yield f"The log has no values, so every {'click' if pricing == 'cpc' else 'ad'} counts the same."


def _describe_correction(result: RunResult, headline: Comparison, step: Comparison) -> Iterator[str]:
    def format_uncorrected(comparison: Comparison) -> str:
        changes = select_changes(comparison.uncorrected, DELIVERY_METRICS)
        return join_names(f"{metric.label} {format_change(change.value)}" for metric, change in changes.items())

    if headline.fatigue_corrected and headline.fatigue:
        yield f"The changes above are corrected for fatigue. Plain replay gives {format_uncorrected(headline)}."
        if step is not headline and step.fatigue and not step.too_few_clicks:
            yield f"For {join_names(describe_differences(result, step))}, it gives {format_uncorrected(step)}."
    elif result.truth is None and result.scenario.fatigue_correction == "off":
        yield "The changes above are not corrected for fatigue: they assume that users never tire of ads."


def _describe_serving(result: RunResult, arm: str) -> Iterator[str]:
    settings, threshold = result.scenario.of(arm), result.arms[arm].threshold
    if isinstance(settings.policy_spec, RuleSpec):
        yield describe_policy(settings.policy_spec)
    if settings.min_score is not None:
        yield f"The floor on the score is {settings.min_score:g}."
    if threshold is not None:
        priority = _PRIORITY_LABELS.get(settings.policy, "priority")
        yield f"The threshold settled at {threshold:.3g}: ads with a lower {priority} are withheld."


def _describe_sample_size(result: RunResult, step: Comparison) -> Iterator[str]:
    user_counts = [
        f"{float(f'{users:.2g}'):,.0f} for {metric.label}"
        for metric in DELIVERY_METRICS
        if (users := step.test_users.get(metric.change_key)) and (metric.name != "clicks" or step.volume == "different")
    ]
    if user_counts and not step.too_few_clicks:
        duration = format_approx_duration(parse_time(result.log.end) - parse_time(result.warmup_end))
        yield (
            f"If its changes are as estimated, a 50/50 test of {step.arm} against {step.against} over {duration} needs "
            f"this many users for 80% power: about {join_names(user_counts)}."
        )


def build_run_notes(result: RunResult) -> list[PageNote]:
    """Return the run's settings, inputs and caveats, with the generic topic `Note` last."""
    caveats = [text for row in result.comparisons if not row.too_few_clicks for text in row.list_caveats()]
    notes = [PageNote("Run", _describe_setup(result)), *build_log_notes(result.log, list_used_features([result]))]
    if (arm := find_importance_arm(result)) and not arms.has_too_few_clicks(result):
        notes.append(PageNote("Strongest", _describe_top_features(result, arm)))
    notes += [PageNote("Note", text) for text in dict.fromkeys([*result.notes, *caveats])]
    return sorted(notes, key=lambda note: note.topic == "Note")


def list_used_features(results: Iterable[RunResult]) -> list[str]:
    return sorted({name for run in results for arm in run.arms.values() for name in arm.features})


def _describe_setup(result: RunResult) -> str:
    def join_values(setting: str, arm_names: Iterable[str]) -> str:
        return " or ".join(dict.fromkeys(getattr(result.scenario.of(arm), setting) for arm in arm_names))

    clauses = [f"{join_values('model', result.arms)}, scored from {format_timestamp(result.warmup_end)} UTC"]
    if learners := [name for name, arm in result.arms.items() if arm.joiner]:
        window, publish, retrain = (join_values(key, learners) for key in ("window", "publish_every", "retrain_every"))
        publishing = "publish after every label" if publish == "0" else _describe_cadence("publish", publish)
        clauses.append(f"window {window}, {publishing}, {_describe_cadence('retrain', retrain)}")
    if result.scenario.repeats > 1:
        clauses.append(f"means of {result.scenario.repeats} seeds")
    return f"{'; '.join(clauses)}."


def _describe_cadence(verb: str, cadence: str) -> str:
    return f"never {verb}" if cadence == "never" else f"{verb} every {cadence}"


def _describe_top_features(result: RunResult, arm: str) -> str:
    """Label leakage that the log's checks missed shows as one dominant feature."""
    importance = result.arms[arm].importance
    measure = "gain" if any(row.gain for row in importance) else "weight"
    shares = sorted(((getattr(row, measure) or 0, row.feature) for row in importance), reverse=True)
    features = join_names(f"{feature} {share:.0%}" for share, feature in shares[:_MAX_TOP_FEATURES] if share)
    return f"{features}, by {measure} in {arm}'s model. One that dwarfs the rest may leak the click."
