"""Choosing Helium's instructions for fixed-point arithmetic, where LLVM misses them.

Like the dot products, these replace plain arithmetic, and only on the way to machine code.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.types import Type, i8, i16, i32, i64, vector_type

BYTES, HALVES, WORDS = vector_type(i8, 16), vector_type(i16, 8), vector_type(i32, 4)


def select_helium(function: Function) -> None:
    """Rewrites the function in place. LLVM drops the instructions that are left unused."""
    for old in function.blocks:
        code = IrBuilder("", [])
        (block,) = code.built.blocks
        # Users come first, since they match the instructions before them as they were emitted.
        for instruction in reversed(old.instructions):
            block.instructions, later = [], block.instructions
            if new := next(filter(None, (rule(code, instruction) for rule in _RULES)), None):
                # The old instruction becomes the last of the new ones, and so keeps its uses.
                block.instructions.remove(new)
                instruction.opcode, instruction.operands = new.opcode, new.operands
                instruction.detail = new.detail
            block.instructions += [instruction, *later]
        code.finish()
        old.instructions = block.instructions


def _word_of_product(code: IrBuilder, value: Value) -> Value | None:
    """Computes 32 bits of `a * b + c` from its two words, where LLVM would go lane by lane."""
    if value.opcode != "trunc" or value.type.element is not i32 or value.type.lanes != 4:
        return None
    total, count = _shifted(value.operands[0])
    product, *rest = total.operands if total.opcode == "add" else (total,)
    if not 0 < count <= 32 or product.opcode != "mul" or product.type.element is not i64:
        return None
    words = [word for x in (*product.operands, *rest) if (word := _unwidened(code, x))]
    if len(words) != 2 + len(rest):
        return None
    a, b, *addends = words
    high = code.intrinsic("arm.mve.vmulh", [a, b, code.constant(0, i32)], WORDS, WORDS)
    if count == 32 and not addends:
        return high
    low = code.binary("mul", a, b)
    for addend in addends:
        low = code.binary("add", low, addend)
        high = code.binary("add", high, code.binary("ashr", addend, code.constant(31, i32)))
        carried = code.binary("add", high, code.constant(1, i32))
        high = code.select(code.compare("ult", low, addend), carried, high)
    if count == 32:
        return high
    high = code.binary("shl", high, code.constant(32 - count, i32))
    return code.binary("or", high, code.binary("lshr", low, code.constant(count, i32)))


def _saturated_bytes(code: IrBuilder, value: Value) -> Value | None:
    """Two narrowing steps shift, clamp and interleave words, with no registers for the limits."""
    if value.type.element is not i8 or value.type.lanes not in (4, 8, 16):
        return None
    parts = [part for x in _unwoven(value) if (part := _clamped(x))]
    if 4 * len(parts) != value.type.lanes or len({count for _, count in parts}) != 1:
        return None
    words, count = [x for x, _ in parts], parts[0][1]
    if len(words) == 2:  # The second step leaves a byte in each half of a word.
        halves = [_narrowed(code, words, min(count, 16), HALVES)]
    else:
        halves = [
            _narrowed(code, x, min(count, 16), HALVES) for x in (words[::2], words[1::2]) if x
        ]
    narrow = _narrowed(code, halves, max(count - 16, 0), BYTES)
    if value.type is BYTES:
        return narrow
    return code.convert(
        "trunc", code.emit("bitcast", [narrow], (WORDS, HALVES)[len(words) - 1]), i8
    )


_RULES = _word_of_product, _saturated_bytes


def _narrowed(code: IrBuilder, vectors: Sequence[Value], count: int, result: Type) -> Value:
    """Shifts and saturates one vector into the lower half of each lane, and one into the upper."""
    # The flags are: saturating, rounding, unsigned result and unsigned input.
    name, numbers = ("vshrn", (count, 1, 0, 0, 0)) if count else ("vqmovn", (0, 0))
    narrow = code.emit("bitcast", [vectors[0]], result)
    for half, vector in enumerate(vectors):
        operands = [narrow, vector, *(code.constant(x, i32) for x in (*numbers, half))]
        narrow = code.intrinsic(f"arm.mve.{name}", operands, result, result, vector.type)
    return narrow


def _unwoven(value: Value) -> list[Value]:
    """Lists the vectors from which a value takes its lanes in turn."""
    count = (value.type.lanes or 1) // 2
    turns = tuple(n + x for n in range(count) for x in (0, count))
    if value.opcode != "shufflevector" or tuple(value.detail) != turns:
        return [value]
    even, odd = map(_unwoven, value.operands)
    is_regular = len(even) == len(odd) and value.operands[0].type.lanes == count
    return [x for pair in zip(even, odd, strict=True) for x in pair] if is_regular else [value]


def _clamped(value: Value) -> tuple[Value, int] | None:
    """Matches four signed bytes, and gives words and a shift that saturate to them."""
    if value.opcode != "trunc" or value.operands[0].type is not WORDS:
        return None
    floored, high = _bounded(value.operands[0], "smin")
    shifted, low = _bounded(floored, "smax")
    if low is None or high is None or not -128 <= low <= high <= 127:
        return None
    if high < 127:
        return value.operands[0], 0
    words, count = _shifted(shifted) if low == -128 else (floored, 0)
    return (words, count) if count <= 24 else (shifted, 0)


def _number(value: Value) -> int | None:
    """Gives the number that a constant has in all its lanes."""
    if value.opcode != "constant":
        return None
    first, *others = value.detail if isinstance(value.detail, tuple) else (value.detail,)
    return int(first) if all(x == first for x in others) else None


def _shifted(value: Value) -> tuple[Value, int]:
    """Takes apart an arithmetic shift by a constant. Any other value is itself, shifted by 0."""
    if value.opcode != "ashr":
        return value, 0
    count = _scalar(value.operands[1])
    parts = [*map(_number, count.operands)] if count.opcode == "and" else [_number(count), -1]
    if parts[0] is None or parts[1] is None:
        return value, 0
    return value.operands[0], parts[0] & parts[1]


def _bounded(value: Value, function: str) -> tuple[Value, int | None]:
    if value.opcode == "call_intrinsic" and value.detail.startswith(f"llvm.{function}."):
        return value.operands[0], _number(value.operands[1])
    return value, None


def _scalar(value: Value) -> Value:
    """Looks through a broadcast."""
    if value.opcode == "shufflevector" and not any(value.detail):
        source = value.operands[0]
        if source.opcode == "insertelement" and _number(source.operands[2]) == 0:
            return source.operands[1]
    return value


def _unwidened(code: IrBuilder, value: Value) -> Value | None:
    """Gives the vector of words that has the same numbers as a vector of i64."""
    value = _scalar(value)
    if (number := _number(value)) is not None:
        return code.vector([number] * 4, i32) if -(2**31) <= number < 2**31 else None
    if value.opcode != "sext" or value.operands[0].type.element is not i32:
        return None
    (word,) = value.operands
    if word.type is WORDS:
        return word
    return code.shuffle(code.insert(code.undefined(WORDS), word, 0), [0] * 4)
