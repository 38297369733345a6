"""Which failures of a worker group are retried, and how its process group is set up."""

from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import tiny
from ray.exceptions import ActorDiedError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from orchestrator import InputError, RunError, submit
from orchestrator.errors import WorkerLostError, is_out_of_memory
from orchestrator.launchers import worker
from orchestrator.launchers.ray import train
from orchestrator.launchers.ray.failures import first_cause
from orchestrator.training import distributed, factory


def nccl(kind, last):
    return dist.DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled error, "
        f"NCCL version 2.28.9\n{kind}: A call failed.\nLast error:\n{last}"
    )


def gloo(text):
    return RuntimeError(f"[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] {text}")


DEAD = WorkerHealthCheckFailedError("A worker health check failed", ActorDiedError())
CLOSED = gloo("Connection closed by peer [10.0.0.2]:4711")
RESET = nccl("ncclRemoteError", "Call to recv from 10.0.0.2 failed : Connection reset by peer")
NO_ROUTE = nccl("ncclSystemError", "socketStartConnect: Connect failed : No route to host")
SMALL_SHM = "Error while creating shared memory segment /dev/shm/nccl-aB3 (size 9637888)"


@pytest.mark.parametrize(
    "failures",
    [
        [DEAD],
        [ActorDiedError()],
        [CLOSED],
        [RESET],
        [dist.DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed.")],
        [NO_ROUTE, DEAD],
    ],
)
def test_a_lost_peer_is_retried(failures):
    assert type(first_cause(failures)) is WorkerLostError


@pytest.mark.parametrize(
    ("error", "cause", "fix"),
    [
        (nccl("ncclSystemError", SMALL_SHM), SMALL_SHM, "--shm-size"),
        (NO_ROUTE, "No route to host", "NCCL_SOCKET_IFNAME"),
        (nccl("ncclInvalidUsage", "Duplicate GPU detected"), "Duplicate", "CUDA_VISIBLE_DEVICES"),
        (nccl("ncclInternalError", "Something new"), "Something new", "NCCL_DEBUG=INFO"),
        (nccl("ncclInternalError", ""), "NCCL version 2.28.9", "NCCL_DEBUG=INFO"),
        (gloo("Timed out waiting 1800000ms for recv operation"), "Timed out", "A worker hung"),
    ],
)
def test_any_other_fault_of_a_collective_fails_once_with_its_cause_and_fix(error, cause, fix):
    found = first_cause([RESET, error])
    assert type(found) is RunError
    assert (cause in str(found), fix in str(found), "\n" in str(found)) == (True, True, False)


def test_a_search_can_tell_that_nccl_ran_out_of_memory():
    error = nccl("ncclUnhandledCudaError", "Failed to CUDA calloc 6291456 bytes")
    assert is_out_of_memory(first_cause([error]))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("igloo"),
        type("DistillationError", (Exception,), {})("no teacher"),
        ConnectionResetError("Connection reset by peer"),
        InputError("cannot read gloo/a.png"),
    ],
)
def test_a_workers_own_error_is_never_taken_for_a_lost_peer(error):
    assert first_cause([CLOSED, error, DEAD]) is error


@pytest.mark.parametrize(("device", "backend"), [("cuda:1", "nccl"), ("cpu", "gloo")])
def test_the_store_and_the_group_get_our_timeout_and_a_gpu_is_named(monkeypatch, device, backend):
    calls, store, device = {}, dist.FileStore("store", 2), torch.device(device)
    monkeypatch.setattr(dist, "init_process_group", lambda name, **rest: calls.update({name: rest}))
    train._init_process_group(distributed.DistributedContext(device, 1, 2), store)
    assert store.timeout == calls[backend]["timeout"] == timedelta(minutes=30)
    assert calls[backend]["device_id"] == (device if backend == "nccl" else None)


def test_workers_wait_for_each_other_after_their_downloads_and_before_any_collective(monkeypatch):
    events, context = [], distributed.DistributedContext

    def record(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(name) or original(*a, **k))

    record(worker, "dataset_of")
    record(factory, "initialise")  # It loads a backbone's weights.
    for name in ("all_reduce", "broadcast", "parallelize"):
        record(context, name)
    waiting = partial(context, barrier=lambda: events.append("barrier"))
    monkeypatch.setattr(distributed, "DistributedContext", waiting)
    submit(tiny({"train.time": 60}))
    assert events[:3] == ["dataset_of", "initialise", "barrier"]
