"""The figures that the manual quotes for real logs equal those of a replay."""

import re

from benchmarks.real_logs import DATA_DIRECTORY
from replay import Scenario, read_log, run
from tests.docs.pages import ROOT, collapse_whitespace, read_prose
from tests.markers import requires_real_logs

pytestmark = requires_real_logs


def assert_rounds_to(quoted_text, fractions):
    """Each decimal number in `quoted_text` is a percentage, and is the matching fraction at its own precision."""
    numbers = re.findall(r"[+-]?\d+\.\d+", quoted_text.replace("−", "-"))
    rounded = [
        round(100 * fraction, len(number.partition(".")[2]))
        for number, fraction in zip(numbers, fractions, strict=True)
    ]
    assert list(map(float, numbers)) == rounded


def assert_table_row_matches(row_label, findings):
    section = read_prose(ROOT / "docs/policies.md").partition("### On real logs")[2]
    [row] = [line for line in section.splitlines() if line.startswith(f"| {row_label}")]
    *steps, _, total = findings.comparisons
    estimates = [*(step.ctr_lift for step in steps), total.ctr_lift, total.clicks_change]
    assert_rounds_to(row, [bound for estimate in estimates for bound in (estimate.value, estimate.low, estimate.high)])


def test_the_figures_for_amexpert_are_current():
    findings = run(read_log(DATA_DIRECTORY / "amexpert"), Scenario(repeats=5)).findings
    assert_table_row_matches("AMExpert", findings)

    readme = collapse_whitespace(read_prose(ROOT / "README.md"))
    headline = re.search(rf"a real log of {findings.log.impressions:,} display ads(.*?) - ", readme)[1]
    feedback, total = findings.comparisons[2].ctr_lift, findings.comparisons[-1]
    assert_rounds_to(
        headline, [total.ctr_lift.value, -total.clicks_change.value, feedback.value, feedback.low, feedback.high]
    )


def test_the_figures_for_kuairand_are_current():
    assert_table_row_matches("KuaiRand", run(read_log(DATA_DIRECTORY / "kuairand")).findings)
