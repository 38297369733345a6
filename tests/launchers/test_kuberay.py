"""How large a KubeRay cluster is taken to be. tests/cluster asks a real API server."""

import re
from pathlib import Path

import pytest
import requests
from helpers import ROOT
from ruamel.yaml import YAML

from orchestrator.errors import SpecError
from orchestrator.launchers.ray import cluster_size
from orchestrator.launchers.ray.cluster_size import NodeSize, cluster_machine

FILE = ROOT / "cluster" / "kubernetes.yaml"
ASK_KUBERNETES = "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient.get"


@pytest.fixture
def spec(monkeypatch):
    """Makes this process the head of cluster/kubernetes.yaml, with no worker up."""
    _, cluster = YAML(typ="safe").load_all(FILE)
    cluster["metadata"]["namespace"] = "lab"
    Path("namespace").write_text("lab")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "orchestrator")
    monkeypatch.setattr(cluster_size, "_NAMESPACE_FILE", Path("namespace"))
    monkeypatch.setattr(cluster_size, "live_nodes", lambda: {"head": NodeSize(0, 0)})
    monkeypatch.setattr(ASK_KUBERNETES, lambda client, path: cluster)
    return cluster["spec"]


@pytest.mark.parametrize(("replicas", "nodes"), [(8, 8), (2**31 - 1, 1000)])
def test_gpu_workers_count_while_none_is_up(spec, replicas, nodes):
    spec["workerGroupSpecs"][0]["maxReplicas"] = replicas
    machine = cluster_machine("auto", pytest.fail)
    assert (machine.device, machine.gpus, machine.cores, machine.nodes) == ("cuda", 1, 6, nodes)


def test_without_an_autoscaler_only_what_is_up_counts(spec):
    spec["enableInTreeAutoscaling"] = False
    with pytest.raises(SpecError, match="can have 0 cores and no GPU"):
        cluster_machine("gpu", pytest.fail)


@pytest.mark.parametrize(("status", "notices"), [(403, 0), (500, 1)])
def test_a_failing_api_server_is_mentioned_and_a_missing_right_is_not(
    spec, monkeypatch, status, notices
):
    (answer := requests.Response()).status_code = status
    monkeypatch.setattr(ASK_KUBERNETES, lambda client, path: answer.raise_for_status())
    monkeypatch.setattr(cluster_size, "live_nodes", lambda: {"head": NodeSize(4, 0)})
    assert cluster_machine("auto", (heard := []).append).device == "cpu"
    assert len(heard) == notices


def test_the_pods_get_the_versions_that_the_tests_pass_with():
    pinned = dict(re.findall(r"(?m)^(ray|torch\w*)==(.*)", (ROOT / "constraints.txt").read_text()))
    text = FILE.read_text()
    assert dict(re.findall(r"(torch\w*)==([\d.]+)", text)) | {"ray": pinned["ray"]} == pinned
    assert re.findall(r"(?:rayVersion: |ray:)([\d.]+)", text) == [pinned["ray"]] * 2
