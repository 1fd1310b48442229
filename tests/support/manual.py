"""The pages of the manual, parsed."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def snippets(page):
    """The language and text of each block of code. An indented one has no language."""
    return [(token.info, token.content) for token in tokens(page) if token.type in ("fence", "code_block")]


def spans(page):
    """What stands between backticks."""
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def links(page):
    kinds = {"link_open": "href", "image": "src"}
    return [token.attrs[kinds[token.type]] for token in tokens(page) if token.type in kinds]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    headings = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def rows(page):
    """The cells of each row of each table, the header's included."""
    found = []
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if token.type == "tr_open":
            found.append([])
        elif before.type in ("th_open", "td_open"):
            found[-1].append(token.content)
    return found
