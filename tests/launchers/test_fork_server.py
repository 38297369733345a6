"""The workers of a private Ray are forks of one process, and its driver starts early."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import tiny, wait_until

from orchestrator import InputError, submit
from orchestrator.launchers.ray import fork_client
from orchestrator.launchers.ray.private import PrivateRay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

SERVER = """
import json, os, sys
from pathlib import Path
import numpy.random
from orchestrator.launchers.ray.fork_server import start_fork_server

def work(arguments):
    facts = {"arguments": arguments, "name": os.environ["NAME"], "drawn": numpy.random.random()}
    print(json.dumps(facts | {"leads_group": os.getpgrp() == os.getpid()}), flush=True)

start_fork_server(Path("socket"), lambda: None, work)
print("listening", flush=True)
sys.stdin.read()
"""
BEFORE_THE_FORK = """
import sys
from types import SimpleNamespace
from orchestrator.launchers.ray import private, private_node

private_node.import_ray_libraries()
private_node._import_for_workers([SimpleNamespace(device=each) for each in ("cpu", "cuda")])
print([name for name in ("ray.train", "ray.tune", "torch") if name in sys.modules])
"""


@pytest.fixture
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as parent:
        assert parent.stdout.readline() == "listening\n"
        yield parent


def start_worker(*arguments, name="worker"):
    Path("own.py").write_text("import sys; print('unforked', *sys.argv[1:])")
    variables = {fork_client.SOCKET_VARIABLE: "socket", fork_client.SCRIPT_VARIABLE: "own.py"}
    command = [sys.executable, fork_client.__file__, *arguments]
    environment = os.environ | variables | {"NAME": name}
    return subprocess.check_output(command, env=environment, text=True, timeout=60)


def test_each_fork_has_its_own_arguments_variables_group_and_random_numbers(server):
    drawn = set()
    for name in ("first", "sec\nond"):
        assert start_worker("--id", name, name=name) == ""
        facts = json.loads(server.stdout.readline())
        drawn.add(facts.pop("drawn"))
        assert facts == {"arguments": ["--id", name], "name": name, "leads_group": True}
    assert len(drawn) == 2
    (forker,) = psutil.Process(server.pid).children()
    wait_until(lambda: not forker.children(), seconds=30)


def test_workers_still_start_after_the_server_is_killed(server):
    (forker,) = psutil.Process(server.pid).children()
    forker.kill()
    assert start_worker("--id", "1") == "unforked --id 1\n"


def test_the_server_ends_with_its_parent(server):
    server.kill()
    assert server.communicate(timeout=30)[0] == ""  # The server holds this pipe while it lives.


def test_workers_on_gpus_are_forked_before_pytorch_is_imported():
    loaded = subprocess.check_output([sys.executable, "-c", BEFORE_THE_FORK], text=True)
    assert loaded == "['ray.train', 'ray.tune']\n"


@pytest.mark.parametrize(("workers", "drivers"), [(1, 0), (2, 1)])
def test_a_refused_spec_leaves_no_early_driver(monkeypatch, workers, drivers):
    rays, preload = [], PrivateRay.preload
    monkeypatch.setattr(PrivateRay, "preload", lambda ray: rays.append(ray) or preload(ray))
    with pytest.raises(InputError, match="no fast fp16"):
        submit(tiny({"train.precision": "fp16", "resources.workers": workers}))
    assert len(rays) == drivers
    assert not any(ray.driver.returncode is None or ray.scratch.exists() for ray in rays)
