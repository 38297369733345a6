"""What the CPU's kernels are written with: SIMD vectors for Numba, and PyTorch's threads.

Left to itself, Numba keeps no sums in registers and cannot read bf16. So it is given a type of 16
floats here, which LLVM turns into the vector instructions of whichever processor it runs on.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from torch import Tensor

from orchestrator.devices.cpu import LANES

Kernel = Callable[[Any], None]
"""Gets a pointer to the tuple of its arguments, in which each tensor is a pointer to its values."""

# Numba has no bf16, so those values travel as their bits.
_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
}
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

# Numba's own threads would compete with PyTorch's, which keep spinning between operations.
_OPENMP = ctypes.CDLL(torch._C.__file__)
_OPENMP.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
thread_number = ctypes.CFUNCTYPE(ctypes.c_int)(("omp_get_thread_num", _OPENMP))
thread_count = ctypes.CFUNCTYPE(ctypes.c_int)(("omp_get_num_threads", _OPENMP))


def launch(kernel: Kernel, *arguments: Tensor | int) -> None:
    """Run a kernel on all of PyTorch's threads. It is compiled once for each set of dtypes."""
    assert all(each.is_contiguous() for each in arguments if isinstance(each, Tensor))
    dtypes = tuple(each.dtype if isinstance(each, Tensor) else None for each in arguments)
    values = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    packed = (ctypes.c_int64 * len(values))(*values)
    _OPENMP.GOMP_parallel(_compiled(kernel, dtypes).address, packed, torch.get_num_threads(), 0)


@cache
def _compiled(kernel: Kernel, dtypes: tuple[torch.dtype | None, ...]) -> Any:
    fields = [types.CPointer(_ELEMENTS[each]) if each else types.int64 for each in dtypes]
    signature = types.void(types.CPointer(types.Tuple(fields)))
    return numba.cfunc(signature, error_model="numpy")(kernel)


class _VectorType(types.Type):
    """Sixteen floats, which a kernel handles as one value."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _VectorType("vector")


@intrinsic
def load(_: Any, values: Any, start: Any) -> Any:
    """Read a vector from `values[start:]`, which are fp32, bf16 or bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = builder.load(_address(builder, *arguments), align=1)
        if values.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), _FLOATS)
        return builder.uitofp(stored, _FLOATS) if values.dtype == types.uint8 else stored

    return _VECTOR(values, types.int64), generate


@intrinsic
def store(_: Any, values: Any, start: Any, vector: Any) -> Any:
    """Write a vector to `values[start:]`, rounding it to their type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(builder, *arguments[:2])
        stored = _as_vector(context, builder, arguments[2], vector)
        if values.dtype == types.uint16:
            rounded = builder.add(builder.bitcast(stored, _WORDS), _WORDS(1 << 15))
            stored = builder.trunc(builder.lshr(rounded, _WORDS(16)), address.type.pointee)
        elif values.dtype == types.uint8:
            stored = builder.trunc(builder.fptosi(stored, _WORDS), address.type.pointee)
        builder.store(stored, address, align=1)

    return types.void(values, types.int64, vector), generate


@intrinsic(prefer_literal=True)
def local_floats(_: Any, count: Any) -> Any:
    """Make room for a fixed number of floats, which LLVM keeps in registers as far as they fit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, count.literal_value // LANES))
        return builder.bitcast(room, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(count), generate


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total + left * right`. Here and below, a number stands for a vector full of it."""

    def operation(builder: Any, total: Any, left: Any, right: Any) -> Any:
        return builder.fadd(
            total, builder.fmul(left, right, flags=["contract"]), flags=["contract"]
        )

    return _VECTOR(total, left, right), _on_vectors(operation)


@intrinsic
def if_above(_: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """Return `yes` in the lanes where `left > right`, and `no` in the others."""
    return _VECTOR(left, right, yes, no), _selection(">")


@intrinsic
def if_equal(_: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """Return `yes` in the lanes where `left == right`, and `no` in the others."""
    return _VECTOR(left, right, yes, no), _selection("==")


def _selection(comparison: str) -> Callable[..., Any]:
    def operation(builder: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, left, right), yes, no)

    return _on_vectors(operation)


def _on_vectors(operation: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        typed = zip(arguments, signature.args, strict=True)
        return operation(builder, *(_as_vector(context, builder, *each) for each in typed))

    return generate


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    number = context.cast(builder, value, kind, types.float32)
    in_first_lane = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, _WORDS(None))


def _address(builder: Any, values: Any, start: Any) -> Any:
    vector = ir.VectorType(values.type.pointee, LANES)
    return builder.bitcast(builder.gep(values, [start]), vector.as_pointer())
