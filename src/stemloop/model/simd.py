"""A vector of floats for numba, which has none, and what the CPU kernels share.

LLVM compiles a `Vector` to the registers of whatever processor this is. Arrays are flat and
contiguous, and bfloat16 numbers are stored as uint16, since numpy has no such type.
"""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Vector = Any
F = TypeVar("F", bound=Callable[..., Any])

LANES = 16 if numba.core.codegen.get_host_cpu_features().count("+avx512f") else 8
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_launching = threading.Lock()  # numba's own thread pool, used without OpenMP, takes one caller


def kernel(**options: Any) -> Callable[[F], F]:
    """Compile a function at its first call, and keep the result on disk for later processes."""
    defaults = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    return cast(Callable[[F], F], numba.njit(**defaults | options))


@contextmanager
def torch_threads() -> Iterator[int]:
    """Run parallel kernels on as many threads as torch uses."""
    wanted = torch.get_num_threads()
    with _launching:
        numba.set_num_threads(threads := min(wanted, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != wanted:  # numba's first call resets OpenMP's count
            torch.set_num_threads(wanted)
        yield threads


def as_array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def widen(number: Any) -> Any:
    """A stored number as a float32."""


@overload(widen, strict=False)
def _widen(number: Any) -> Callable[[Any], Any]:
    if number == types.uint16:
        return lambda number: np.uint32(number << 16).view(np.float32)
    return lambda number: number


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        stored = ir.VectorType(address.type.pointee, LANES)
        vector = builder.load(builder.bitcast(address, stored.as_pointer()), align=2)
        if array.dtype == types.uint16:
            vector = builder.shl(builder.zext(vector, _INTS), _INTS([16] * LANES))
        return builder.bitcast(vector, _FLOATS)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), _FLOATS.as_pointer())
        builder.store(args[2], address, align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element's cache line from memory into the L2 cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(array, types.intp), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with this number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return _VECTOR(types.float32), emit


def _binary(operation: Callable[[Any, Any, Any], Any]) -> Any:
    def typed(_: Any, a: Any, b: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, args: operation(builder, *args)

    return intrinsic(typed)


def _define_operator(symbol: Any, instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
maximum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


@intrinsic
def _split_exponent(_: Any, x: Any) -> Any:
    """(2 ** n, x - n), where n is the integer nearest to x."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        magic = _FLOATS([1.5 * 2**23 + 127] * LANES)  # adding it leaves n + 127 in the low bits
        rounded = builder.fadd(args[0], magic)
        power = builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * LANES))
        rest = builder.fsub(args[0], builder.fsub(rounded, magic))
        return cgutils.pack_array(builder, [builder.bitcast(power, _FLOATS), rest])

    return types.UniTuple(_VECTOR, 2)(_VECTOR), emit


@kernel()
def exp(x: Vector) -> Vector:
    """For x up to 88. The result is at least 2 ** -100, since subnormal numbers are slow."""
    power, rest = _split_exponent(maximum(x * splat(1.4426950408889634), splat(-100)))
    y, series = rest * splat(0.6931471805599453), splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * y + splat(coefficient)
    return power * series
