"""Runs moto's mock of S3 on loopback."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import boto3
import pytest
from helpers import wait_until

from orchestrator.storage.s3 import _s3_client


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server():
    """Points the environment at a new server with the bucket `lab`, and yields a client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        _s3_client.cache_clear()  # It may have been made for an earlier server.
        try:
            wait_until(lambda: listens(port))
            (client := boto3.Session().client("s3")).create_bucket(Bucket="lab")
            yield client
        finally:
            server.kill()
