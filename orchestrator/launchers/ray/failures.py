"""Works out why a group of workers failed, and whether starting it again can help.

PyTorch has no class for a lost peer, and the driver does not import it, so messages are read.
"""

import re

from ray.exceptions import RayError, RayTaskError

from orchestrator.errors import WORKER_DIED, OrchestratorError, RunError, WorkerLostError, explain
from orchestrator.launchers.ray.compat_train import is_dead_worker

# Gloo raises a plain `RuntimeError`, which names the place in its source.
_FROM_GLOO = re.compile(r"\bgloo/\S+:\d+\]")
_FROM_NCCL = re.compile(r"\bNCCL (error|communicator)")
_BROKEN_CONNECTION = re.compile(
    r"connection (closed|reset|was likely closed)|broken pipe|socket closed", re.IGNORECASE
)
_LAST_ERROR = re.compile(r"Last error:\s*(.+)")
_FIXES = {
    r"/dev/shm|shared memory": (
        "Give the workers a larger /dev/shm: --shm-size=1g in Docker, or an emptyDir with "
        "medium: Memory in Kubernetes. NCCL_SHM_DISABLE=1 does without it, more slowly"
    ),
    r"out of memory|CUDA calloc": (
        "A GPU is out of memory; end other programs on it, or lower train.batch_size"
    ),
    r"Duplicate GPU": "Two workers got the same GPU; check CUDA_VISIBLE_DEVICES",
    r"driver version": "Update NVIDIA's driver",
    r"connect|socket|interface|NET/": (
        "The nodes must reach each other on every TCP port; if they have several networks, name "
        "the right interface in NCCL_SOCKET_IFNAME, or in GLOO_SOCKET_IFNAME on CPUs"
    ),
    r"timed out|timeout": (
        "A worker hung, or a model of your own took different branches on different workers"
    ),
}


def first_cause(failures: list[Exception]) -> Exception:
    """Pick the error to show, which is a `WorkerLostError` only if a worker is really gone.

    When one worker fails or dies, the others' collectives fail too, in any number of ways.
    """
    dead = [each for each in failures if _is_death(each)]
    collective = [each for each in failures if each not in dead and _is_from_collective(each)]
    if own := [each for each in failures if each not in dead + collective]:
        return min(own, key=lambda each: not isinstance(each, OrchestratorError))
    faults = [each for each in collective if not _BROKEN_CONNECTION.search(str(each))]
    if faults and not dead:
        return RunError(_with_fix(faults[0]))
    return WorkerLostError(f"{WORKER_DIED} ({_reason((dead + collective)[0])})")


def _is_death(error: Exception) -> bool:
    """Ray's errors mean that a process or a node is gone, unless they wrap a task's own error."""
    is_from_ray = isinstance(error, RayError) and not isinstance(error, RayTaskError)
    return is_from_ray or is_dead_worker(error)


def _is_from_collective(error: Exception) -> bool:
    if any(each.__name__ == "DistError" for each in type(error).__mro__):
        return True
    text = str(error)
    return type(error) is RuntimeError and bool(_FROM_GLOO.search(text) or _FROM_NCCL.search(text))


def _reason(error: Exception) -> str:
    """NCCL's first line gives only the kind of error, and its last one gives the cause."""
    last = _LAST_ERROR.search(str(error))
    return f"NCCL's last error: {last[1]}" if last else explain(error)


def _with_fix(error: Exception) -> str:
    reason = _reason(error).rstrip(". ")
    fixes = (fix for sign, fix in _FIXES.items() if re.search(sign, reason, re.IGNORECASE))
    fix = next(fixes, "NCCL_DEBUG=INFO or TORCH_CPP_LOG_LEVEL=INFO puts more in the workers' logs")
    return f"the workers cannot communicate ({reason}). {fix}"
