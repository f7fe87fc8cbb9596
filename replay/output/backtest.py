"""The page of a backtest."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from replay.formats import (
    MISSING,
    format_change,
    format_count,
    format_estimate,
    format_money,
    format_plural,
    format_share,
    format_timestamp,
    join_names,
)
from replay.metrics.registry import METRICS
from replay.metrics.schema import MIN_CLICKS, Agreement, Prediction
from replay.output import descriptions
from replay.output.comparison import build_change_chart, build_change_point
from replay.output.page import (
    BLUE,
    GREY,
    ORANGE,
    Answer,
    Axis,
    Chart,
    Conclusion,
    KeyFigure,
    Page,
    PageNote,
    Section,
    Table,
)
from replay.results.backtest import BacktestResult, TrafficSplit

_LEAD = (
    "The prediction comes from the control's log alone, replayed under the treatment's policy. The observed change "
    "is what the treatment's users really did."
)
_FOOTNOTE = (
    "Changes from the control, with 95% intervals. The difference is predicted minus observed, and the two agree if "
    "its interval includes 0. Users are those who were shown an ad."
)
_AGREEMENT_LABELS = {None: MISSING, True: "yes", False: "NO"}


def build_backtest_page(result: BacktestResult) -> Page:
    split, [arm] = result.split, map(result.scenario.of, result.scenario.arms)
    flags = ["--bucket", split.column, "--control", split.control.value, "--treatment", split.treatment.value]
    if split.planned_share != 0.5:
        flags += ["--treatment-share", str(split.planned_share)]
    # With too few clicks, only the volume of ads is meaningful.
    metric_names = [name for name in result.metrics if name == "ads_per_user" or not result.too_few_clicks]
    metrics = {METRICS[name].label: result.metrics[name] for name in metric_names}
    setup = f"The policy {arm.policy} with the model {arm.model}, from {format_timestamp(result.warmup_end)} UTC."
    notes = [PageNote("Run", setup), *descriptions.build_log_notes(result.log)]
    notes += [PageNote("Note", note) for note in result.notes]
    fatigue_notes = _build_fatigue_notes(result, metrics)
    sections = [
        Section("Predicted and observed", _LEAD, [_build_chart(metrics)], _build_tables(metrics), fatigue_notes),
        _build_split_section(split),
        Section("What this rests on", notes=notes),
    ]
    command = shlex.join(["adreplay", "backtest", "--log", "YOUR_LOG", *flags, *result.scenario.flags()])
    subject, terms = descriptions.describe_log(result.log), descriptions.build_policy_terms([arm.policy_spec])
    return Page("backtest", subject, _build_answer(result, metrics), sections, command, terms)


def _build_answer(result: BacktestResult, metrics: dict[str, Agreement]) -> Answer:
    key_figures, phrases = [], []
    for label, metric in metrics.items():
        if metric.predicted and metric.observed:
            predicted, observed = format_change(metric.predicted.value), format_change(metric.observed.value)
            phrases.append(f"{label} by {predicted} (test: {observed})")
            key_figures.append(KeyFigure(observed, f"{label} in the test", f"replay predicts {predicted}"))
    caveat = "There are too few clicks to compare CTR, clicks or revenue. " if result.too_few_clicks else ""
    sentence = f"{caveat}Replay predicts that the treatment changes {join_names(phrases)}."
    conclusion = _build_conclusion(result, metrics)
    return Answer(sentence if phrases else "The two buckets cannot be compared.", conclusion, key_figures)


def _build_conclusion(result: BacktestResult, metrics: dict[str, Agreement]) -> Conclusion:
    if not result.split.is_valid:
        return Conclusion("fail", " ".join(_describe_split_errors(result.split)), "Check the test first")
    if result.too_few_clicks:
        cause = descriptions.explain_few_clicks(result.log)
        return Conclusion("inconclusive", f"The treatment and the replay each need {MIN_CLICKS} clicks. {cause}")
    if result.agrees is None:
        reason = "There are too few users, or too few who earned anything, to give every interval."
        return Conclusion("inconclusive", reason)
    missed = join_names(label for label, metric in metrics.items() if not metric.agrees)
    if not result.agrees:
        cause = "Check that these settings are the policy that the treatment really ran, from the same moment."
        if result.metrics["ads_per_user"].agrees:
            cause = "The volume of ads agrees, so users may have reacted in a way that the control's log does not show."
        reason = f"It misses on {missed} by more than chance. {cause}"
        return Conclusion("fail", reason, "Replay disagrees with the test")
    max_errors = []
    for name in ("ctr", "clicks_per_user"):
        max_error = max(abs(value or 0) for _, value in result.metrics[name].difference or ())
        max_errors.append(f"{100 * max_error:.1f} points in {METRICS[name].label}")
    reason = f"A test of this size rules out errors above {join_names(max_errors)}."
    if missed:
        reason += f" It narrowly misses on {missed}, as chance allows among several metrics."
    return Conclusion("pass", reason, "Replay agrees with the test")


def _build_tables(metrics: dict[str, Agreement]) -> list[Table]:
    def format_row(label: str, prediction: Prediction, *observed: str) -> list[str]:
        predicted = format_change(prediction.predicted.value if prediction.predicted else None)
        agreement = _AGREEMENT_LABELS[prediction.agrees]
        return [label, predicted, *observed, format_estimate(prediction.difference), agreement]

    rows, uncorrected_rows = [], []
    for label, metric in metrics.items():
        rows.append(format_row(label, metric, format_estimate(metric.observed)))
        if metric.plain and metric.plain.predicted != metric.predicted:
            uncorrected_rows.append(format_row(label, metric.plain))
    tables = [Table(["metric", "predicted", "observed", "difference", "agrees"], rows, [_FOOTNOTE])]
    if uncorrected_rows:
        title = "Plain replay, which assumes that users never tire"
        tables.append(Table(["metric", "predicted", "difference", "agrees"], uncorrected_rows, title=title))
    return tables


def _build_chart(metrics: dict[str, Agreement]) -> Chart:
    colours, points = {"observed": ORANGE, "predicted": BLUE, "plain replay": GREY}, []
    for label, metric in metrics.items():
        changes = metric.observed, metric.predicted, metric.plain.predicted if metric.plain else None
        for series, change in zip(colours, changes, strict=True):
            if change:
                points.append(build_change_point(label, change, series=series))
    chart = build_change_chart("The treatment against the control", "Each line is a 95% interval.", points)
    return replace(chart, x=Axis("change", "change"), colours=colours, wide=True)


def _build_fatigue_notes(result: BacktestResult, metrics: dict[str, Agreement]) -> list[PageNote]:
    if not (result.fatigue and result.fatigue_corrected) or result.too_few_clicks:
        return []
    text = "The prediction is corrected for the fatigue measured in the control's log."
    if fixed := [label for label, row in metrics.items() if row.agrees and row.plain and not row.plain.agrees]:
        text += f" Plain replay would have missed on {join_names(fixed)}."
    return [PageNote("Fatigue", " ".join([text, *descriptions.describe_fatigue(result.fatigue)]))]


def _build_split_section(split: TrafficSplit) -> Section:
    rows = []
    for role, group in (("control", split.control), ("treatment", split.treatment)):
        counts = map(format_count, (group.users, group.impressions, group.clicks))
        rows.append([role, group.value, *counts, format_money(group.revenue)])
    headers = ["side", split.column, "users", "ads", "clicks"]
    if split.control.revenue is not None:
        headers.append("revenue")
    table = Table(headers, [row[: len(headers)] for row in rows], label_count=2)
    balance = f"{_describe_balance(split)}, which is {'within' if split.balanced else 'beyond'} chance"
    return Section("The test", tables=[table], notes=[PageNote("Split", f"{balance}. {_describe_overlap(split)}.")])


def _describe_split_errors(split: TrafficSplit) -> Iterator[str]:
    if not split.balanced:
        yield f"The split is imbalanced. {_describe_balance(split)}."
        yield "If it was meant to be uneven, give --treatment-share."
        yield "Otherwise one bucket has lost users, and those who remain may not be alike."
    if not split.separate:
        yield f"{_describe_overlap(split)}, so their ads in one affect their clicks in the other."
        yield "A test must split by user."
    if not split.simultaneous:
        groups = split.control, split.treatment
        control, treatment = (f"{format_timestamp(group.start)} to {format_timestamp(group.end)}" for group in groups)
        yield f"The control covers {control}, and the treatment {treatment}. Match them with --since and --until."


def _describe_balance(split: TrafficSplit) -> str:
    share = format_share(split.treatment.users / max(split.treatment.users + split.control.users, 1))
    return f"The treatment has {share} of the users, against an expected {format_share(split.expected_share)}"


def _describe_overlap(split: TrafficSplit) -> str:
    if count := split.users_in_both:
        return f"{format_plural(count, 'user')} {'is' if count == 1 else 'are'} in both buckets"
    return "No user is in both buckets"
