"""Every relative link and anchor in the manual, and every page that a source file names, exists."""

import functools
import re
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.support.harness import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("launch/**/*.md")]


@functools.cache
def read(page):
    """The page's links, and its headings' anchors as GitHub spells them."""
    tokens = MarkdownIt().parse(page.read_text())
    inline = [child for token in tokens for child in token.children or ()]
    links = [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]
    titles = [tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open"]
    return links, {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for link in read(page)[0]:
        url = urlsplit(link)
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        if url.scheme:
            continue
        if not target.exists() or (url.fragment and url.fragment not in read(target)[1]):
            yield link


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("## The `top` command\n```sh\n# comment\n```\n")
    page = tmp_path / "a.md"
    page.write_text(
        "# Here\n[1](#here) [2](b.md#the-top-command) [3](https://example.com/c.md) `[4](code)`\n"
        "[5](b.md#comment) [6](#there) [across\nlines](c.md) ![8](c.png)"
    )
    assert list(broken_links(page)) == ["b.md#comment", "#there", "c.md", "c.png"]


def test_every_link_resolves():
    assert ROOT / "docs/recipes/kubernetes.md" in PAGES
    assert [(str(p.relative_to(ROOT)), link) for p in PAGES for link in broken_links(p)] == []


def test_the_table_of_contents_lists_every_page():
    contents = ROOT / "docs/README.md"
    listed = {contents.parent / urlsplit(link).path for link in read(contents)[0]}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {contents}


def test_every_page_that_a_source_file_names_exists():
    files = [ROOT / "Makefile", ROOT / "Dockerfile", *ROOT.glob("launch/**/*.*")]
    files += [*ROOT.glob("ddpwatch/**/*.py"), *ROOT.glob("examples/**/*.py")]
    named = {page for f in files for page in re.findall(r"docs/[\w/-]+\.md", f.read_text())}
    assert "docs/events.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []
