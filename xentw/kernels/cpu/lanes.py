"""A vector of 16 float32 lanes for Numba code.

LLVM maps it to whatever registers the processor has. Spelling the vectors out needs no fastmath, fixes the order of
every sum, and does not depend on the auto-vectoriser. Arithmetic operators work on it, and scalars broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
LARGEST_INDEX = 1 << 24  # class indices ride in float32 lanes

# Types that exist only inside compiled code.
Lanes = Any
Pointer = Any

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_INTS = ir.VectorType(_INT32, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_LANE_NUMBERS = _INTS(list(range(LANES)))
# Minimax fit of 2 ** f on [-0.5, 0.5], highest power first, exact at 0. Its relative error is under 1e-7.
_EXP2_POLYNOMIAL = (0.00132647271, 0.00967151265, 0.0555073374, 0.240222421, 0.693146978, 1.0)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("xentw_lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _constant(vector_type: Any, value: float) -> Any:
    return vector_type([value] * LANES)


def _broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, _constant(_INTS, 0))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _as_lanes(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _lanes:
        return value
    return _broadcast(builder, context.cast(builder, value, numba_type, types.float32))


def _register(function: Any, emit: Callable[..., Any], typer: Any, *signatures: tuple[Any, ...]) -> None:
    """Have Numba compile a call of `function` to `emit(builder, *arguments)`, with every argument as lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_as_lanes(context, builder, *pair) for pair in pairs))

    type_callable(function)(lambda context: typer)
    for kinds in signatures:
        lower_builtin(function, *kinds)(generate)


def _lanewise(emit: Callable[..., Any]) -> Any:
    """A function from lanes to lanes. Numba code calls it without the builder; code in this module, with."""
    _register(emit, emit, lambda x, y=None, z=None, w=None: _lanes, (types.VarArg(types.Any),))
    return emit


def _across_lanes(emit: Callable[..., Any]) -> Any:
    """The same, from lanes to one float32."""
    _register(emit, emit, lambda x: types.float32, (_lanes,))
    return emit


for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    _operands = (_lanes, _lanes), (_lanes, types.Number), (types.Number, _lanes)
    _register(_operator, _emit, lambda x, y: _lanes if _lanes in (x, y) else None, *_operands)


@_lanewise
def broadcast(builder: Any, x: Any) -> Any:
    return x


@_lanewise
def lane_numbers_from(builder: Any, first: Any) -> Any:
    return builder.fadd(first, _FLOATS([float(lane) for lane in range(LANES)]))


@_lanewise
def multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, z)


@_lanewise
def if_equal(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", x, y), then, otherwise)


@_lanewise
def if_greater(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), then, otherwise)


@_lanewise
def larger(builder: Any, x: Any, y: Any) -> Any:
    """The maximum, in one instruction; `y` where either is NaN."""
    return if_greater(builder, x, y, x, y)


@_lanewise
def log(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.log.v{LANES}f32", _FLOATS, x)


def _power_of_two(builder: Any, x: Any, factor: Any) -> tuple[Any, Any]:
    """2 ** (x * factor), as a number near 1 and a whole power of two."""
    # Adding 1.5 * 2 ** 23 rounds to a whole number and leaves it, plus the exponent's bias, in the low bits.
    rounder = _constant(_FLOATS, 1.5 * 2**23 + 127)
    rounded = multiply_add(builder, x, factor, rounder)
    fraction = multiply_add(builder, x, factor, builder.fsub(rounder, rounded))
    value = _constant(_FLOATS, _EXP2_POLYNOMIAL[0])
    for coefficient in _EXP2_POLYNOMIAL[1:]:
        value = multiply_add(builder, value, fraction, _constant(_FLOATS, coefficient))
    return value, builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _constant(_INTS, 23)), _FLOATS)


@_lanewise
def exp2(builder: Any, x: Any) -> Any:
    """2 ** x for x up to 127: exactly 0 from -127 down, and NaN for NaN."""
    return builder.fmul(
        *_power_of_two(builder, larger(builder, _constant(_FLOATS, -127.0), x), _constant(_FLOATS, 1.0))
    )


@_lanewise
def add_power(builder: Any, total: Any, x: Any, factor: Any) -> Any:
    """`total + exp2(x * factor)` for a negative `factor`, in two instructions fewer."""
    most = builder.fdiv(_constant(_FLOATS, -127.0), factor)
    return multiply_add(builder, *_power_of_two(builder, if_greater(builder, x, most, most, x), factor), total)


@_lanewise
def running_sum(builder: Any, x: Any) -> Any:
    """Each lane plus the lanes before it."""
    for shift in (1, 2, 4, 8):
        earlier = _INTS(list(range(LANES - shift, 2 * LANES - shift)))
        x = builder.fadd(x, builder.shuffle_vector(_constant(_FLOATS, 0.0), x, earlier))
    return x


def _fold(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := x.type.count // 2) >= 1:
        halves = [ir.VectorType(_INT32, half)(list(range(first, first + half))) for first in (0, half)]
        x = combine(*(builder.shuffle_vector(x, x, lanes) for lanes in halves))
    return builder.extract_element(x, _INT32(0))


@_across_lanes
def sum_of(builder: Any, x: Any) -> Any:
    return _fold(builder, x, builder.fadd)


@_across_lanes
def largest_of(builder: Any, x: Any) -> Any:
    return _fold(builder, x, lambda x, y: larger(builder, x, y))


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == types.uint16:  # bfloat16
        return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _constant(_INTS, 16)), _FLOATS)
    if dtype == types.int16:  # float16
        return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS)
    if dtype == types.int64:  # class indices; every one that float32 cannot hold becomes LARGEST_INDEX
        limit = _constant(stored.type, LARGEST_INDEX)
        bounded = builder.select(builder.icmp_unsigned("<", stored, limit), stored, limit)
        return builder.sitofp(builder.trunc(bounded, _INTS), _FLOATS)
    return stored


def _narrow(builder: Any, x: Any, dtype: Any) -> Any:
    if dtype == types.uint16:  # to the nearest bfloat16, ties to even; the carry must not turn a NaN into a number
        bits, sixteen = builder.bitcast(x, _INTS), _constant(_INTS, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), _constant(_INTS, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), _constant(_INTS, 0x7FFF)), sixteen)
        return builder.trunc(
            builder.select(builder.fcmp_ordered("ord", x, x), rounded, _constant(_INTS, 0x7FC0)), _SHORTS
        )
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS)
    if dtype == types.int64:
        return builder.sext(builder.fptosi(x, _INTS), ir.VectorType(ir.IntType(64), LANES))
    return x


@intrinsic
def pointer(typing_context: Any, address: Any, kind: Any) -> Any:
    """The array at `address`, of numbers like `kind`. Making NumPy views would cost more than a small loss does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number, _ = arguments
        return builder.inttoptr(number, context.get_value_type(signature.return_type))

    return types.CPointer(types.unliteral(kind))(types.int64, kind), generate


@intrinsic(prefer_literal=True)
def floats_on_the_stack(typing_context: Any, vectors: Any) -> Any:
    """An array of a constant number of vectors, which lasts until the calling kernel returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = cgutils.alloca_once(builder, _FLOATS, size=vectors.literal_value)
        return builder.bitcast(array, context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(vectors), generate


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> tuple[Any, Any]:
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(array, [offset]), vector_type.as_pointer()), vector_type


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, _broadcast(builder, builder.trunc(count, _INT32)))


def _masked(action: str, dtype: Any) -> str:
    return f"llvm.masked.{action}.v{LANES}{'f' if dtype == types.float32 else 'i'}{dtype.bitwidth}.p0"


@intrinsic
def load(typing_context: Any, array: Any, offset: Any, count: Any, fill: Any) -> Any:
    """`array[offset:]` as lanes. Only the first `count` elements are read, and `fill` stands for the rest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, offset, count, fill = arguments
        address, vector_type = _address(context, builder, array, values, offset)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, partial):
            with whole:
                builder.store(_widen(builder, builder.load(address, align=1), array.dtype), result)
            with partial:
                mask = _first_lanes(builder, count)
                name = _masked("load", array.dtype)
                stored = _call(builder, name, vector_type, address, _INT32(1), mask, vector_type(None))
                builder.store(
                    builder.select(mask, _widen(builder, stored, array.dtype), _broadcast(builder, fill)), result
                )
        return builder.load(result)

    return _lanes(array, types.int64, types.int64, types.float32), generate


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, count: Any, x: Any) -> Any:
    """Write the first `count` lanes to `array[offset:]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, offset, count, x = arguments
        address, _ = _address(context, builder, array, values, offset)
        stored = _narrow(builder, x, array.dtype)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, partial):
            with whole:
                builder.store(stored, address, align=1)
            with partial:
                mask = _first_lanes(builder, count)
                _call(builder, _masked("store", array.dtype), ir.VoidType(), stored, address, _INT32(1), mask)

    return types.void(array, types.int64, types.int64, _lanes), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start fetching `array[offset]`. It is a hint that reads nothing, so `offset` may lie past the end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_address, _ = _address(context, builder, array, *arguments)
        address = builder.bitcast(vector_address, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(2), _INT32(1))

    return types.void(array, types.int64), generate
