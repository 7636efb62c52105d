"""Whether a loop's arithmetic suits vectors with lanes of 32 bits that flush subnormals."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import loop
from nnopt.dialects.dtypes import F32, I32, I64, U8, highest, lowest
from nnopt.dialects.nn.quantized import ROUNDER
from nnopt.lowering.analysis.value_ranges import always_passes


def stays_in_words(nest: loop.LoopOp) -> bool:
    """Integers of up to 32 bits do, and so do the i64 and the f32 inside a requantization."""
    return all(map(_fits, nest.body.walk()))


def _fits(op: Operation) -> bool:
    match op:
        case loop.ComputeOp() if loop.dtype_of(op.result) in (I64, F32):
            return True  # It is judged where it becomes a word again.
        case loop.ComputeOp() if op.function.data in ("div", "rem"):
            return _is_word(op.result) and isinstance(op.args[1].owner, loop.LiteralOp)
        case loop.ComputeOp():
            is_narrow = all(map(_is_word, op.args))
            return _is_word(op.result) and (is_narrow or _is_word_of_product(op) or _rounds(op))
        case loop.LoadOp() if op.lookups:
            return looks_up_byte(op)
        case loop.LoadOp():
            return _is_word(op.result) or loop.dtype_of(op.result) == F32
        case loop.CheckOp():
            return always_passes(op)
        case loop.StoreOp():
            return not op.lookups and _is_word(op.value)
        case loop.ReduceOp():
            return _is_word(op.result)
    return isinstance(op, loop.LiteralOp | loop.YieldOp)


def looks_up_byte(load: loop.LoadOp) -> bool:
    """Matches a table of bytes that a byte indexes, which one instruction gathers from."""
    check = load.lookups[0].owner if len(load.lookups) == len(load.at.data) == 1 else None
    if not isinstance(check, loop.CheckOp) or loop.dtype_of(load.result).itemsize != 1:
        return False
    return [loop.dtype_of(x) for x in _operands(check.position, "cast")] == [U8]


def _rounds(op: loop.ComputeOp) -> bool:
    """Matches a word times a float, clamped and rounded. A subnormal there counts as 0 anyway."""
    value = op.args[0]
    for function in ("add", "min", "fmax"):
        match _operands(value, function):
            case [value, limit] if isinstance(limit.owner, loop.LiteralOp):
                if function == "add" and limit.owner.value.data != ROUNDER:
                    return False
            case _:
                return False
    sums, multiplier = _operands(value, "mul") or (value, value)
    return _was_word(sums) and isinstance(multiplier.owner, loop.LoadOp | loop.LiteralOp)


def _is_word(value: SSAValue) -> bool:
    dtype = loop.dtype_of(value)
    return dtype.kind in "iub" and dtype.itemsize <= 4


def _is_word_of_product(op: loop.ComputeOp) -> bool:
    """Matches `(a * b + c) >> n` for words, with or without `c`, and a constant `n` up to 32."""
    shift = _operands(op.args[0], "shr") if op.function.data == "cast" else []
    if not shift or not isinstance(count := shift[1].owner, loop.LiteralOp):
        return False
    product, *rest = _operands(shift[0], "add") or shift[:1]
    factors = _operands(product, "mul")
    return 0 < count.value.data <= 32 and bool(factors) and all(map(_was_word, factors + rest))


def _was_word(value: SSAValue) -> bool:
    if isinstance(value.owner, loop.LiteralOp):
        return lowest(I32) <= value.owner.value.data <= highest(I32)
    return [loop.dtype_of(x) for x in _operands(value, "cast")] == [I32]


def _operands(value: SSAValue, function: str) -> list[SSAValue]:
    op = value.owner
    return [*op.args] if isinstance(op, loop.ComputeOp) and op.function.data == function else []
