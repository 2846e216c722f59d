"""Vectors of 16 numbers for numba kernels.

LLVM's auto-vectorizer keeps no matrix tile in registers and makes no bit masks. These explicit vectors do,
and LLVM splits them to fit any CPU. Offsets count the elements of a contiguous array of any shape, unchecked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
# A block is a tuple of vectors that fills eight registers: two FMA units of latency four need as many.
BLOCK_ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)


class Vector(types.Type):
    def __init__(self, dtype: types.Number) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def _define_intrinsic(function: Callable[..., Any]) -> Any:
    """``intrinsic``, typed as ``Any``: callers omit the first parameter, which is the typing context."""
    return intrinsic(function)


def _get_pointer(context: Any, builder: Any, signature: Any, args: Any, lanes: int = 0) -> Any:
    """The address of element ``args[1]`` of array ``args[0]``; with ``lanes``, as a pointer to a vector."""
    pointer = builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])
    element = context.get_data_type(signature.args[0].dtype)
    return builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()) if lanes else pointer


def _call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _shuffle(builder: Any, vector: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    zeros = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    return _shuffle(builder, builder.insert_element(zeros, scalar, _INT32(0)), [0] * lanes)


def _compare_to_bits(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
    compare = builder.fcmp_ordered if isinstance(dtype, types.Float) else builder.icmp_signed
    return builder.zext(builder.bitcast(compare("<=", a, b), ir.IntType(a.type.count)), _INT64)


@_define_intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """The 16 elements from ``offset`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, args, LANES), align=1)

    return Vector(array.dtype)(array, types.intp), emit


@_define_intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Stores a vector or a scalar at ``offset``."""
    lanes = LANES if isinstance(value, Vector) else 0

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_pointer(context, builder, signature, args, lanes), align=1)

    return types.void(array, types.intp, Vector(array.dtype) if lanes else array.dtype), emit


@_define_intrinsic
def load_float32(_: Any, array: Any, offset: Any) -> Any:
    """``load`` from float32, or from bfloat16 that is given as uint16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.load(_get_pointer(context, builder, signature, args, LANES), align=1)
        if array.dtype == types.float32:
            return vector
        bits = builder.shl(builder.zext(vector, _INT32_VECTOR), _INT32_VECTOR([16] * LANES))
        return builder.bitcast(bits, ir.VectorType(ir.FloatType(), LANES))

    return Vector(types.float32)(array, types.intp), emit


@_define_intrinsic
def store_float32(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """The inverse of ``load_float32``. It rounds to the nearest even value, as torch does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, pointer = args[2], _get_pointer(context, builder, signature, args, LANES)
        if array.dtype != types.float32:
            one, shift, half, nan = (_INT32_VECTOR([number] * LANES) for number in (1, 16, 0x7FFF, 0x7FC0))
            bits = builder.bitcast(vector, _INT32_VECTOR)
            rounding = builder.add(half, builder.and_(builder.lshr(bits, shift), one))
            bits = builder.lshr(builder.add(bits, rounding), shift)
            bits = builder.select(builder.fcmp_unordered("uno", vector, vector), nan, bits)
            vector = builder.trunc(bits, ir.VectorType(ir.IntType(16), LANES))
        builder.store(vector, pointer, align=1)

    return types.void(array, types.intp, value), emit


@_define_intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """``array.flat[offset]``, without numba's check for a negative index."""
    return array.dtype(array, types.intp), lambda *args: args[1].load(_get_pointer(*args))


@_define_intrinsic
def splat(_: Any, array: Any, offset: Any) -> Any:
    """The element at ``offset`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, builder.load(_get_pointer(context, builder, signature, args)))

    return Vector(array.dtype)(array, types.intp), emit


@_define_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts to load the cache line of ``offset``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(_get_pointer(context, builder, signature, args), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))

    return types.void(array, types.intp), emit


@_define_intrinsic
def full(_: Any, array: Any, value: Any) -> Any:
    """``value`` in every lane, in the dtype of ``array``."""
    return Vector(array.dtype)(array, array.dtype), lambda _, builder, __, args: _broadcast(builder, args[1])


@_define_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""
    name = f"llvm.fmuladd.v{LANES}f{a.dtype.bitwidth}"
    return a(a, b, c), lambda _, builder, __, args: _call(builder, name, args[0].type, *args)


@_define_intrinsic
def exp_nonpositive(_: Any, x: Any) -> Any:
    """``exp(x)`` for ``x <= 0``. In float32, ``x`` is clamped at -60, to avoid slow subnormal products."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = args[0].type
        if x.dtype.bitwidth == 64:
            return _call(builder, f"llvm.exp.v{LANES}f64", vector, *args)

        def multiply_add(*operands: Any) -> Any:
            operands = tuple(vector([a] * LANES) if isinstance(a, float) else a for a in operands)
            return _call(builder, f"llvm.fmuladd.v{LANES}f32", vector, *operands)

        # x = n · ln 2 + remainder. Adding 1.5 · 2²³ + 127 leaves the exponent of 2ⁿ in the lowest bits.
        clamped, shift = _emit_maximum(builder, args[0], vector([-60.0] * LANES)), 1.5 * 2**23 + 127
        shifted = multiply_add(clamped, 1 / math.log(2), shift)
        n, log2_high = builder.fsub(shifted, vector([shift] * LANES)), 355 / 512
        remainder = multiply_add(n, log2_high - math.log(2), multiply_add(n, -log2_high, clamped))
        series: Any = 1 / math.factorial(7)
        for degree in reversed(range(7)):
            series = multiply_add(series, remainder, 1 / math.factorial(degree))
        power = builder.shl(builder.bitcast(shifted, _INT32_VECTOR), _INT32_VECTOR([23] * LANES))
        return builder.fmul(series, builder.bitcast(power, vector))

    return x(x), emit


@_define_intrinsic
def repeat_rows(_: Any, vector: Any) -> Any:
    """A block with ``vector`` in every row."""
    block = types.UniTuple(vector, BLOCK_ROWS)
    return block(vector), lambda _, builder, __, args: cgutils.pack_array(builder, [args[0]] * BLOCK_ROWS)


@_define_intrinsic
def add_outer_product(_: Any, array: Any, offset: Any, stride: Any, vector: Any, block: Any) -> Any:
    """``block[row] + array.flat[offset + row * stride] * vector`` for each row."""
    name = f"llvm.fmuladd.v{LANES}f{vector.dtype.bitwidth}"

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, rows = _get_pointer(context, builder, signature, args), []
        for row in cgutils.unpack_tuple(builder, args[4]):
            rows.append(
                _call(builder, name, row.type, _broadcast(builder, builder.load(pointer)), args[3], row)
            )
            pointer = builder.gep(pointer, [args[2]])
        return cgutils.pack_array(builder, rows)

    return block(array, types.intp, types.intp, vector, block), emit


@_define_intrinsic
def select_bits(_: Any, bits: Any, if_set: Any, if_clear: Any) -> Any:
    """``if_set`` in the lanes whose bit is set, and ``if_clear`` in the others."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        mask = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), LANES))
        return builder.select(mask, args[1], args[2])

    return if_set(types.uint16, if_set, if_clear), emit


@_define_intrinsic
def select_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """``if_true if a < b else if_false`` in each lane. A comparison with NaN is false."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return a(a, b, if_true, if_false), emit


@_define_intrinsic
def select_positive(_: Any, a: Any, if_true: Any, if_false: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), args[1], args[2])

    return a(a, if_true, if_false), emit


@_define_intrinsic
def select_nan(_: Any, a: Any, other: Any) -> Any:
    """``a`` where it is NaN, and ``other`` elsewhere."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_unordered("uno", args[0], args[0]), *args)

    return a(a, other), emit


@_define_intrinsic
def increment_less(_: Any, counts: Any, a: Any, b: Any) -> Any:
    """``counts + (a < b)``, for a vector of integer ``counts``."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.sub(args[0], builder.sext(builder.fcmp_ordered("<", *args[1:]), args[0].type))

    return counts(counts, a, b), emit


@_define_intrinsic
def mask_less_equal(_: Any, a: Any, b: Any) -> Any:
    """An integer with one bit set for each lane where ``a <= b``."""
    return types.int64(a, b), lambda _, builder, __, args: _compare_to_bits(builder, a.dtype, *args)


@_define_intrinsic
def append_less_equal(_: Any, indices: Any, count: Any, a: Any, b: Any, base: Any) -> Any:
    """Appends ``base + lane`` for each lane where ``a <= b`` to ``count`` int32 ``indices``, with no branch.

    Returns the new count. It may overwrite all of ``indices[count : count + 16]``.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_type = ir.VectorType(_INT32, 8)
        table = builder.module.globals.get("set_bit_positions")
        if table is None:
            rows = [[*[bit for bit in range(8) if byte >> bit & 1], *[0] * 8][:8] for byte in range(256)]
            value = ir.Constant.literal_array([ir.Constant(row_type, row) for row in rows])
            table = cgutils.global_constant(builder, "set_bit_positions", value)
        count = args[1]
        for first in range(0, LANES, 8):
            halves = [_shuffle(builder, vector, range(first, first + 8)) for vector in args[2:4]]
            bits = _compare_to_bits(builder, a.dtype, *halves)
            offset = _broadcast(builder, builder.add(args[4], _INT32(first)), 8)
            positions = builder.add(builder.load(builder.gep(table, [_INT64(0), bits])), offset)
            builder.store(positions, _get_pointer(context, builder, signature, [args[0], count], 8), align=1)
            count = builder.add(count, builder.ctpop(bits))
        return count

    return types.int64(indices, types.int64, a, b, types.int32), emit


@_define_intrinsic
def prevent_unrolling(_: Any, counter: Any) -> Any:
    """Returns the ``counter`` of a loop through empty assembly, which hides the trip count from LLVM.

    Unrolling spills the accumulators of a long loop, and adds a costly prologue to a short one.
    """

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(_INT64, [_INT64]), "", "=r,0", args, side_effect=False)

    return types.int64(types.int64), emit


@_define_intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, args: builder.ctpop(args[0])


@_define_intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


def _define_reduction(combine: Callable[..., Any]) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector, width = args[0], LANES
        while width > 1:
            width //= 2
            halves = [_shuffle(builder, vector, range(first, first + width)) for first in (0, width)]
            vector = combine(builder, *halves)
        return builder.extract_element(vector, _INT32(0))

    return intrinsic(lambda _, vector: (vector.dtype(vector), emit))


def _define_elementwise(combine: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (a(a, b), lambda _, builder, __, args: combine(builder, *args)))


def _define_operator(function: Any, combine: Callable[..., Any]) -> None:
    apply = _define_elementwise(combine)
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

# If either argument is NaN, these two return the first.
maximum, minimum = _define_elementwise(_emit_maximum), _define_elementwise(_emit_minimum)
reduce_max, reduce_min = _define_reduction(_emit_maximum), _define_reduction(_emit_minimum)
reduce_sum = _define_reduction(ir.IRBuilder.fadd)
