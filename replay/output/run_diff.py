"""The page that compares two runs."""

from itertools import groupby

from replay.experiments.run_diff import RunDiff
from replay.formats import UNIT_FORMATTERS, format_change, join_names
from replay.metrics.registry import METRICS
from replay.output.descriptions import describe_log, explain_few_clicks
from replay.output.page import Answer, Conclusion, Page, PageNote, Section, Table
from replay.scenario.scenario import format_flag_values

_HEADLINE_METRICS = ("show_rate", "ctr", "revenue_per_day", "ne")
_NO_INTERVALS = (
    "The figures are as counted, and a change may be chance. For intervals, put both settings in one run, as two "
    "arms or as a sweep."
)


def build_diff_page(diff: RunDiff) -> Page:
    settings = [
        [key.replace("_", "-"), *(" ".join(format_flag_values(key, value)) for value in values)]
        for key, values in diff.settings.items()
    ]
    setting_names = join_names((row[0] for row in settings), 6)
    sentence = f"The two runs differ in {setting_names}." if settings else "The two runs have the same settings."
    tables = [Table(["setting", "a", "b"], settings, label_count=3)] if settings else []
    for arm, pairs in groupby(diff.metrics, lambda pair: pair.arm):
        rows = []
        for pair in pairs:
            metric = METRICS[pair.metric]
            values = map(UNIT_FORMATTERS[metric.unit], (pair.a, pair.b))
            rows.append([metric.label, *values, format_change(pair.change)])
        footnotes = ["There are too few clicks to give rates."] if arm in diff.too_few_clicks else []
        tables.append(Table([arm, "a", "b", "change"], rows, footnotes))
    notes, conclusion = [PageNote("Chance", _NO_INTERVALS)], None
    if not diff.same_traffic:
        notes += [PageNote(f"Log {name}", f"{describe_log(log)}.") for name, log in zip("ab", diff.logs, strict=True)]
        reason = "The runs were scored on different impressions, so part of any change is the traffic's."
        conclusion = Conclusion("inconclusive", reason, "Not like for like")
    elif all(pair.arm in diff.too_few_clicks for pair in diff.metrics):
        reason = f"There are too few clicks to compare. {explain_few_clicks(diff.logs[0])}"
        conclusion = Conclusion("inconclusive", reason)
    subject = describe_log(diff.logs[0]) if diff.same_traffic else ""
    section = Section("Side by side", tables=tables, notes=notes)
    return Page("compare", subject, Answer(sentence + _describe_changes(diff), conclusion), [section])


def _describe_changes(diff: RunDiff) -> str:
    """Describe the last arm whose changes are defined."""
    pairs = [pair for pair in diff.metrics if pair.change is not None]
    changes = join_names(
        f"{METRICS[pair.metric].label} by {format_change(pair.change)}"
        for pair in pairs
        if pair.arm == pairs[-1].arm and pair.change and pair.metric in _HEADLINE_METRICS
    )
    return f" For the {pairs[-1].arm} arm, going from a to b changes {changes}, as counted." if changes else ""
