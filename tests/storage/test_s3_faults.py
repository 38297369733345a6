"""Downloads that break midway, and writers that race for a lease, against moto on loopback."""

import io
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy as shallow_copy
from pathlib import Path

import pytest
from botocore.response import StreamingBody
from moto.server import ThreadedMotoServer

from orchestrator import InputError
from orchestrator.storage import locks, s3
from orchestrator.storage.locations import copy, locate, read_range

MB = 1 << 20


@pytest.fixture(scope="module")
def product_client():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        s3._s3_client.cache_clear()
        (client := s3._s3_client()).create_bucket(Bucket="lab")
        yield client
    s3._s3_client.cache_clear()
    server.stop()


@pytest.fixture(autouse=True)
def client(product_client, monkeypatch):
    """The client that the product uses, with event hooks that end with the test."""
    monkeypatch.setattr(meta := product_client.meta, "events", shallow_copy(meta.events))
    return product_client


def stored(client, size):
    client.put_object(Bucket="lab", Key="file", Body=(content := os.urandom(size)))
    return locate("s3://lab/file"), content


def break_bodies(client, count, then=lambda: None):
    """Ends the next so many bodies after two thirds of their bytes."""
    left = iter(range(count))

    def cut(parsed, **_):
        if "Body" in parsed and next(left, None) is not None:
            whole = parsed["Body"].read()
            parsed["Body"] = StreamingBody(io.BytesIO(whole[: len(whole) * 2 // 3]), len(whole))
            then()

    client.meta.events.register("after-call.s3.GetObject", cut)


@pytest.mark.parametrize("size", [100, 3 * MB, 9 * MB])
def test_a_body_that_breaks_midway_is_fetched_again(client, size):
    file, content = stored(client, size)
    break_bodies(client, 3)
    copy(file, Path("copy"))
    break_bodies(client, 3)
    assert Path("copy").read_bytes() == file.read_bytes() == content
    break_bodies(client, 3)
    assert read_range(file, 7, size - 20) == content[7:-13]


@pytest.mark.parametrize("size", [3000, 9 * MB])
def test_a_body_that_always_breaks_is_named(client, size):
    file, _ = stored(client, size)
    break_bodies(client, 99)
    with pytest.raises(OSError, match=r"^s3://lab/file: \d+ read, but total bytes expected"):
        copy(file, Path("copy"))


def test_two_versions_of_a_file_are_never_joined(client):
    file, _ = stored(client, 3 * MB)
    break_bodies(client, 1, then=lambda: stored(client, 3 * MB))
    with pytest.raises(OSError, match="PreconditionFailed"):
        file.read_bytes()


def test_a_large_file_that_keeps_being_replaced_comes_as_one_version(client):
    file, versions, ranges = locate("s3://lab/file"), [stored(client, 9 * MB)[1]], []

    def replace(params, **_):
        if "Range" in params:
            ranges.append(params["Range"])
            versions.append(stored(client, 9 * MB)[1])

    client.meta.events.register("provide-client-params.s3.GetObject", replace)
    copy(file, Path("copy"))
    assert ranges
    assert Path("copy").read_bytes() in versions


@pytest.mark.parametrize("has_expired_lease", [False, True])
def test_of_two_writers_that_found_the_lease_free_the_slow_one_loses(client, has_expired_lease):
    folder, first_has_it = locate("s3://lab/race"), threading.Event()
    if has_expired_lease:
        lease = json.dumps({"holder": "killed", "renewed": 0})
        client.put_object(Bucket="lab", Key="race/.lock", Body=lease)
    is_about_to_write = threading.Event()

    def stall_the_first_write(**_):
        if not is_about_to_write.is_set():
            is_about_to_write.set()
            first_has_it.wait(20)

    client.meta.events.register("before-call.s3.PutObject", stall_the_first_write)
    with ThreadPoolExecutor(1) as pool, ExitStack() as held:
        slow = pool.submit(held.enter_context, locks.writer_lock(folder))
        is_about_to_write.wait(20)
        with locks.writer_lock(folder):
            first_has_it.set()
            with pytest.raises(InputError, match="running in another process"):
                slow.result()
            assert locks.has_writer(folder)
    assert not folder.is_dir()


def test_a_claim_that_is_sent_twice_still_wins(client):
    once = iter([True])

    def arrive_earlier(params, **_):
        if next(once, False):
            client.put_object(**params)

    client.meta.events.register("provide-client-params.s3.PutObject", arrive_earlier)
    with locks.writer_lock(folder := locate("s3://lab/twice")):
        assert locks.has_writer(folder)
    assert not locks.has_writer(folder)


def test_a_late_renewal_leaves_the_next_writers_lease_alone(client):
    folder = locate("s3://lab/late")
    theirs, once = json.dumps({"holder": "next", "renewed": time.time()}), iter([True])

    def take_over(**_):
        if next(once, False):
            client.put_object(Bucket="lab", Key="late/.lock", Body=theirs)

    with locks.writer_lock(folder):
        client.meta.events.register("before-call.s3.PutObject", take_over)
    assert (folder / locks.LOCK_FILE).read_bytes() == theirs.encode()
