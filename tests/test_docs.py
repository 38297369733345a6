"""The examples in the docs and in specs/ work."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, tiny

import orchestrator
from orchestrator import check, example, list_examples, load_run, loggers

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")])
def test_a_spec_in_the_docs_is_valid(text):
    Path("spec.yaml").write_text(text)
    plan = check("spec.yaml")
    assert plan.parameters or plan.auto.candidates


@pytest.mark.parametrize("name", [name for name in list_examples() if name.startswith("search")])
def test_an_example_search_is_valid(name):
    Path("spec.yaml").write_text(example(name))
    assert check("spec.yaml").parameters


def test_the_python_examples_run_and_the_exported_model_agrees_with_the_run(capsys):
    (training,) = blocks(ROOT / "docs" / "python.md", "python")
    exec(training, {})
    run = load_run("runs/first")
    assert run.result.test.accuracy > 0.7
    assert str(run.result.test.accuracy) in capsys.readouterr().out

    (serving,) = blocks(ROOT / "docs" / "export.md", "python")
    exec(serving, variables := {})
    (expected,) = run.predict("new.jpg")
    assert capsys.readouterr().out == f"{expected.label} {expected.unfamiliar}\n"
    assert variables["confidence"] == pytest.approx(expected.confidence, abs=1e-3)


def test_the_pages_have_specs_and_searches_to_check():
    """Without any, the tests above would be skipped, and nothing would fail."""
    assert blocks(ROOT / "README.md", "yaml")
    assert any(name.startswith("search") for name in list_examples())


@pytest.mark.parametrize("name", orchestrator.__all__)
def test_a_public_name_has_a_docstring_and_is_on_the_python_page(name):
    assert getattr(orchestrator, name).__doc__
    assert re.search(rf"`{name}\b", (ROOT / "docs" / "python.md").read_text(encoding="utf-8"))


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


def test_the_example_logger_gets_every_epoch_also_after_a_resume(monkeypatch):
    (code,) = blocks(ROOT / "docs" / "architecture.md", "python")
    exec(code, names := {})
    monkeypatch.setattr(loggers, "LOGGERS", [*loggers.LOGGERS, names["LossLogger"]])
    run = orchestrator.resume(orchestrator.submit(tiny()), epochs=3)
    assert np.loadtxt(run.path / "losses.txt").tolist() == [
        [e.epoch, e.val_loss] for e in run.history
    ]
