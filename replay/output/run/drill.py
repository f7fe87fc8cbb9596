"""Describes each injected fault: its start, its detection, the arm's recovery, and its cost."""

from collections.abc import Iterator

from replay.formats import (
    format_change,
    format_count,
    format_estimate,
    format_interval,
    format_plural,
    format_seconds,
    format_share,
    format_signed_count,
    format_timestamp,
    format_with_interval,
    join_names,
)
from replay.output.descriptions import explain_few_clicks
from replay.output.page import BLUE, GREY, Answer, Axis, Chart, Conclusion, KeyFigure, Point, Section, Table
from replay.output.run.charts import build_event_marks
from replay.results.decision import Harm, classify_harm, get_cost_changes, is_unrecovered
from replay.results.run import Incident, RunResult

_MAX_DETAILED_FAULTS = 3  # in the answer, and with charts
_MAX_FAULTS = 50


def _group_by_fault(result: RunResult) -> list[list[Incident]]:
    faults: dict[str, list[Incident]] = {}
    for incident in result.incidents:
        faults.setdefault(incident.fault, []).append(incident)
    return list(faults.values())


def build_drill_answer(result: RunResult) -> Answer:
    """Describe each fault by its effect on the last arm that it affected."""
    incidents, sentences = [group[-1] for group in _group_by_fault(result)], []
    for incident in incidents[:_MAX_DETAILED_FAULTS]:
        if incident.episodes:
            sentences += [*_describe_timeline(result, incident), *_describe_cost(result, incident)]
        else:
            sentences.append(f"The {_get_fault_type(incident)} fault never struck within this log.")
    if len(incidents) > _MAX_DETAILED_FAULTS:
        sentences.append(f"The tables have {format_plural(len(incidents) - _MAX_DETAILED_FAULTS, 'more fault')}.")
    key_figures = _iter_key_figures(result, incidents[0]) if len(incidents) == 1 and incidents[0].spans else ()
    return Answer(" ".join(sentences), _build_conclusion(result, incidents), list(key_figures))


def _get_fault_type(incident: Incident) -> str:
    return incident.fault.partition(":")[0]


def _describe_timeline(result: RunResult, incident: Incident) -> Iterator[str]:
    """Timestamps are those of the first seed, so detection and recovery get one only if there is a single episode."""
    repeats, fault = result.scenario.repeats, f"The {_get_fault_type(incident)} fault"
    first, frequency = next(iter(incident.spans), None), format_plural(incident.episodes, "time")

    def format_clock(time: str) -> str:
        """Omit the date if it is that of the first episode's start."""
        return format_timestamp(time).removeprefix(f"{first.start[:10]} " if first else "")

    if first and len(incident.spans) == 1 and incident.episodes == repeats:
        end = f" and ended at {format_clock(first.end)}" if first.end != first.start else ""
        yield f"{fault} began at {format_timestamp(first.start)} UTC{end}."
    elif first and repeats == 1:
        yield f"{fault} struck {frequency}, first at {format_timestamp(first.start)} UTC."
    else:
        yield f"{fault} struck {frequency} over {repeats} seeds."
    single = first if incident.episodes == repeats == 1 else None
    if single and single.caught:
        delay = format_seconds(incident.seconds_to_detect)
        yield f"The guard caught it at {format_clock(single.caught)}, after {delay}."
    else:
        yield incident.verdict
    if is_unrecovered(incident):
        yield f"The {incident.arm} arm had not recovered when the log ends."
    elif single and single.recovered and (single.caught or single.recovered != single.end):
        yield f"The {incident.arm} arm had recovered by {format_clock(single.recovered)}."
    elif incident.seconds_to_recover:
        end = "its end" if single else "an episode's end, on average"
        yield f"The {incident.arm} arm recovered {format_seconds(incident.seconds_to_recover)} after {end}."


def _describe_cost(result: RunResult, incident: Incident) -> Iterator[str]:
    clicks, log_loss = get_cost_changes(result, incident)
    changes = [f"clicks by {format_with_interval(clicks, format_signed_count)}"] if clicks else []
    changes += [f"log loss by {format_with_interval(log_loss)}"] if log_loss else []
    if changes:
        yield f"The fault changed the {incident.arm} arm's {join_names(changes)}."


def _iter_key_figures(result: RunResult, incident: Incident) -> Iterator[KeyFigure]:
    if len(incident.spans) == 1 and result.scenario.repeats == 1:
        [span] = incident.spans
        times = {"it began": span.start, "the guard caught it": span.caught, "the arm had recovered": span.recovered}
        yield from (KeyFigure(time[11:16], label, f"{time[:10]}, UTC") for label, time in times.items() if time)
    clicks, log_loss = get_cost_changes(result, incident)
    if clicks:
        yield KeyFigure(format_signed_count(clicks.value), "clicks", format_interval(clicks, format_signed_count))
    if log_loss:
        yield KeyFigure(format_change(log_loss.value), "log loss", format_interval(log_loss))


def _build_conclusion(result: RunResult, incidents: list[Incident]) -> Conclusion | None:
    harm, harmful = classify_harm(result, incidents)
    cost = f"The cost of {join_names(map(_get_fault_type, harmful))} is statistically significant."
    match harm:
        case Harm.TOO_FEW_CLICKS:
            reason = f"There are too few clicks to price a fault. {explain_few_clicks(result.log)}"
            return Conclusion("inconclusive", reason)
        case Harm.UNDETECTED:
            return Conclusion("fail", cost, "Harm that no guard caught")
        case Harm.DETECTED:
            return Conclusion("inconclusive", cost, "Caught, but not without harm")
        case Harm.UNRECOVERED:
            reason = "No harm shows so far, but the log ends before the arm recovers. Start the fault earlier."
            return Conclusion("inconclusive", reason)
        case Harm.NOT_SIGNIFICANT:
            reason = "The intervals say how large a cost this log could have missed."
            return Conclusion("pass", reason, "No measurable harm")
    return None


def iter_fault_sections(result: RunResult) -> Iterator[Section]:
    for index, incidents in enumerate(_group_by_fault(result)[:_MAX_FAULTS]):
        charts = _iter_charts(result, incidents[-1]) if index < _MAX_DETAILED_FAULTS else ()
        yield Section(f"The {_get_fault_type(incidents[0])} fault", "", charts, [_build_table(result, incidents)])


def _build_table(result: RunResult, incidents: list[Incident]) -> Table:
    rows = []
    for incident in incidents:
        clicks, log_loss = get_cost_changes(result, incident)
        times = map(format_seconds, (incident.seconds_to_detect, incident.seconds_to_recover))
        counts = map(format_count, (incident.bad_labels, incident.bad_examples_learned))
        changes = format_estimate(clicks, format_signed_count), format_estimate(log_loss)
        rows.append([incident.arm, *times, *counts, *changes])
    footnotes = [f"{other.arm}: {other.verdict}" for other in incidents if other.detected != incidents[-1].detected]
    if any(any(get_cost_changes(result, incident)) for incident in incidents):
        footnotes.append("Clicks and log loss are changes from the same run without this fault.")
    headers = ["arm", "to catch", "to recover", "bad labels", "of them learned", "clicks", "log loss"]
    return Table(headers, rows, footnotes, title=incidents[0].fault)


def _iter_charts(result: RunResult, incident: Incident) -> Iterator[Chart]:
    """The runs with and without the fault share their impressions, so they can be compared even with few clicks."""
    if not incident.timeline_without or not incident.spans:
        return
    faulty, fault_free = [point for point in result.timeline if point.arm == incident.arm], incident.timeline_without
    marks, colours = build_event_marks(result, [incident], [incident.arm]), {"with the fault": BLUE, "without it": GREY}

    def build_chart(title: str, caption: str, y: Axis, points: list[Point]) -> Chart:
        return Chart(title, caption, Axis(unit="time"), y, points, marks=marks, colours=colours, wide=True)

    def build_rate_chart(title: str, caption: str, label: str, numerator: str) -> Chart:
        points = []
        for series, timeline in (("without it", fault_free), ("with the fault", faulty)):
            for point in timeline:
                rate = getattr(point, numerator) / point.opportunities
                tooltip = {"from": format_timestamp(point.time), label: format_share(rate)}
                points.append(Point(point.time, rate, series=series, tooltip=tooltip))
        return build_chart(title, caption, Axis(label, "share", zero=True), points)

    caption = f"The {incident.arm} arm's mean score. A model that learns wrong labels parts from the grey line."
    yield build_rate_chart("Predicted CTR", caption, "mean score", "predicted_clicks")
    if incident.cost and abs(incident.cost.ads_lost) > 0.001 * result.arms[incident.arm].opportunities:
        yield build_rate_chart("Ads shown", "", "ads shown", "shown")
    if get_cost_changes(result, incident)[0]:
        points, total = [], 0.0
        for point, baseline in zip(faulty, fault_free, strict=True):
            total += point.clicks - baseline.clicks
            tooltip = {"from": format_timestamp(point.time), "clicks so far": format_signed_count(total)}
            points.append(Point(point.time, total, tooltip=tooltip))
        caption = "A running total, against the run without the fault. Drift inside the interval above is chance."
        yield build_chart("Clicks gained or lost", caption, Axis("clicks", zero=True), points)
