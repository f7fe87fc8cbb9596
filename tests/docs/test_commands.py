"""The manual's code blocks run, and print what the pages quote."""

import re

import pytest

import replay
from tests.docs.pages import PAGES, ROOT, collapse_whitespace, read_prose, run_page

TUTORIAL, PYTHON_PAGE = ROOT / "docs/tutorial.md", ROOT / "docs/python.md"
OTHER_PAGES = [page for page in PAGES if page not in (TUTORIAL, PYTHON_PAGE)]


@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
def test_the_commands_of_a_page_succeed(page, tmp_path):
    run_page(page, tmp_path)


def test_the_tutorial_quotes_the_results_of_its_commands(tmp_path):
    *_, chosen_rule_output, _ = run_page(TUTORIAL, tmp_path)
    prose = collapse_whitespace(read_prose(TUTORIAL))

    total = replay.load(tmp_path / "work/first-try").findings.comparisons[-1]
    assert (total.arm, total.against) == ("feedback", "static")
    assert (
        f"the rule withholds {-total.shown_change:.0%} of the ads and raises CTR by {total.ctr_lift.value:.0%}, "
        f"but it loses {-total.revenue_change.value:.0%} of revenue"
    ) in prose

    conclusion = re.search(r"Not worth a live test\..*? revenue by -([\d.]+%)", collapse_whitespace(chosen_rule_output))
    assert f"the rule earns {conclusion[1]} less than they do, so this replay concludes against it" in prose


def test_the_python_page_quotes_what_its_script_prints(tmp_path):
    printed_lines = "".join(run_page(PYTHON_PAGE, tmp_path)).splitlines()
    [quoted_line] = re.findall(r"^print\(.*\)  # (.*)$", PYTHON_PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert quoted_line in printed_lines


@pytest.mark.parametrize(
    "block",
    ["python cli.py --version\nadreplay replya | cat\ntrue", "adreplay --version\nadreplay replya\nadreplay --version"],
    ids=["shell", "in process"],
)
def test_a_failing_command_in_the_middle_of_a_block_fails_its_page(tmp_path, block):
    page = tmp_path / "page.md"
    page.write_text(f"```sh\nmake nothing\n```\n\n```sh\n{block}\n```\n")
    with pytest.raises(AssertionError, match="No such command"):
        run_page(page, tmp_path)


def test_an_outdated_quotation_fails_its_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\necho CTR +3.6%\n```\n\n```text\nCTR +3.7%\n```\n")
    with pytest.raises(AssertionError, match="quotes"):
        run_page(page, tmp_path)
