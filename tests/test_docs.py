"""A page's Python blocks run in order, in one namespace, in an empty folder. Its links lead somewhere."""

import re
import runpy
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(?P<language>\w*)\n(?P<code>.*?)^\1```", re.M | re.S)
LINK = re.compile(r"\]\((?!\w+:)(?P<path>[^)#\s]*)#?(?P<anchor>[^)\s]*)\)")


def python_blocks(page):
    """Each is padded with empty lines, so that a traceback names the page's own line."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])
        for block in FENCE.finditer(text)
        if block["language"] == "python"
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    module = ModuleType("documentation")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pickle look there
    monkeypatch.chdir(tmp_path)
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in LINK.finditer(re.sub(r"`[^`]*`", "", prose(page))):
        target = page.parent / link["path"] if link["path"] else page
        assert target.exists(), link[0]
        if link["anchor"] and target.suffix == ".md":
            assert link["anchor"] in anchors(target), link[0]


@pytest.mark.skipif(
    f"torch=={torch.__version__.partition('+')[0]}\n" not in (ROOT / "constraints.txt").read_text(),
    reason="the page lists the calls of the pinned torch",
)
def test_the_list_of_native_calls_is_current():
    script = runpy.run_path(str(ROOT / "scripts/list_native_calls.py"))
    listed = script["section"]()
    assert "`conv2d`" in listed and "`svd`" not in listed
    assert script["PAGE"].read_text().endswith(listed), "run scripts/list_native_calls.py"
