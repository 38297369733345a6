"""Simulates a GPU with PyTorch's fake tensors, which have a device and a layout but no values.

The unchanged trainer runs on it, while tensors on the CPU stay real. An operation that would be
wrong on a real GPU raises an error, and one that would wait for the GPU is listed in `syncs`.
It cannot check values, memory, cuDNN, NCCL or a real capture.

It needs a process of its own, because what `prepare_process` changes cannot be put back.
"""

import math
import os
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
GPU, META = torch.device("cuda:0"), torch.device("meta")
FUSED_OPTIMIZERS = {aten._fused_sgd_, aten._fused_adam_, aten._fused_adamw_}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
PRODUCTS = {aten.convolution, aten.addmm, aten.mm}


class CudaMisuseError(Exception):
    """On a real GPU this would be silently wrong, or fail in a way that we do not recover from."""


def prepare_process():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Autograd asks the accelerator's driver for streams, so another device takes that role.
    _setup_privateuseone_for_python_backend(rename="spare")
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)


class Stream:
    def __init__(self, device=None):
        self.unawaited = []

    def wait_stream(self, other):
        other.unawaited.clear()


class Event:
    def __init__(self, gpu, blocking=False):
        self.gpu = gpu

    def record(self, stream):
        self.operations, self.downloads = self.gpu.operations, list(self.gpu.downloads)

    def synchronize(self):
        if self.operations == self.gpu.operations:  # An older event leaves the GPU work to do.
            self.gpu.sync("a wait for all queued work")
        for each in self.downloads:
            each.fill_(1)


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu

    def pool(self):
        return 0, 1

    def replay(self):
        self.gpu.operations += 1
        self.gpu.replays += 1


class FakeGpu(TorchDispatchMode):
    """Sees every operation. All that is computed on the GPU is read back as 1."""

    def __init__(self, free_bytes):
        super().__init__()
        self.free_bytes, self.fake = free_bytes, FakeTensorMode(allow_non_fake_inputs=True)
        self.syncs, self.downloads, self.product_types = [], [], set()
        self.operations = self.replays = self.uploaded_bytes = self.padded_pools = 0
        self.stream = self.default_stream = Stream()
        self.sync_debug_mode, self.is_capturing, self.is_in_backward = "default", False, False

    @contextmanager
    def installed(self):
        """Stand in for the GPU, and for all functions that would ask its driver."""
        functions = {
            "_lazy_init": lambda: None,
            "current_device": lambda: 0,
            "device": lambda device: nullcontext(),
            "is_bf16_supported": lambda *_, **__: True,
            "manual_seed": lambda seed: None,
            "get_rng_state": lambda device: None,
            "set_rng_state": lambda state, device: None,
            "mem_get_info": lambda device: (self.free_bytes, 1 << 34),
            "memory_reserved": lambda device: 0,
            "get_per_process_memory_fraction": lambda device: 1.0,
            "Stream": Stream,
            "current_stream": lambda device: self.stream,
            "stream": partial(mock.patch.object, self, "stream"),
            "Event": partial(Event, self),
            "synchronize": lambda device=None: self.sync("synchronize"),
            "CUDAGraph": partial(Graph, self),
            "graph": lambda *_: mock.patch.object(self, "is_capturing", True),
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": partial(setattr, self, "sync_debug_mode"),
        }
        with (
            mock.patch.multiple(torch.cuda, **functions),
            mock.patch.multiple(torch.Tensor, backward=self._backward(), pin_memory=_pinned),
            mock.patch.object(torch.Tensor, "record_stream", _record_stream),
            mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
            mock.patch("torch.random.fork_rng", return_value=nullcontext()),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", _plain_attention),
            torch.autograd.set_multithreading_enabled(False),
            self,
        ):
            yield self

    def sync(self, cause):
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        if self.is_capturing:
            raise CudaMisuseError(f"{cause} has spoilt the capture")
        self.syncs.append(cause)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        # Autograd wants real streams for a GPU's tensors, so it is told that they are on "meta".
        if func is torch.ops.prim.device.default:
            return META if self.is_in_backward else func(*args)
        if self.is_in_backward and kwargs.get("device") == META:
            kwargs["device"] = GPU
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        target = getattr(kwargs.get("device"), "type", None)
        if target != "cuda" and not any(map(_is_on_gpu, tensors)):
            if self.is_capturing and torch.Tag.nondeterministic_seeded in func.tags:
                raise CudaMisuseError("the graph would repeat one draw of the CPU for ever")
            return func(*args, **kwargs)
        self.operations += 1
        self._check_uploads(tensors)
        if func is aten._local_scalar_dense.default:
            self.sync("item")
            return getattr(args[0], "source", torch.ones((), dtype=args[0].dtype)).item()
        if func is aten._to_copy.default and target == "cpu":
            return self._download(args[0], kwargs)
        if func is aten._to_copy.default and not _is_on_gpu(args[0]):
            return self._upload(args[0], kwargs)
        if func.overloadpacket in FUSED_OPTIMIZERS:
            return _check_fused_update(tensors, args)
        self._inspect(func.overloadpacket, args)
        with self.fake:
            result = func(*args, **kwargs)
            # cuDNN keeps the channels last, but fake tensors do so only where it can be started.
            if func is aten.convolution.default and any(map(_has_channels_last, args[:2])):
                return result.clone(memory_format=torch.channels_last)
        return result

    def _inspect(self, operation, args):
        if operation is aten.copy_ and not _is_on_gpu(args[1]):
            self.sync("a blocking upload")
        elif operation in INDEXING:
            indices = [each for each in args[1] if each is not None]
            if any(each.dtype == torch.bool or not _is_on_gpu(each) for each in indices):
                self.sync("a mask, or an index on the CPU")
        elif operation in PRODUCTS:
            self.product_types.add(args[1].dtype)
        elif operation is aten.avg_pool2d_backward and any(args[4]):
            self.padded_pools += 1
            if _has_channels_last(args[1]):
                raise CudaMisuseError("a padded average pool has a channels-last input")

    def _upload(self, source, options):
        if not options.get("non_blocking"):
            self.sync("a blocking upload")
        elif not hasattr(source, "is_page_locked"):
            self.sync("an upload from memory that is not pinned")
        like = aten._to_copy(source, **{**options, "device": META})
        uploaded = FakeTensor(self.fake, like, GPU)
        self.uploaded_bytes += source.nbytes
        if not source.ndim:
            uploaded.source = source
        if options.get("non_blocking") and self.stream is not self.default_stream:
            uploaded.copied_on = self.stream
            self.stream.unawaited.append(id(uploaded))
        return uploaded

    def _check_uploads(self, tensors):
        for each in tensors:
            if (stream := getattr(each, "copied_on", self.stream)) is self.stream:
                continue
            if id(each) in stream.unawaited:
                raise CudaMisuseError("a tensor is read before its upload has ended")
            if not hasattr(each, "is_recorded"):
                raise CudaMisuseError("a tensor is used on another stream without record_stream")

    def _download(self, source, options):
        """The floats of a copy that does not block are NaN until its event has been waited for."""
        copy = torch.ones(source.shape, dtype=options.get("dtype") or source.dtype)
        if not options.get("non_blocking"):
            self.sync("a blocking download")
        elif copy.is_floating_point():
            self.downloads.append(copy.fill_(math.nan))
        return copy

    def _backward(self):
        original = torch.Tensor.backward

        def backward(loss):
            gradient = torch.ones_like(loss)
            with mock.patch.object(self, "is_in_backward", True):
                original(loss, gradient)

        return backward


def _is_on_gpu(tensor):
    return isinstance(tensor, FakeTensor)


def _has_channels_last(tensor):
    return torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


def _pinned(tensor):
    copy = tensor.clone()
    copy.is_page_locked = True
    return copy


def _record_stream(tensor, stream):
    tensor.is_recorded = True


def _plain_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """PyTorch would ask the driver which of its kernels to use."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return aten._scaled_dot_product_attention_math(*arguments, scale=scale)[0]


def _check_fused_update(tensors, args):
    """CUDA's kernels need each weight, gradient and state to have one type and one layout."""
    if not all(map(_is_on_gpu, tensors)):
        raise CudaMisuseError("a fused optimizer is given a tensor on the CPU")
    for row in zip(*filter(None, args[:4]), strict=True):
        if len({(each.dtype, each.shape, _strides(each)) for each in row}) > 1:
            raise CudaMisuseError("a fused optimizer is given tensors of different layouts")


def _strides(tensor):
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
