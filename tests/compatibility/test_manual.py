"""The code blocks in the manual of each release still run, on that release's examples."""

import filecmp
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, read_blocks, run_page

RELEASED_PAGES = sorted(Path(__file__).parent.glob("*/manual/*.md"))


def get_examples_directory(released_page):
    return released_page.parents[1] / "examples"


def is_run_by_current_manual(released_page):
    """Whether a current page has the same blocks and example files, in which case tests/docs already runs them."""
    blocks = read_blocks(released_page, "sh", "python", "toml")
    examples = get_examples_directory(released_page)
    paths = [path.relative_to(examples).as_posix() for path in examples.rglob("*.*")]
    used_paths = [path for path in paths if f"examples/{path}" in released_page.read_text(encoding="utf-8")]
    equal_paths, _, _ = filecmp.cmpfiles(examples, ROOT / "examples", used_paths, shallow=False)
    return equal_paths == used_paths and any(read_blocks(page, "sh", "python", "toml") == blocks for page in PAGES)


@pytest.mark.parametrize(
    "page",
    [page for page in RELEASED_PAGES if not is_run_by_current_manual(page)],
    ids=lambda page: f"{page.parents[1].name}/{page.name}",
)
def test_a_page_of_a_released_manual_still_runs(page, tmp_path):
    run_page(page, tmp_path, get_examples_directory(page))


def test_a_released_page_is_run_once_its_blocks_or_its_examples_differ(tmp_path):
    page, example = tmp_path / "manual/page.md", tmp_path / "examples/waiting-window.toml"
    page.parent.mkdir()
    example.parent.mkdir()
    page.write_bytes((ROOT / "docs/waiting-window.md").read_bytes())
    example.write_bytes((ROOT / "examples/waiting-window.toml").read_bytes())
    assert is_run_by_current_manual(page)

    example.write_text('window = "1m"')
    assert not is_run_by_current_manual(page)

    page.write_text("```sh\nadreplay --version\n```\n")
    assert not is_run_by_current_manual(page)
