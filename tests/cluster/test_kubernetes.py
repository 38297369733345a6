"""Applies cluster/kubernetes.yaml to a real API server, which has no operator and starts no pod.

KUBERAY_CRD names KubeRay's ray.io_rayclusters.yaml, and the PATH must have etcd, kube-apiserver
and kubectl.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, tiny, wait_until
from ray_nodes import HEAD, ray_node

from orchestrator import InputError, submit_job
from orchestrator.launchers.jobs import connect
from orchestrator.launchers.ray.private import private_environment

pytestmark = pytest.mark.skipif(
    not {"ORCHESTRATOR_ISOLATED", "KUBERAY_CRD"} <= set(os.environ),
    reason="make test-cluster runs it if KUBERAY_CRD is set; see docs/existing-clusters.md",
)
FILE = ROOT / "cluster" / "kubernetes.yaml"
API_SERVER = """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=.
--bind-address=127.0.0.1 --advertise-address=192.0.2.1 --endpoint-reconciler-type=none
--token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
--service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test
"""
# This gives a process the credentials that Kubernetes puts into a pod.
AS_POD = """mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
cp -r serviceaccount /var/run/secrets/kubernetes.io && exec "$@"
"""


@pytest.fixture(scope="module")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("kubernetes")


@pytest.fixture(scope="module")
def kubectl(server_home):
    token = secrets.token_hex()
    login = f"--server=https://127.0.0.1:6443 --token={token} --certificate-authority=apiserver.crt"

    def kubectl(arguments, *more, check=True, **options):
        command = ["kubectl", *login.split(), *arguments.split(), *more]
        env = os.environ | {"HOME": str(server_home), "KUBECONFIG": os.devnull}
        done = subprocess.run(
            command, cwd=server_home, env=env, capture_output=True, text=True, **options
        )
        assert not (check and done.returncode), done.stderr
        return done

    (server_home / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "key"], cwd=server_home, check=True)
    with ExitStack() as stack:
        for command in ("etcd --unsafe-no-fsync --log-level=error", API_SERVER):
            server = stack.enter_context(subprocess.Popen(command.split(), cwd=server_home))
            stack.callback(server.kill)
        wait_until(lambda: kubectl("get --raw /readyz", check=False).returncode == 0, seconds=120)
        kubectl("create -f", os.environ["KUBERAY_CRD"])
        wait_until(lambda: kubectl("get rayclusters", check=False).returncode == 0, seconds=60)
        kubectl("create namespace lab")
        kubectl("-n lab apply --validate=strict -f", FILE)
        yield kubectl


def test_the_server_takes_the_file_and_would_refuse_a_misspelt_one(kubectl):
    spec = json.loads(kubectl("-n lab get raycluster orchestrator -o json").stdout)["spec"]
    assert (spec["authOptions"], spec["enableInTreeAutoscaling"]) == ({"mode": "token"}, True)
    # The CRD checks less of a pod than Kubernetes does once the operator makes one.
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
        pod["template"] = group["template"]
        kubectl("create --dry-run=server -f -", input=json.dumps(pod))
    misspelt = FILE.read_text().replace("authOptions", "authOption")
    done = kubectl("apply --validate=strict -f -", input=misspelt, check=False)
    assert 'unknown field "spec.authOption"' in done.stderr


def test_a_job_waits_for_gpu_workers_that_are_scaled_to_zero(kubectl, server_home, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (account := Path(name, "serviceaccount")).mkdir()
        kubectl("-n lab create serviceaccount head")
        (account / "token").write_text(kubectl("-n lab create token head").stdout.strip())
        (account / "namespace").write_text("lab")
        shutil.copy(server_home / "apiserver.crt", account / "ca.crt")
        env = private_environment(Path(name)) | {
            "HEAD_CORES": "0",
            "RAY_CLUSTER_NAME": "orchestrator",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT_HTTPS": "6443",
        }
        monkeypatch.setenv("RAY_AUTH_TOKEN", env["RAY_AUTH_TOKEN"])
        python = ["unshare", "--mount", "sh", "-c", AS_POD, "-", sys.executable]
        spec = tiny({"resources.device": "gpu", "resources.workers": 8})
        with ray_node(HEAD, name, env, python) as (_, address):
            with pytest.raises(InputError, match="can have 0 cores and no GPU"):
                submit_job(spec, address).attach()

            # KubeRay grants this to the head of a cluster that has an autoscaler.
            kubectl("-n lab create role head --verb=get --resource=rayclusters")
            kubectl("-n lab create rolebinding head --role=head --serviceaccount=lab:head")
            with pytest.raises(InputError, match="asks for 9 GPUs, but the cluster can have 8"):
                submit_job(spec, address, overrides={"resources.workers": 9}).attach()
            job, client = submit_job(spec, address), connect(address)
            wait_until(lambda: client.status(job.name).notice, seconds=120)
            assert "Waiting for the autoscaler: 0 of the 8 GPUs" in client.status(job.name).notice
