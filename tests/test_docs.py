"""The examples in the docs and in specs/ work."""

import re
from pathlib import Path

import pytest
from helpers import ROOT

from orchestrator import check, example, list_examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")])
def test_a_spec_in_the_docs_is_valid(text):
    Path("spec.yaml").write_text(text)
    assert check("spec.yaml").parameters


@pytest.mark.parametrize("name", [name for name in list_examples() if name.startswith("search")])
def test_an_example_search_is_valid(name):
    Path("spec.yaml").write_text(example(name))
    assert check("spec.yaml").parameters


def test_the_python_examples_run(capsys):
    for page in ("python", "results"):
        (code,) = blocks(ROOT / "docs" / f"{page}.md", "python")
        exec(code, {})
    assert capsys.readouterr().out.splitlines()[-1] in "0123456789"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
            ]
