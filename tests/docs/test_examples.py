"""Runs each page's blocks in order, in a folder of its own. `make test-docs` runs this."""

import os
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
from assumed_files import copy_for_page, write_data, write_runs, write_specs
from pages import PAGES, blocks, commands
from ray_nodes import HEAD, ray_node
from s3_server import s3_server
from terminal import Terminal

from orchestrator.api.specs import load_trusted_spec
from orchestrator.launchers.ray.private import private_environment
from orchestrator.models.backbones import needs_download

pytestmark = pytest.mark.online


def load_small_spec(source, overrides, trust_code):
    """Loads a spec as it is written, and then again with settings that make its run short."""
    spec, _ = load_trusted_spec(source, overrides, trust_code)
    small = {}
    if spec.data.is_built_in and not spec.data.limit:
        small["data.limit"] = 400
    # The larger networks would spend most of their time on MNIST's 10,000 test images.
    if spec.data.is_built_in and (spec.published or not spec.model.layers):
        small["data.test"] = False
    if spec.name == "vgg16":
        small["model.layers"] = [{"dense": "classes"}]
    if spec.model.backbone and needs_download(spec.model):  # The Makefile fetches only three.
        small["model.pretrained"] = False
    if spec.model.auto or spec.train.time:
        small["train.time"] = "5s"
    elif not spec.changes:  # Those name later epochs.
        small["train.epochs"] = 2
    if spec.tune:
        small["tune.trials"] = 2
    return load_trusted_spec(source, {**overrides, **small}, trust_code)


@pytest.fixture(scope="module")
def assumed_files(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("assumed")), pytest.MonkeyPatch.context() as patch:
        # The reader has not trusted the code of runs/theirs.
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("their-state")))
        write_data()
        write_specs()
        write_runs()
    return folder


@pytest.fixture(scope="module")
def cluster(assumed_files):
    """The address and the token of a Ray head on loopback, and a mock bucket that it can read."""
    # The paths of Ray's sockets would be too long under pytest's folder.
    with s3_server() as s3, tempfile.TemporaryDirectory(prefix="orchestrator-", dir="/tmp") as home:
        s3.upload_file(assumed_files / "new.jpg", "lab", "new/1.jpg")
        environment = private_environment(Path(home))
        with ray_node(HEAD, home, environment) as (_, address):
            yield f"http://{address}", environment["RAY_AUTH_TOKEN"], "s3://lab"


@pytest.fixture
def terminal(request, monkeypatch, tmp_path):
    """It has none of the developer's own clusters, storage or trackers, and downloads nothing."""
    for name in list(os.environ):
        if name.startswith(("ORCHESTRATOR_", "MLFLOW_", "WANDB_")) and name != "ORCHESTRATOR_CACHE":
            monkeypatch.delenv(name)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # A busy test machine must not look like a tracker that is slow.
    monkeypatch.setattr("orchestrator.loggers.trackers.session.MOST_SECONDS_AFTER_A_RUN", 300)
    monkeypatch.setattr("orchestrator.loggers.trackers.sender_client.CALL_SECONDS", 120)
    # Every `submit` loads its specs through this, from the command line and from Python.
    monkeypatch.setattr("orchestrator.api.specs.load_trusted_spec", load_small_spec)
    with Terminal(monkeypatch, partial(request.getfixturevalue, "cluster")) as terminal:
        yield terminal


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, assumed_files, terminal):
    copy_for_page(assumed_files, "".join(block.text for block in blocks(page)))
    variables = {"__name__": "__main__"}
    for block in blocks(page):
        to_run = block.commands
        if block.language == "yaml" or block.file_name:
            Path(name := block.file_name or "example.yaml").write_text(
                terminal.made_local(block.text), encoding="utf-8"
            )
            is_submitted = any("submit" in each and name in each for each in commands(page))
            if block.language == "yaml" and not is_submitted:
                to_run = [f"orchestrator submit {name}"]
        if block.language == "python":
            exec(compile(terminal.made_local(block.text), page.name, "exec"), variables)
        for command in to_run:
            print("$", command)  # After a failure, the output ends with the command at fault.
            terminal.run(command)
