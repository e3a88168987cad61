"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#+ +(.+)$", re.MULTILINE)
LINK_TARGET = re.compile(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)')


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = HEADING.findall(prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for target in LINK_TARGET.findall(INLINE_CODE.sub("", prose(page))):
        url = urlsplit(target)
        if url.scheme:
            continue
        file = page.parent / unquote(url.path) if url.path else page
        if not file.exists() or (url.fragment and url.fragment not in anchors(file)):
            broken.append(target)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_missing_files_and_headings_are_reported(tmp_path):
    (tmp_path / "other.md").write_text("## What `init` does\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[good](other.md#what-init-does) [good](#top) [external](https://example.org/none.md)\n"
        "`[code](none.md)` [bad](gone.md) [bad](other.md#comment) [bad](#bottom)\n"
        '<img src="gone.webp">\n'
    )
    assert broken_links(page) == ["gone.md", "other.md#comment", "#bottom", "gone.webp"]
