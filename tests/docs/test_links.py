"""Every link in the project's Markdown leads somewhere."""

import re
from collections import Counter

import pytest

from scripts.environment import ROOT
from tests.docs.pages import BLOCK, PAGES, name_of


def links_of(page):
    """Each relative link's file and anchor."""
    text = re.sub(r"`[^`]*`", "code", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """As GitHub makes them. A comment in a code block is no heading."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def broken_links(page):
    return [
        f"{target.name}#{anchor}".rstrip("#")
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"], ids=name_of)
def test_the_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n```sh\n# comment\n```\n[1](#a-b-c) [2](#comment) [3](gone.md) [`4`](page.md#a-b)\n")
    assert broken_links(page) == ["page.md#comment", "gone.md", "page.md#a-b"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(PAGES) - {target for target, _ in links_of(index)} == {index, ROOT / "README.md"}
