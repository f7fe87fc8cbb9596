"""The headline comparison in each segment. Only differences that pass a multiple-testing correction are marked."""

from collections.abc import Iterator
from dataclasses import replace

from replay.formats import format_change, format_estimate, format_share, join_names
from replay.metrics.registry import METRICS, Metric
from replay.metrics.schema import Comparison, Segment, SegmentComparison
from replay.metrics.segmenting import USER_COLUMN
from replay.output.comparison import build_change_chart, build_change_point, format_title
from replay.output.page import Chart, Section, Table
from replay.results import arms
from replay.results.decision import select_objective, select_reportable
from replay.results.run import RunResult

_MAX_ARMS = 3
_FOOTNOTE = "Among many segments, some look different by chance. ! marks those that differ by more than that."


def iter_segment_sections(result: RunResult) -> Iterator[Section]:
    """The terminal prints only the sections of the most promising arm."""
    columns: dict[str, list[Segment]] = {}
    for segment in result.segments:
        columns.setdefault("kind of user" if segment.column == USER_COLUMN else segment.column, []).append(segment)
    for index, (_, headline) in enumerate(select_reportable(result)[:_MAX_ARMS]):
        for column, segments in columns.items():
            yield replace(_build_section(result, headline, column, segments), in_terminal=index == 0)


def _build_section(result: RunResult, headline: Comparison, column: str, segments: list[Segment]) -> Section:
    total_count, arm_pair = sum(segment.opportunities for segment in segments), (headline.arm, headline.against)
    comparisons, opportunities, omitted = {}, {}, {}
    for segment in segments:
        label = segment.value if segment.kind == "value" and segment.value else f"({segment.kind})"
        [comparison] = (row for row in segment.comparisons if (row.arm, row.against) == arm_pair)
        if comparison.too_few_clicks:
            omitted[label] = segment.opportunities
        else:
            comparisons[label], opportunities[label] = comparison, segment.opportunities

    shares = [format_share(count / total_count) for count in opportunities.values()]
    columns = [[column, *comparisons], ["traffic", *shares]]
    metrics = [METRICS["ne"]]
    if not arms.compares_models(result, headline):
        metrics = [METRICS["ctr"], select_objective(headline)]
        columns.append(["ads shown", *(format_change(row.shown_change) for row in comparisons.values())])
    columns += [[metric.label, *(_format_cell(metric, row) for row in comparisons.values())] for metric in metrics]

    if any(metric.change_key in row.stands_out for row in comparisons.values() for metric in metrics):
        footnotes = [_FOOTNOTE]
    elif len(comparisons) < 2:
        footnotes = ["Too few segments have enough clicks to compare."]
    else:
        footnotes = ["No segment differs from the rest by more than chance allows."]
    if omitted:
        traffic = format_share(sum(omitted.values()) / total_count)
        footnotes.append(f"Too few clicks to judge: {join_names(omitted, 6)} ({traffic} of the traffic).")

    title = f"By {column}: {headline.arm} against {headline.against}"
    headers, *rows = zip(*columns, strict=True)  # not a dict, since the log's column may be named like a header
    charts = (_build_chart(metric, comparisons) for metric in metrics)
    return Section(title, "", charts, [Table(headers, rows, footnotes, title=title)])


def _format_cell(metric: Metric, comparison: SegmentComparison) -> str:
    marker = "! " if metric.change_key in comparison.stands_out else ""
    return marker + format_estimate(metric.get_change(comparison))


def _build_chart(metric: Metric, comparisons: dict[str, SegmentComparison]) -> Chart:
    points = [
        build_change_point(label, change, ring="stands out" if metric.change_key in comparison.stands_out else "")
        for label, comparison in comparisons.items()
        if (change := metric.get_change(comparison))
    ]
    return build_change_chart(format_title(metric), "", points)
