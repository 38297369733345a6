"""The mounts and the scripts with which `ray up` sets a node up."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT
from ruamel.yaml import YAML

CONFIGS = ["cluster.yaml", "cluster/own-machines.yaml"]


def mounts_of(config):
    mounts = YAML(typ="safe").load(ROOT / config)["file_mounts"]
    return {remote: local for remote, local in mounts.items() if not local.startswith("~")}


def stub(name, script):
    (file := Path("bin", name)).write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


def shell(command):
    return subprocess.run(["sh", "-c", command], capture_output=True, text=True, timeout=20)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A home folder with the scripts in it, where `sudo` grants nothing and `sleep` is instant."""
    shutil.copytree(ROOT / "cluster", "orchestrator/cluster")
    for folder in ("bin", ".ray", "orchestrator/orchestrator", "orchestrator/specs"):
        Path(folder).mkdir()
    Path(".ray/auth_token").touch()
    stub("sudo", 'exec "$@"')
    stub("sleep", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("ORCHESTRATOR_CACHE")


@pytest.mark.parametrize("config", CONFIGS)
def test_the_mounts_are_what_an_install_needs_and_no_more(config):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, wheel = settings["project"], settings["tool"]["hatch"]["build"]["targets"]["wheel"]
    named = [project["name"], project["readme"], *project["license-files"], *wheel["force-include"]]
    needed = {Path(each).parts[0] for each in named}
    needed |= {"pyproject.toml", "constraints.txt", "cluster"}
    assert mounts_of(config) == {f"~/orchestrator/{name}": f"./{name}" for name in needed}


def test_a_link_that_leads_nowhere_on_the_head_does_not_stop_its_autoscaler(node):
    from ray.autoscaler._private.util import hash_runtime_conf

    Path("orchestrator/specs/photos").symlink_to("/only/on/the/laptop")
    (kept := Path("orchestrator/specs/scripts")).symlink_to("../cluster")
    mounts = {"~/orchestrator/specs": "~/orchestrator/specs"}
    with pytest.raises(FileNotFoundError):
        hash_runtime_conf(mounts, None, [], True)
    assert shell("sh ~/orchestrator/cluster/configure.sh runs").returncode == 0
    assert all(hash_runtime_conf(mounts, None, [], True))
    assert kept.is_dir()


def test_apt_is_waited_for_while_it_is_locked(node):
    stub("apt-get", 'echo "$@" >> calls; [ "$(wc -l < calls)" -gt 2 ] || exit 100')
    assert shell("sh ~/orchestrator/cluster/apt-install.sh python3-venv").returncode == 0
    *updates, install = Path("calls").read_text().splitlines()
    assert (updates, install.split()[-1]) == (["update -qq"] * 3, "python3-venv")


def test_apt_is_not_waited_for_without_end(node):
    stub("apt-get", "echo 'E: no network' >&2; exit 100")
    stub("date", "echo >> clock; echo $(($(wc -l < clock) * 300))")
    done = shell("sh ~/orchestrator/cluster/apt-install.sh python3-venv")
    assert (done.returncode, done.stderr) == (1, "E: no network\n" * 2)


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_nodes_cache_is_on_its_instance_store_if_it_has_one(node, tmp_path, has_disk):
    *_, command = YAML(typ="safe").load(ROOT / "cluster.yaml")["setup_commands"]
    (disk := tmp_path / "nvme").mkdir()
    if has_disk:
        stub("mountpoint", "")
    shell("sh ~/orchestrator/cluster/configure.sh runs")
    assert shell(command.replace("/opt/dlami/nvme", str(disk))).returncode == 0
    cache = shell('. ~/.bashrc; printf %s "$ORCHESTRATOR_CACHE"').stdout
    assert cache == (str(disk / "orchestrator") if has_disk else "")
    assert (disk / "orchestrator").is_dir() == has_disk
