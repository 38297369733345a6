"""Checks the docs and specs/ as far as that is quick. test_examples.py runs each page."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from assumed_files import draw_photos
from helpers import ROOT, tiny
from pages import PAGES, blocks, code, commands, inline_code
from terminal import Terminal, can_run, is_run, parse, split_orchestrator

import orchestrator
from orchestrator import check, example, list_examples, load_run, loggers
from orchestrator.launchers.slurm.commands import sbatch_options

COMMANDS = [command for page in PAGES for command in commands(page)]
IN_SENTENCES = [text for page in PAGES for text in inline_code(page)]


def matches(pattern):
    """Searches the commands and the inline code for something that the docs are sure to have."""
    found = [match for text in COMMANDS + IN_SENTENCES if (match := re.search(pattern, text))]
    assert found
    return found


def test_every_block_is_in_a_language_that_is_run_or_is_sample_output():
    languages = {block.language for page in PAGES for block in blocks(page)}
    assert languages - {"text", "json", "csv"} == {"sh", "python", "yaml"}


def test_every_command_is_run_or_is_listed_with_a_reason():
    assert [each for each in COMMANDS if is_run(each) and not can_run(each)] == []


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("true", "NOT_RUN"),
        ("export A=$(true)", "NOT_RUN"),
        ("orchestrator examples | true", "NOT_RUN"),
        ("ls file:///nowhere", "has no stand-in"),
        ("cat missing.txt", "No such file"),
        ("orchestrator examples --no-such-option", "No such option"),
    ],
)
def test_a_command_that_is_unknown_or_fails_does_not_pass(monkeypatch, command, refusal):
    with pytest.raises(AssertionError, match=refusal):
        Terminal(monkeypatch, start_cluster=None).run(command)


def test_the_command_line_accepts_every_orchestrator_command():
    # A sentence may name a command without its arguments, or with placeholders in capitals.
    whole = (each for each in IN_SENTENCES if not re.search(r"orchestrator \w+$| [A-Z.]{3}", each))
    for command in [*COMMANDS, *whole]:
        arguments, _ = split_orchestrator(command)
        if arguments and "--help" not in arguments:
            kind, _, options = (parse(arguments).get("address") or "").partition(" ")
            if kind == "slurm":
                assert sbatch_options(options) == options.split()


def test_the_targets_of_make_exist():
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert {found[1] for found in matches(r"\bmake ([a-z][\w-]*)")} <= set(targets)


def test_the_benchmarks_exist_and_have_the_options_that_they_are_given():
    for found in matches(r"make (published)|make benchmark(?: NAME=(\w+))?|benchmarks/(\w+)\.py"):
        name = found[found.lastindex] if found.lastindex else "training_speed"
        if not name.isupper():
            script = (ROOT / "benchmarks" / f"{name}.py").read_text(encoding="utf-8")
            for option in re.findall(r"--[\w-]+", found.string):
                assert f'"{option}"' in script, found.string


def test_the_extras_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for found in matches(r"(?:\.|orchestrator)\[([\w,]+)\]"):
        assert set(found[1].split(",")) <= set(project["optional-dependencies"])


def test_the_files_of_the_checkout_that_are_named_exist():
    for found in matches(r"(?<![\w/])(cluster|specs/[a-z]\w*|cluster/[\w-]+)\.yaml"):
        assert (ROOT / found[0]).exists()


@pytest.mark.parametrize("text", [text for page in PAGES for text in code(page, "yaml")])
def test_a_spec_in_the_docs_is_valid(text):
    draw_photos("photos")
    Path("spec.yaml").write_text(text)
    plan = check("spec.yaml")
    assert plan.parameters or plan.auto.candidates


@pytest.mark.parametrize("name", [name for name in list_examples() if name.startswith("search")])
def test_an_example_search_is_valid(name):
    Path("spec.yaml").write_text(example(name))
    assert check("spec.yaml").parameters


def test_the_python_examples_run_and_the_exported_model_agrees_with_the_run(capsys):
    (training,) = code(ROOT / "docs" / "python.md", "python")
    exec(training, {})
    run = load_run("runs/first")
    assert run.result.test.accuracy > 0.7
    assert str(run.result.test.accuracy) in capsys.readouterr().out

    (serving,) = code(ROOT / "docs" / "export.md", "python")
    exec(serving, variables := {})
    (expected,) = run.predict("new.jpg")
    assert capsys.readouterr().out == f"{expected.label} {expected.unfamiliar}\n"
    assert variables["confidence"] == pytest.approx(expected.confidence, abs=1e-3)


def test_the_pages_have_specs_and_searches_to_check():
    """Without any, the tests above would be skipped, and nothing would fail."""
    assert any(code(page, "yaml") for page in PAGES)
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
    (logger,) = code(ROOT / "docs" / "architecture.md", "python")
    exec(logger, names := {})
    monkeypatch.setattr(loggers, "LOGGERS", [*loggers.LOGGERS, names["LossLogger"]])
    run = orchestrator.resume(orchestrator.submit(tiny()), epochs=3)
    assert np.loadtxt(run.path / "losses.txt").tolist() == [
        [e.epoch, e.val_loss] for e in run.history
    ]
