"""What the manual points to is there."""

import ast
import re

from blockstride.dev import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    links = [
        (page, page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8"))
    ]
    assert [
        one for one in links if not one[1].is_file() or (one[2] and one[2] not in anchors(one[1]))
    ] == []
    assert {target for page, target, _ in links if page == PAGES[0]} >= set(PAGES[1:])


def test_every_message_under_troubleshooting_is_one_that_the_pack_gives():
    files = (path for folder in ("core", "hosts/comfy") for path in (ROOT / folder).rglob("*.py"))
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    texts = "\n".join(
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(
        r"^\| `(.*?)` \|", (ROOT / "docs/guide/troubleshooting.md").read_text("utf-8"), re.MULTILINE
    )
    assert quoted
    assert [message for message in quoted if message not in texts] == []
