"""A real server on loopback answers as `predict` does, and refuses what it should."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import requests
import uvicorn
from helpers import CLI, tiny
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import orchestrator
from orchestrator.data.dataset import load_dataset
from orchestrator.inference.base import BasePredictor
from orchestrator.reporting.predictions import as_data
from orchestrator.serving import batching, uploads
from orchestrator.spec.data import DataSpec

TOKEN = "0123456789abcdef"
NAMES = ["<img src=x onerror=document.title=1>", "one"]


def encoded(pixels, format="PNG", **options):
    Image.fromarray(pixels).save(content := io.BytesIO(), format, **options)
    return content.getvalue()


@pytest.fixture(scope="module")
def digits():
    pool = load_dataset(DataSpec(source="mnist")).test.pool
    rows = np.flatnonzero(pool.labels < 2)[:400]
    return pool.images[rows][..., 0], pool.labels[rows]


def trained_on(folder, images, labels, changes):
    np.savez(folder / "data.npz", x=images, y=labels)
    data = {"source": "npz", "path": str(folder / "data.npz")}
    return orchestrator.submit(tiny({"data": data, **changes}), out=folder / "run")


@pytest.fixture(scope="module")
def run(tmp_path_factory, digits):
    return trained_on(tmp_path_factory.mktemp("serve"), *digits, {"data.class_names": NAMES})


@contextmanager
def serving(run, onnx=False, **options):
    config = uvicorn.Config(orchestrator.create_app(run, onnx=onnx, **options), log_level="warning")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True


@pytest.fixture(scope="module")
def url(run):
    with serving(run, max_megabytes=1, max_requests=8) as found:
        yield found


def post(url, content, query="", **headers):
    return requests.post(f"{url}/predict{query}", content, headers=headers, timeout=60)


def rounded(answer):
    return json.loads(json.dumps(answer), parse_float=lambda text: pytest.approx(float(text), 1e-3))


def assert_fits_schema(url, answer):
    schema = requests.get(f"{url}/openapi.json", timeout=60).json()
    content = schema["paths"]["/predict"]["post"]["responses"]["200"]["content"]
    jsonschema.validate(answer, {**content["application/json"]["schema"], **schema})


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(
    run, url, digits, monkeypatch
):
    turned = Image.Exif()
    turned[0x0112] = 6
    for index, digit in enumerate(digits[0][:24]):
        large = np.kron(digit, np.ones((9, 7), np.uint8))
        kinds = encoded(digit), encoded(large, "JPEG", exif=turned), encoded(255 - large, "TIFF")
        Path(f"{index}.png").write_bytes(kinds[index % 3])
    files = [f"{index}.png" for index in range(24)]
    expected = [as_data(run.predict(file, top=1 + i % 2))[0] for i, file in enumerate(files)]
    sizes, original = [], BasePredictor.predict_images

    def slowly(self, names, *arguments):
        sizes.append(len(names))
        time.sleep(0.1)
        return original(self, names, *arguments)

    def ask(index):
        query = f"?name={files[index]}&top={1 + index % 2}"
        return post(url, Path(files[index]).read_bytes(), query).json()

    monkeypatch.setattr(BasePredictor, "predict_images", slowly)
    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(ask, range(24)))
    assert answers == rounded(expected)
    assert {each["unfamiliar"] for each in answers} == {True, False}
    assert max(sizes) > 1
    assert_fits_schema(url, answers[1])


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_tags_and_numbers_are_served(task, digits, tmp_path):
    images, labels = digits
    targets = np.eye(2, dtype=int)[labels] if task == "multilabel" else images.mean(axis=(1, 2))
    run = trained_on(tmp_path, images, targets, {"task": task})
    with serving(run, onnx=task == "regression") as url:
        answer = post(url, encoded(images[0]), "?name=array[0]").json()
        assert [answer] == rounded(as_data(run.predict(images[:1])))
        assert_fits_schema(url, answer)
        assert "top is for classes" in post(url, encoded(images[0]), "?top=2").json()["detail"]


def test_bad_requests_get_a_clear_refusal_and_harm_no_other(url, digits):
    good = encoded(digits[0][0])
    for response, status, words in [
        (post(url, b""), 400, "empty"),
        (post(url, b"hello"), 400, "not a picture"),
        (post(url, good[:90]), 400, "truncated"),
        (post(url, bytes(1_000_001)), 413, "more than 1 MB"),
        (post(url, iter([bytes(600_000)] * 2)), 413, "more than 1 MB"),
        (post(url, encoded(np.zeros((9000, 9000), bool))), 413, "81,000,000 pixels"),
        (requests.post(f"{url}/predict", files={"file": good}, timeout=60), 415, "--data-binary"),
        (post(url, good, Host="other.example"), 403, "only as localhost"),
    ]:
        assert response.status_code == status
        assert words in response.json()["detail"]
    assert post(url, good).status_code == 200


def test_too_many_requests_are_refused_while_health_still_answers(url, digits, monkeypatch):
    monkeypatch.setattr(batching, "_QUICK_SECONDS", 0)  # The model is about to become slow.
    release, original = threading.Event(), BasePredictor.predict_images
    monkeypatch.setattr(BasePredictor, "predict_images", lambda *a: release.wait() and original(*a))
    with ThreadPoolExecutor(9) as clients:
        calls = [clients.submit(post, url, encoded(digits[0][0])) for _ in range(9)]
        try:
            refused = next(as_completed(calls, timeout=60)).result()
            assert requests.get(f"{url}/health", timeout=60).json() == {"status": "ok"}
        finally:
            release.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert sorted(each.result().status_code for each in calls) == [200] * 8 + [429]


def test_an_upload_that_stalls_gives_up_its_place(url, monkeypatch):
    monkeypatch.setattr(uploads, "_UPLOAD_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as client:
        client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n1")
        assert client.recv(1000).startswith(b"HTTP/1.1 408")


def test_a_failure_of_the_model_ends_only_its_batch(url, digits, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BasePredictor, "predict_images", lambda *_: 1 / 0)
        assert post(url, encoded(digits[0][0])).status_code == 500
    assert post(url, encoded(digits[0][0])).status_code == 200


def test_the_server_does_not_start_unsafely(run, url):
    for options, words in [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"host": ""}, "needs a token"),
        ({"token": "short"}, "16 or more"),
        ({"port": int(url.rpartition(":")[2])}, "already in use"),
    ]:
        with pytest.raises(orchestrator.InputError, match=words):
            orchestrator.serve(run, **options)


@pytest.fixture
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("it needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = (
        "headless disable-gpu disable-quic disable-background-networking disable-component-update"
    )
    for flag in (*flags.split(), *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


DROP = """
const transfer = new DataTransfer();
transfer.items.add(new File([new Uint8Array(arguments[0])], "dropped.png"));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: transfer, bubbles: true}));
"""


def test_the_command_serves_a_page_that_asks_for_the_token(run, digits, browser):
    Path("zero.png").write_bytes(encoded(digits[0][digits[1] == 0][0]))
    command, env = (
        [*CLI, "serve", run.path, "--port", "0"],
        os.environ | {"ORCHESTRATOR_TOKEN": TOKEN},
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def text_of(name):
        return WebDriverWait(browser, 60, 0.05).until(
            lambda _: browser.find_element("id", name).text
        )

    with subprocess.Popen(command, env=env, **pipes) as server:
        try:
            url = re.search(r"http://127.0.0.1:\d+", server.stdout.readline())[0]
            assert post(url, b"", Authorization="Bearer wr\xf6ng").status_code == 401
            schema = requests.get(f"{url}/openapi.json", timeout=60).json()
            assert schema["paths"]["/predict"]["post"]["security"] == [{"token": []}]
            browser.get(url)
            browser.find_element("id", "file").send_keys(str(Path("zero.png").resolve()))
            assert "token" in text_of("message")
            browser.find_element("id", "token").send_keys(TOKEN + "\n")
            (expected,) = run.predict("zero.png")
            assert text_of("answer").startswith(NAMES[0])
            assert f"{expected.confidence:.1%}" in text_of("answer")
            assert browser.title == "Try the model"
            browser.execute_script(DROP, list(b"text"))
            assert "not a picture" in text_of("message")
        finally:
            server.terminate()
        assert (server.wait(), server.stderr.read()) == (0, "")
