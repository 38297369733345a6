"""Starts the nodes of a real Ray cluster on loopback."""

import subprocess
import sys
from contextlib import contextmanager

from orchestrator.launchers.ray.private import end_session

HEAD = """
import os, sys, ray
context = ray.init(
    address="local", num_cpus=int(os.environ.get("HEAD_CORES", 1)), num_gpus=0,
    object_store_memory=100 * 2**20, include_dashboard=True, dashboard_port=0, log_to_driver=False,
    _temp_dir=sys.argv[1],
)
# Without this file, a job could join any other Ray that runs on the machine.
with open("ray_current_cluster", "w") as file:
    file.write(context.address_info["gcs_address"])
print(context.dashboard_url, flush=True)
sys.stdin.read()
"""
SECOND_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(
    gcs_address=open("ray_current_cluster").read(), node_ip_address="127.0.0.1", num_cpus=1,
    num_gpus=0, object_store_memory=100 * 2**20, dashboard_agent_listen_port=0,
    temp_dir=sys.argv[1] + "/2",
), head=False)
print(node.node_id, flush=True)
sys.stdin.read()
"""


@contextmanager
def ray_node(script, home, env, python=(sys.executable,)):
    """Yields the process of a node, and the first line that it prints."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*python, "-c", script, home]
    with subprocess.Popen(command, env=env, cwd=home, start_new_session=True, **pipes) as node:
        try:
            yield node, node.stdout.readline().strip()
        finally:
            end_session(node.pid)
