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
from numba.core import cgutils, codegen, config, types
from numba.extending import models, overload, register_model

from stemloop.model.cpu_kernels.launch import Array, kernel
from stemloop.model.tiles import NO_KEYS

Vector = Any
# numba's own type for this counts the first argument, which callers don't pass.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic

_CHOSEN = vars(config)["CPU_FEATURES"]  # by $NUMBA_CPU_FEATURES
FEATURES = (codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
LANES = 32 if "+avx512f" in FEATURES else 16  # two registers on x86
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)  # type: ignore[no-untyped-call]


def address_of(context: Any, builder: Any, array: Any, args: Any, lanes: int) -> Any:
    """A pointer to `lanes` elements. `args` are an array of the type `array`, and an index."""
    element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(element, ir.VectorType(element.type.pointee, lanes).as_pointer())


def ints(value: int, lanes: int) -> Any:
    return ir.VectorType(cgutils.int32_t, lanes)([value] * lanes)


def broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(FLOATS(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, INTS(None))


def _load(context: Any, builder: Any, array: Any, args: Any, lanes: int) -> Any:
    values = builder.load(address_of(context, builder, array, args, lanes), align=2)
    if array.dtype == types.uint16:
        values = builder.shl(builder.zext(values, ints(0, lanes).type), ints(16, lanes))
    return builder.bitcast(values, ir.VectorType(ir.FloatType(), lanes))


def _store(context: Any, builder: Any, array: Any, args: Any, values: Any) -> None:
    lanes = values.type.count
    address = address_of(context, builder, array, args, lanes)
    if array.dtype == types.uint16:  # round to the nearest, and ties to even
        bits = builder.bitcast(values, ints(0, lanes).type)
        odd = builder.and_(builder.lshr(bits, ints(16, lanes)), ints(1, lanes))
        bits = builder.add(bits, builder.add(odd, ints(0x7FFF, lanes)))
        values = builder.trunc(builder.lshr(bits, ints(16, lanes)), address.type.pointee)
    builder.store(values, address, align=2)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, array, args, LANES)

    return VECTOR(array, types.intp), emit


@intrinsic
def load_one(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_load(context, builder, array, args, 1), ir.FloatType())

    return types.float32(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(context, builder, array, args, args[2])

    return types.void(array, types.intp, VECTOR), emit


@intrinsic
def store_one(_: Any, array: Any, index: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        single = builder.bitcast(args[2], ir.VectorType(ir.FloatType(), 1))
        _store(context, builder, array, args, single)

    return types.void(array, types.intp, types.float32), emit


def _copier(lanes: int) -> Any:
    def typed(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            if source.dtype != target.dtype:
                values = _load(context, builder, source, args, lanes)
                return _store(context, builder, target, args[2:], values)
            values = builder.load(address_of(context, builder, source, args, lanes), align=2)
            builder.store(values, address_of(context, builder, target, args[2:], lanes), align=2)

        return types.void(source, types.intp, target, types.intp), emit

    return intrinsic(typed)


copy, copy_one = _copier(LANES), _copier(1)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element's cache line from memory into the L2 cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(address_of(context, builder, array, args, 1), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(array, types.intp), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with this number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, args[0])

    return VECTOR(types.float32), emit


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)  # a, if either is NaN


def _lanewise(operation: Callable[..., Any]) -> Any:
    def typed(_: Any, a: Any, b: Any) -> Any:
        return VECTOR(VECTOR, VECTOR), lambda _, builder, __, args: operation(builder, *args)

    return intrinsic(typed)


def _across_lanes(operation: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (values,) = args
        while half := values.type.count // 2:
            picks = (ir.VectorType(cgutils.int32_t, half)([*range(i, i + half)]) for i in (0, half))
            values = operation(builder, *(builder.shuffle_vector(values, values, p) for p in picks))
        return builder.bitcast(values, ir.FloatType())

    return intrinsic(lambda _, vector: (types.float32(VECTOR), emit))


def _define_operator(symbol: Any, instruction: Callable[..., Any]) -> None:
    apply = _lanewise(instruction)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == VECTOR else None)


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
        magic = FLOATS([1.5 * 2**23 + 127] * LANES)  # adding it leaves n + 127 in the low bits
        rounded = builder.fadd(args[0], magic)
        power = builder.shl(builder.bitcast(rounded, INTS), ints(23, LANES))
        rest = builder.fsub(args[0], builder.fsub(rounded, magic))
        return cgutils.pack_array(builder, [builder.bitcast(power, FLOATS), rest])

    return types.UniTuple(VECTOR, 2)(VECTOR), emit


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
def copy_row(source: Array, at: int, target: Array, to: int, count: int, scale: float) -> None:
    for d in range(0, count - LANES + 1, LANES):
        store(target, to + d, load(source, at + d) * splat(scale))
    for d in range(count - count % LANES, count):
        store_one(target, to + d, load_one(source, at + d) * scale)


@kernel(forceinline=True)
def exponentiate(scores: Array, length: int, scale: float) -> tuple[float, float]:
    """Turn scores into weights, and return the top score and the sum of the weights."""
    tops, totals = splat(NO_KEYS / 2), splat(0)
    for at in range(0, length, LANES):
        tops = maximum(tops, load(scores, at))
    top = max_of(tops)
    for at in range(0, length, LANES):
        weights = exp((load(scores, at) - splat(top)) * splat(scale))
        store(scores, at, weights)
        totals = totals + weights
    return top, sum_of(totals)


@kernel()
def scratch(size: int, dtype: Any = np.float32) -> Array:
    """Zeros that start on a cache line, since a vector that spans two takes two loads."""
    memory = np.zeros(size + 32, dtype)
    return memory[np.intp(-memory.ctypes.data % 64) // memory.itemsize :]


@kernel(forceinline=True)
def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
