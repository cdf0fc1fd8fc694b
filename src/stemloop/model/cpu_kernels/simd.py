"""A vector of floats for numba, which has none, and the arithmetic that the kernels share.

LLVM compiles a `Vector` to the registers of whatever processor this is. `load`, `store` and their
kin take an index into an array's flat memory, check no bounds, and convert from and to bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, codegen, types
from numba.extending import models, overload, register_model

from stemloop.model.cpu_kernels.launch import Array, kernel

Vector = Any
# numba's own type for this counts the first argument, which callers don't pass.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic

LANES = 16 if "+avx512f" in codegen.get_host_cpu_features() else 8
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, array: Any, args: Any, lanes: int) -> Any:
    element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(element, ir.VectorType(element.type.pointee, lanes).as_pointer())


def _ints(value: int, lanes: int) -> Any:
    return ir.VectorType(cgutils.int32_t, lanes)([value] * lanes)


def _load(context: Any, builder: Any, array: Any, args: Any, lanes: int) -> Any:
    values = builder.load(_address(context, builder, array, args, lanes), align=2)
    if array.dtype == types.uint16:
        values = builder.shl(builder.zext(values, _ints(0, lanes).type), _ints(16, lanes))
    return builder.bitcast(values, ir.VectorType(ir.FloatType(), lanes))


def _store(context: Any, builder: Any, array: Any, args: Any, values: Any) -> None:
    lanes = values.type.count
    address = _address(context, builder, array, args, lanes)
    if array.dtype == types.uint16:  # round to the nearest, and ties to even
        bits = builder.bitcast(values, _ints(0, lanes).type)
        odd = builder.and_(builder.lshr(bits, _ints(16, lanes)), _ints(1, lanes))
        bits = builder.add(bits, builder.add(odd, _ints(0x7FFF, lanes)))
        values = builder.trunc(builder.lshr(bits, _ints(16, lanes)), address.type.pointee)
    builder.store(values, address, align=2)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, array, args, LANES)

    return _VECTOR(array, types.intp), emit


@intrinsic
def load_one(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_load(context, builder, array, args, 1), ir.FloatType())

    return types.float32(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(context, builder, array, args, args[2])

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def store_one(_: Any, array: Any, index: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        single = builder.bitcast(args[2], ir.VectorType(ir.FloatType(), 1))
        _store(context, builder, array, args, single)

    return types.void(array, types.intp, types.float32), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element's cache line from memory into the L2 cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, args, 1), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(array, types.intp), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with this number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), args[0], cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return _VECTOR(types.float32), emit


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)  # a, if either is NaN


def _lanewise(operation: Callable[..., Any]) -> Any:
    def typed(_: Any, a: Any, b: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, args: operation(builder, *args)

    return intrinsic(typed)


def _across_lanes(operation: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (values,) = args
        while half := values.type.count // 2:
            picks = (ir.VectorType(cgutils.int32_t, half)([*range(i, i + half)]) for i in (0, half))
            values = operation(builder, *(builder.shuffle_vector(values, values, p) for p in picks))
        return builder.bitcast(values, ir.FloatType())

    return intrinsic(lambda _, vector: (types.float32(_VECTOR), emit))


def _define_operator(symbol: Any, instruction: Callable[..., Any]) -> None:
    apply = _lanewise(instruction)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum = _lanewise(_larger)
sum_of, max_of = _across_lanes(ir.IRBuilder.fadd), _across_lanes(_larger)


@intrinsic
def _split_exponent(_: Any, x: Any) -> Any:
    """(2 ** n, x - n), where n is the integer nearest to x."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        magic = _FLOATS([1.5 * 2**23 + 127] * LANES)  # adding it leaves n + 127 in the low bits
        rounded = builder.fadd(args[0], magic)
        power = builder.shl(builder.bitcast(rounded, _INTS), _ints(23, LANES))
        rest = builder.fsub(args[0], builder.fsub(rounded, magic))
        return cgutils.pack_array(builder, [builder.bitcast(power, _FLOATS), rest])

    return types.UniTuple(_VECTOR, 2)(_VECTOR), emit


@kernel(forceinline=True)
def exp(x: Vector) -> Vector:
    """For x up to 88. The result is at least 2 ** -60, since subnormal numbers are slow."""
    power, rest = _split_exponent(maximum(x * splat(1.4426950408889634), splat(-60)))
    y, series = rest * splat(0.6931471805599453), splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * y + splat(coefficient)
    return power * series


@kernel(forceinline=True)
def sigmoid(x: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(splat(0) - maximum(x, splat(-40))))


@kernel(forceinline=True)
def multiply_rows(
    a: Array, at: int, row_step: int, step: int, b: Array, b_at: int, b_step: int, inner: int
) -> tuple[Vector, ...]:
    """Eight rows of a @ b, in as many columns as a vector has. The steps are strides."""
    c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = splat(0)
    for k in range(inner):
        columns, i = load(b, b_at + k * b_step), at + k * step
        c0 = c0 + splat(load_one(a, i)) * columns
        c1 = c1 + splat(load_one(a, i + row_step)) * columns
        c2 = c2 + splat(load_one(a, i + 2 * row_step)) * columns
        c3 = c3 + splat(load_one(a, i + 3 * row_step)) * columns
        c4 = c4 + splat(load_one(a, i + 4 * row_step)) * columns
        c5 = c5 + splat(load_one(a, i + 5 * row_step)) * columns
        c6 = c6 + splat(load_one(a, i + 6 * row_step)) * columns
        c7 = c7 + splat(load_one(a, i + 7 * row_step)) * columns
    return c0, c1, c2, c3, c4, c5, c6, c7


@kernel()
def scratch(size: int) -> Array:
    """Zeros that start on a cache line, since a vector that spans two takes two loads."""
    memory = np.zeros(size + 16, np.float32)
    return memory[np.intp(-memory.ctypes.data % 64 // 4) :]


@kernel(forceinline=True)
def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
