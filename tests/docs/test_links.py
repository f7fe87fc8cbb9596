import re

import pytest

from tests.docs.pages import PAGES, read_prose


def find_links(page):
    """Return the file and anchor of each relative link in `page`."""
    targets = re.findall(r"\]\((?!\w+://)([^)\s]+)\)", read_prose(page))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in parts]


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_broken(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in find_links(page)
        if not file.exists() or (anchor and anchor not in find_anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert set(manual) <= {file for file, _ in find_links(readme)}
