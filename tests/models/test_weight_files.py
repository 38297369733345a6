"""Weights are downloaded with progress and checked, and a failure says how to supply them."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import supply_random_weights, tiny

from orchestrator import submit
from orchestrator.errors import InputError
from orchestrator.models.weight_files import TimmFile, TorchvisionFile

CONTENT = os.urandom(3_000_000)


class Files(BaseHTTPRequestHandler):
    """Answers every path with the same content, and with the headers that the Hub sends."""

    def do_HEAD(self):
        self.send_response(200)
        headers = {"Content-Length": len(CONTENT), "ETag": '"abc"', "X-Repo-Commit": "1" * 40}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Files) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_timms_download_reports_its_progress(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    template = server + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server)
    file, reports = TimmFile("resnet18.a1_in1k"), []
    file.download(lambda *report: reports.append(report))
    assert Path(file.path()).read_bytes() == CONTENT
    assert reports[-1] == ("Downloading resnet18.a1_in1k, in MB", 3, 3)


@pytest.mark.parametrize("is_intact", [True, False])
def test_torchvisions_download_is_kept_only_if_it_matches_its_name(server, monkeypatch, is_intact):
    monkeypatch.setenv("TORCH_HOME", "torch")
    url = f"{server}/net-{hashlib.sha256(CONTENT * is_intact).hexdigest()[:8]}.pth"
    monkeypatch.setattr(
        TorchvisionFile, "weights", SimpleNamespace(url=url, meta={"_file_size": 2.9})
    )
    file, reports = TorchvisionFile("net"), []
    if is_intact:
        file.download(lambda *report: reports.append(report[1:]))
        assert reports == [(1, 3), (2, 3), (3, 3)]
    else:
        with pytest.raises(InputError, match=rf"(?s)net \(3 MB\).*checksum.*{url} elsewhere"):
            file.download(lambda *_: None)
    assert file.is_at_hand() == is_intact


def test_missing_weights_are_named_with_their_size_and_the_advice_works(hub_cache):
    spec = tiny({"model": {"backbone": "timm/test_resnet.r160_in1k", "input_size": 32}})
    with pytest.raises(InputError, match=r"weights of test_resnet.r160_in1k \(2 MB\)") as error:
        submit(spec)
    assert f"models--timm--test_resnet.r160_in1k from that machine's cache into {hub_cache}" in str(
        error.value
    )
    assert not Path("runs").exists()
    supply_random_weights(hub_cache, "test_resnet.r160_in1k")
    assert submit(spec).result.status == "finished"
