"""Compares the replay of a synthetic log with the simulation's ground truth."""

from dataclasses import replace
from itertools import product

from replay.formats import format_change, format_estimate, format_plural, format_with_interval, join_names
from replay.metrics.registry import DELIVERY_METRICS, METRICS, Metric
from replay.metrics.schema import Estimate, TrueComparison
from replay.output.page import Answer, Table
from replay.output.run.answer import build_answer
from replay.output.run.arms import label_comparisons
from replay.results import arms
from replay.results.run import RunResult

_FOOTNOTES = (
    "The truth comes from the click probabilities of users who react to what they are shown. Replay sees only the log "
    "that they write when shown every ad.",
    "MISS marks a 95% interval that does not hold the truth. By chance, about one in 20 will not.",
)


def build_simulation_answer(result: RunResult) -> Answer:
    """Return the run's answer, preceded by whether replay's intervals contain the truth."""
    answer, steps = build_answer(result), _select_steps(result)
    if not steps:
        return answer
    text = _describe_accuracy(steps)
    missed = [
        f"'{label}'"
        for label, step in steps.items()
        if step.replayed.fatigue_corrected and _is_miss(_get_uncorrected(step, METRICS["ctr"]), step.ctr_lift or 0)
    ]
    if missed:
        location = f"the {'steps' if len(missed) > 1 else 'step'} {join_names(missed)}"
        text += f" Without the correction for fatigue, it would miss the change in CTR in {location}."
    text += " The figures that follow were counted on the users who reacted."
    return replace(answer, sentence=f"{text} {answer.sentence}")


def build_truth_table(result: RunResult) -> Table | None:
    steps = _select_steps(result)
    is_corrected = any(step.replayed.fatigue_corrected for step in steps.values())
    headers, rows = ["step", "change in", "truth", "replay"], []
    if is_corrected:
        headers.append("plain replay")
    for label, step in steps.items():
        for metric in DELIVERY_METRICS:
            if (truth := getattr(step, metric.change_key)) is None:
                continue
            row = [label, metric.label, format_change(truth), _format_cell(metric.get_change(step.replayed), truth)]
            if is_corrected:
                row.append(_format_cell(_get_uncorrected(step, metric), truth))
            rows.append(row)
    return Table(headers, rows, _FOOTNOTES, label_count=2) if rows else None


def _select_steps(result: RunResult) -> dict[str, TrueComparison]:
    """Return the comparisons that have both a true and an estimated change in CTR, by label."""
    truths = {(truth.arm, truth.against): truth for truth in result.truth.comparisons} if result.truth else {}
    return {
        label: truth
        for label, step in label_comparisons(result).items()
        if (truth := truths.get((step.arm, step.against)))
        and not (truth.replayed.too_few_clicks or arms.compares_models(result, step))
        and truth.ctr_lift is not None
        and truth.replayed.ctr_lift
    }


def _describe_accuracy(steps: dict[str, TrueComparison]) -> str:
    interval_count, misses = 0, []
    for metric, (label, step) in product(DELIVERY_METRICS, steps.items()):
        estimate, truth = metric.get_change(step.replayed), getattr(step, metric.change_key)
        if estimate and truth is not None:
            interval_count += 1
            if estimate.excludes(truth):
                values = f"{format_with_interval(estimate)}, and the truth is {format_change(truth)}"
                misses.append(f"in the step '{label}' it puts the change in {metric.label} at {values}")
    if misses:
        return f"Replay missed the truth in {len(misses)} of {format_plural(interval_count, 'interval')}: {misses[0]}."
    return f"Replay got the truth: all {interval_count} of its 95% intervals hold the true change."


def _get_uncorrected(step: TrueComparison, metric: Metric) -> Estimate | None:
    return metric.get_change(step.replayed.uncorrected or step.replayed)


def _is_miss(estimate: Estimate | None, truth: float) -> bool:
    return estimate is not None and estimate.excludes(truth)


def _format_cell(estimate: Estimate | None, truth: float) -> str:
    return f"MISS {format_estimate(estimate)}" if _is_miss(estimate, truth) else format_estimate(estimate)
