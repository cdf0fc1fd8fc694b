"""The inner loop of every product in the kernels, and the layout of its operands.

Operands are fp32, or bf16 where the processor can multiply a pair of those in each lane at once.
A pair is two neighbours along the inner dimension. So element (k, j) of a matrix whose rows are
that dimension is stored at `interleaved(k, j)`, which in fp32 is its usual place.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from stemloop.model.cpu_kernels.launch import Array, kernel
from stemloop.model.cpu_kernels.simd import (
    FEATURES,
    FLOATS,
    INTS,
    LANES,
    VECTOR,
    address_of,
    broadcast,
    intrinsic,
    ints,
    prefetch,
)

ROWS = LANES // 4  # of a product's result at a time; their sums take half of the registers
# Only AMD has sse4a. Intel's instruction for pairs is no faster than two in fp32.
MULTIPLIES_PAIRS = {"+avx512bf16", "+sse4a"} <= set(FEATURES)


@intrinsic
def operand_dtype(_: Any, source: Any) -> Any:
    """The dtype in which to multiply this array's numbers."""
    dtype = source.dtype if MULTIPLIES_PAIRS else types.float32
    return types.NumberClass(dtype)(source), lambda context, *_: context.get_dummy_value()


@intrinsic
def per_lane(_: Any, operand: Any) -> Any:
    """2 for pairs, and else 1. Unlike the array's `itemsize`, the compiler knows it."""
    return types.intp(operand), lambda *_: cgutils.intp_t(32 // operand.dtype.bitwidth)


@kernel(forceinline=True)
def interleaved(operand: Array, k: int, j: int, width: int) -> int:
    half = k % per_lane(operand)
    return int((k - half) * width + j * per_lane(operand) + half)


@intrinsic
def store_interleaved(_: Any, operand: Any, index: Any, vector: Any) -> Any:
    """Store a part of a row. An even row must come first, and sets its partner to zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, at, values = args
        if operand.dtype == types.float32:
            builder.store(values, address_of(context, builder, operand, args, LANES), align=4)
            return
        pairs = address_of(context, builder, operand, [array, builder.and_(at, at.type(-2))], 1)
        pairs = builder.bitcast(pairs, INTS.as_pointer())
        rounded = builder.add(builder.bitcast(values, INTS), ints(0x8000, LANES))
        with builder.if_else(builder.trunc(at, cgutils.bool_t)) as (odd, even):
            with odd:
                high = builder.and_(rounded, ints(-0x10000, LANES))
                builder.store(builder.or_(builder.load(pairs, align=4), high), pairs, align=4)
            with even:
                builder.store(builder.lshr(rounded, ints(16, LANES)), pairs, align=4)

    return types.void(operand, types.intp, VECTOR), emit


class _Pairs(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "<32 x bfloat>"


_PAIRS = _Pairs()


def _add_pairs(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """In each lane, sums + a[0] * b[0] + a[1] * b[1]. The instruction takes half of a vector."""
    half, results = ir.VectorType(ir.FloatType(), 16), []
    kind = ir.FunctionType(half, [half, _PAIRS, _PAIRS])
    dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    for start in (0, 16):
        lanes = ir.VectorType(cgutils.int32_t, 16)([*range(start, start + 16)])
        total, *factors = (builder.shuffle_vector(x, x, lanes) for x in (sums, a, b))
        results.append(builder.call(dot, [total, *(builder.bitcast(x, _PAIRS) for x in factors)]))
    return builder.shuffle_vector(*results, INTS([*range(LANES)]))


@intrinsic
def _zero_rows(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.pack_array(builder, [FLOATS(None)] * ROWS)

    return types.UniTuple(VECTOR, ROWS)(), emit


@intrinsic
def _add_outer(_: Any, sums: Any, a: Any, at: Any, row_step: Any, b: Any, b_at: Any) -> Any:
    """sums[row] += a[at + row * row_step] * b[b_at : b_at + LANES], in numbers or in pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def read(kind: Any, array: Any, index: Any, result: Any) -> Any:
            address = address_of(context, builder, kind, [array, index], 1)
            return builder.load(builder.bitcast(address, result.as_pointer()), align=4)

        columns, index, results = read(b, args[4], args[5], FLOATS), args[2], []
        for total in cgutils.unpack_tuple(builder, args[0]):
            factor = broadcast(builder, read(a, args[1], index, ir.FloatType()))
            if a.dtype == types.float32:
                results.append(builder.fadd(total, builder.fmul(factor, columns)))
            else:
                results.append(_add_pairs(builder, total, factor, columns))
            index = builder.add(index, args[3])
        return cgutils.pack_array(builder, results)

    return sums(sums, a, types.intp, types.intp, b, types.intp), emit


@kernel(forceinline=True)
def multiply_rows(
    a: Array,
    at: int,
    row_step: int,
    step: int,
    b: Array,
    b_at: int,
    b_step: int,
    inner: int,
    ahead: int = 0,
    pace: int = 0,
) -> Any:
    """`ROWS` rows of a @ b, in as many columns as a vector has. The steps are strides.

    Meanwhile it can prefetch `inner * pace` elements of b, from `ahead` on.
    """
    sums = _zero_rows()
    for k in range(0, inner, per_lane(a)):
        if pace:
            prefetch(b, ahead + k * pace)
            prefetch(b, ahead + k * pace + pace * per_lane(a) // 2)
        sums = _add_outer(sums, a, at + k * step, row_step, b, b_at + k * b_step)
    return sums
