"""Jobs on a cluster that was not made for us.

Its Python has Ray and PyTorch, but not this package or two of its dependencies, and is not on the
PATH. Its package index is a folder. Its head has no cores, and its workers cannot see its runs.
"""

import io
import os
import shutil
import subprocess
import sysconfig
import tempfile
import venv
import zipfile
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from helpers import cli, tiny, tiny_file, write_pictures
from ray_nodes import HEAD, SECOND_NODE, ray_node
from smooth_photos import write_photos

from orchestrator import InputError, list_jobs, resume, submit, submit_job
from orchestrator.launchers.ray.job_environment import JobEnvironment, Project
from orchestrator.launchers.ray.private import private_environment
from orchestrator.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(
    "ORCHESTRATOR_ISOLATED" not in os.environ, reason="make test-cluster runs it"
)
LACKING = ("plotille", "tifffile")
NET = """
from torch import nn

def net(classes):
    # Its checkpoint is too large to pass through the head in one piece.
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 2000), nn.ReLU(), nn.Linear(2000, classes))
"""


def make_environment(folder):
    """Links every package that is installed here, so nothing in it may ever be upgraded."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    # The tests may run on another release of Ray, which PYTHONPATH puts first.
    for source in (Path(ray.__file__).parents[1], Path(sysconfig.get_path("purelib"))):
        names = {each.name.partition("-")[0] for each in site.iterdir()}
        for each in source.iterdir():
            name = each.name.partition("-")[0]
            if name not in {*names, *LACKING} and "orchestrator" not in name:
                (site / each.name).symlink_to(each)
    return folder / "bin" / "python", site


def write_wheel(name, folder):
    package = distribution(name)
    with zipfile.ZipFile(folder / f"{name}-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files:
            if file.suffix != ".pyc" and ".." not in file.parts:
                wheel.write(file.locate(), file)


def install_another_version(site):
    for name, text in {
        "orchestrator/__init__.py": "raise SystemExit('the cluster ran its own version')",
        "orchestrator-0.0.1.dist-info/METADATA": "Name: orchestrator\nVersion: 0.0.1\n",
    }.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        python, site = make_environment(home / "venv")
        for folder in ("index", "runs"):
            (home / folder).mkdir()
        env = private_environment(home) | {
            "PATH": "/usr/bin:/bin",
            "HEAD_CORES": "0",
            "ORCHESTRATOR_CACHE": str(home / "cache"),
            "XDG_STATE_HOME": str(home / "state"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(home / "index"),
        }
        del env["PYTHONPATH"], env["RAY_preload_python_modules"]
        _, address = stack.enter_context(ray_node(HEAD, home, env, [python]))
        hide_runs = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none runs && exec "$@"', "-"]
        script = SECOND_NODE.replace("num_cpus=1", "num_cpus=2")
        env["ORCHESTRATOR_CACHE"] = str(home / "worker's cache")
        _, worker = stack.enter_context(ray_node(script, home, env, [*hide_runs, python]))
        assert worker
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_AUTH_TOKEN", env["RAY_AUTH_TOKEN"])
        yield SimpleNamespace(address=address, home=home, python=python, site=site)


@pytest.fixture
def address(cluster):
    for name in LACKING:
        write_wheel(name, cluster.home / "index")
    return cluster.address


def can_import(cluster, module):
    command = [cluster.python, "-I", "-c", f"import {module}"]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_without_an_index_the_job_is_refused_with_what_to_install(cluster):
    shutil.rmtree(cluster.home / "index")
    (cluster.home / "index").mkdir()
    done = cli("submit", tiny_file(), "--address", cluster.address)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2), done.stderr
    assert done.stderr.endswith("on every node: pip install 'plotille>=6' 'tifffile>=2025.5'\n")
    assert list_jobs(cluster.address) == []


def test_two_workers_train_and_resume_as_they_do_here(cluster, address):
    Path("net.py").write_text(NET)
    spec = tiny({"model": {"module": "net.py:net"}, "train.optimizer": {"lr": 0.001}})
    job = submit_job(spec, address, overrides={"resources.workers": 2})
    run = job.attach(out="first", progress=(shown := io.StringIO()))
    assert "that the cluster lacks: plotille, tifffile" in shown.getvalue()
    assert "so they reach it through the head" in shown.getvalue()
    assert RunFolder(run.path).manifest().placement.world_size == 2
    assert not any(can_import(cluster, name) for name in ("orchestrator", *LACKING))

    install_another_version(cluster.site)
    longer = resume(job.name, epochs=3, address=address, overrides={"resources.workers": 1})
    here = resume(submit(spec, out="here"), epochs=3)
    losses = [[epoch.val_loss for epoch in each.history] for each in (longer, here)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    versions = RunFolder(longer.path).manifest().attempts[-1].versions
    assert (versions["orchestrator"], versions["ray"]) == (Project.read().version, ray.__version__)


def test_a_search_trains_on_photos_that_only_the_head_has(address, monkeypatch):
    monkeypatch.setattr("orchestrator.launchers.job_package._MOST_DECODED_HERE_BYTES", 0)
    write_photos(Path("photos"), 40)
    data = {"source": "folder", "path": "photos", "size": 32, "cache": "compact"}
    tune = {"scheduler": "none", "space": {"train.batch_size": {"grid": [16, 32]}}}
    run = submit_job(tiny({"data": data, "tune": tune}), address).attach(out="run")
    assert [trial.status for trial in run.result.trials] == ["finished"] * 2
    assert run.evaluate().confusion == run.result.test.confusion


def test_a_sweep_takes_its_code_and_data_along_and_comes_back_whole(address):
    Path("net.py").write_text(NET)
    write_photos(Path("photos"), 40)
    data = {"source": "folder", "path": "photos", "size": 32, "folds": 2}
    specs = [
        tiny({"name": "own", "model": {"module": "net.py:net"}, "train.optimizer": {"lr": 0.001}}),
        tiny({"name": "photos", "data": data}),
        tiny({"name": "pair", "ensemble": 2}),
    ]
    sweep = submit(specs, address=address, out="all", progress=(shown := io.StringIO()))
    assert [each.name for each in sweep.result.runs] == [
        "own",
        "photos.fold1",
        "photos.fold2",
        "pair",
    ]
    assert "photos.fold2 finished" in shown.getvalue()
    here = submit(specs[0], out="here")
    assert sweep.runs[0].history[-1].val_loss == pytest.approx(here.history[-1].val_loss, rel=0.01)
    assert sweep.runs[1].evaluate().confusion == sweep.runs[1].result.test.confusion


def test_predict_prints_what_it_does_here(address):
    submit(tiny(), out="run")
    write_pictures(Path("pictures"), 20)
    arguments = "predict", "run", "pictures", "--json"
    done = cli(*arguments, "--address", address)
    assert (done.returncode, done.stdout) == (0, cli(*arguments).stdout), done.stderr


def test_storage_that_is_named_must_be_shared(address):
    with pytest.raises(InputError, match=r"the node 127\.0\.0\.1 cannot see .*/runs, where"):
        submit_job(tiny(), address, storage="runs").attach()


def test_an_install_that_fails_after_the_check_is_explained(cluster, monkeypatch):
    answer = JobEnvironment(str(cluster.python), ["withdrawn==1.0"])
    monkeypatch.setattr("orchestrator.launchers.ray.jobs.check_cluster", lambda *_: answer)
    with pytest.raises(InputError, match=r"head cannot install .*withdrawn==1\.0") as refusal:
        submit_job(tiny(), cluster.address).attach()
    assert len(str(refusal.value).splitlines()) == 2
