"""Formats the result of the gate as a page, as Markdown and as JUnit XML."""

import re
from xml.etree import ElementTree

from replay.experiments.gate.verdict import Check, GateResult
from replay.formats import MISSING, escape_controls, format_change, format_metric, format_plural, join_names
from replay.output.page import Answer, Conclusion, Page, PageNote, Section, Table

_STATUS_LABELS = {"within": "ok", "better": "better", "worse": "WORSE", "limit": "LIMIT", "null": "NULL"}
# Markdown would read these as markup, and GitHub as a link, a mention or a formula.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def format_headline(result: GateResult) -> str:
    if result.updated:
        return f"Wrote {result.baseline}" + (", but the run breaks its limits." if result.failures else ".")
    if result.passed:
        return f"Passed: none of {format_plural(len(result.checks), 'metric')} regressed from {result.baseline}."
    if failed := [check.name for check in result.checks if check.failure]:
        return f"Failed on {len(failed)} of {len(result.checks)} metrics of {result.baseline}: {join_names(failed, 4)}."
    return f"Failed: this run cannot be compared with {result.baseline}."


def build_gate_page(result: GateResult) -> Page:
    conclusion = None
    if result.has_regression:
        conclusion = Conclusion("fail", "If the change is intended, accept it with --update.", "Regressed")
    section = Section("What moved", tables=[_build_table(result)], notes=_build_notes(result))
    return Page("check", result.baseline, Answer(format_headline(result), conclusion), [section])


def format_markdown(result: GateResult) -> str:
    status = "passed" if result.passed else "failed"
    lines = [f"### adreplay check {status}", "", _escape_markdown(format_headline(result)), ""]
    if table := _build_table(result):
        alignments = ["---"] + ["--:"] * (len(table.headers) - 1)
        lines += [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (table.headers, alignments, *table.rows)]
        lines += ["", *(f"{footnote}\n" for footnote in table.footnotes)]
    lines += [f"- **{note.topic}**: {_escape_markdown(note.text)}" for note in _build_notes(result)]
    return "\n".join(lines).rstrip() + "\n"


def format_junit(result: GateResult) -> str:
    """Return a test case for each metric of each arm, and one for whether the run is comparable with the baseline."""
    cases = [("adreplay", "comparable", " ".join(result.problems))]
    cases += [(f"adreplay.{check.arm}", check.metric, check.failure or "") for check in result.checks]
    counts = {"tests": str(len(cases)), "failures": str(sum(bool(case[2]) for case in cases)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=escape_controls(f"adreplay check {result.baseline}"))
    for classname, name, failure in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=classname, name=name)
        if message := escape_controls(failure):
            ElementTree.SubElement(case, "failure", message=message).text = message
    output_lines = map(escape_controls, [format_headline(result), *result.notes])
    ElementTree.SubElement(suite, "system-out").text = "\n".join(output_lines)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _build_table(result: GateResult) -> Table | None:
    """List the metrics that changed, failures first."""
    changed = sorted((check for check in result.checks if check.status != "same"), key=lambda check: not check.failure)
    if not changed:
        return None
    unchanged_count = len(result.checks) - len(changed)
    footnotes = [f"{format_plural(unchanged_count, 'other metric')} did not move."] if unchanged_count else []
    headers = ["metric", "baseline", "now", "change", "allowed", "verdict"]
    return Table(headers, list(map(_format_row, changed)), footnotes)


def _format_row(check: Check) -> list[str]:
    """The change is relative if the tolerance is, and otherwise absolute."""
    baseline, value, change = check.baseline, check.value, MISSING
    if baseline is not None and value is not None:
        is_relative = baseline and isinstance(check.tolerance, str)
        change = format_change(value / baseline - 1) if is_relative else f"{value - baseline:+.3g}"
    status = _STATUS_LABELS[check.status]
    return [check.name, format_metric(baseline), format_metric(value), change, str(check.tolerance), status]


def _build_notes(result: GateResult) -> list[PageNote]:
    """Return the failures that the table does not explain, and then the other notes."""
    unexplained = [check.failure for check in result.checks if check.failure and check.status != "worse"]
    failures = [PageNote("Failed", failure) for failure in [*result.problems, *unexplained]]
    return [*failures, *(PageNote("Note", note) for note in result.notes)]


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", escape_controls(text))
