"""Every relative link in the manual leads to a file, and to a heading in it."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    headings = (parsed[at + 1] for at, token in enumerate(parsed) if token.type == "heading_open")
    titles = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Each relative link's text, file and anchor."""
    for part in (part for token in tokens(page) for part in token.children or ()):
        address = part.attrs.get("href") or part.attrs.get("src")
        if address and not (url := urlsplit(address)).scheme:
            yield address, (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        address
        for address, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {file for _, file, _ in links(index)} == {index}
