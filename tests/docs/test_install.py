"""A wheel and a git URL each give a working package. `make test-docs` runs this."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import ROOT

from orchestrator import list_examples

# pip downloads the build backend.
pytestmark = [
    pytest.mark.online,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it needs a git checkout"),
]
PIP = [sys.executable, "-m", "pip"]


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel():
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    (file,) = Path("dist").glob("*.whl")
    return file


def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_a_search_outside_the_checkout(source, tmp_path):
    venv.create("env", symlinks=True)
    python, orchestrator = tmp_path / "env/bin/python", tmp_path / "env/bin/orchestrator"
    run(*PIP, "--python", python, "install", "--no-deps", "--no-compile", source())
    # This lends it our dependencies. It does not follow their own .pth files to the checkout.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    imported = run(python, "-c", "import orchestrator; print(orchestrator.__file__)")
    assert Path(imported.strip()) == packages / "orchestrator" / "__init__.py"
    committed = run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "orchestrator")
    still_here = (file for file in committed.splitlines() if (ROOT / file).exists())
    assert [file for file in still_here if not (packages / file).exists()] == []

    assert set(list_examples()) <= set(run(orchestrator, "examples").split())
    Path("search.yaml").write_text(run(orchestrator, "examples", "quickstart"))
    small = "--set", "data.limit=2000", "--set", "tune.trials=2"
    result = json.loads(run(orchestrator, "submit", "search.yaml", *small, "--json"))
    assert (result["status"], len(result["trials"])) == ("finished", 2)
    assert result["test"]["accuracy"] > 0.5
