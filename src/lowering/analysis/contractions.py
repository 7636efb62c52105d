"""Recognising a contraction: a sum of products, such as a convolution or a matrix product.

`product_in` is the one matcher. The rest asks what the operands of its product are, and so which
instructions can take them. Schedule rules, primitives and emitters all ask here, so they agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dots import DOT_TYPES, I16, SMALL_WEIGHT
from nnopt.dialects.dtypes import I32, NAMES

OperandLoads = tuple[loop.LoadOp, loop.LoadOp]


def product_in(reduction: loop.ReduceOp) -> loop.ComputeOp | None:
    """Returns the multiplication whose results a reduction sums, if it is a contraction."""
    term = reduction.term.owner
    if not isinstance(term, loop.ComputeOp) or term.parent_op() is not reduction:
        return None
    return term if (reduction.function.data, term.function.data) == ("add", "mul") else None


def operands_of(reduction: loop.ReduceOp) -> list[SSAValue]:
    """Returns the two operands of a contraction, or nothing for another reduction."""
    return [] if (product := product_in(reduction)) is None else list(product.args)


def sole_contraction(nest: loop.LoopOp) -> loop.ReduceOp | None:
    """Returns the contraction in a loop nest that holds no other loop and no scratch memory."""
    match [op for op in nest.body.walk() if isinstance(op, loop.LoopOp | loop.AllocOp)]:
        case [loop.ReduceOp() as reduction] if product_in(reduction):
            return reduction
    return None


def fused_product(reduction: loop.ReduceOp) -> loop.ComputeOp | None:
    """Returns the product of a float contraction, which every target computes with an FMA."""
    return product_in(reduction) if loop.dtype_of(reduction.result).kind == "f" else None


def operand_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches operands that are loads, or loads of small integers that are widened to i32."""
    sources = (x.owner for x in map(_unwidened, operands_of(reduction)))
    loads = [op for op in sources if isinstance(op, loop.LoadOp) and not op.lookups]
    inside = [load for load in loads if load.parent_op() is reduction]
    return (inside[0], inside[1]) if len(inside) == 2 else None


def decoded_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches a load times a weight that is decoded from narrow values, and returns both loads.

    Of the weight's loads, the narrow one moves with every axis that any does; scales do not.
    """
    if (product := fused_product(reduction)) is None:
        return None
    loads = [op for op in reduction.body.block.ops if isinstance(op, loop.LoadOp)]
    a, weight = (x.owner for x in product.args)
    if not isinstance(a, loop.LoadOp) or a not in loads or any(x.lookups for x in loads):
        return None
    if not a.result.has_one_use() or isinstance(weight, loop.LoadOp):
        return None
    others = [load for load in loads if load is not a]
    moving = index.variables(*(load.offset for load in others))
    narrow = (x for x in others if loop.dtype_of(x.result).itemsize <= 2)
    return next(((a, x) for x in narrow if index.variables(x.offset) == moving), None)


def decodes_slowly(reduction: loop.ReduceOp, machine: loop.Machine) -> bool:
    """Whether weights take several instructions to decode. One would hide among a tile's own."""
    stored = _uncast(operands_of(reduction)[1])
    quick = ("bf16", "f16") if machine.converts_f16 else ("bf16",)
    is_quick = isinstance(stored.owner, loop.LoadOp) and NAMES[loop.dtype_of(stored)] in quick
    return not is_quick and operand_loads(reduction) is None


def integer_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches operands that are loads of small integers, summed in i32."""
    loads = operand_loads(reduction) if loop.dtype_of(reduction.result) == I32 else None
    small = loads and all(loop.dtype_of(load.result) in DOT_TYPES for load in loads)
    return loads if small else None


def field_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches bytes times a weight that is made of `bit_fields`, summed in i32.

    Each shift is the same along the last axis, so it can be applied to a whole word at once.
    """
    operands = [_unwidened(x) for x in operands_of(reduction)]
    if not operands or not reduction.names or not (fields := bit_fields(operands[1])):
        return None
    if not isinstance(a := operands[0].owner, loop.LoadOp):
        return None
    loads = a, *(field.load for field in fields)
    is_plain = all(x.parent_op() is reduction and not x.lookups for x in loads)
    is_even = all(
        isinstance(shift := _uncast(field.shift).owner, loop.IndexOp)
        and index.variables(shift.value.data) <= {*reduction.names[:-1]}
        for field in fields
    )
    are_bytes = all(loop.dtype_of(x).itemsize == 1 for x in operands)
    return (a, fields[0].load) if is_plain and is_even and are_bytes else None


@dataclass(frozen=True)
class BitField:
    """`((load >> shift) & mask) << place`"""

    load: loop.LoadOp
    shift: SSAValue
    mask: SSAValue
    place: SSAValue | None = None


def bit_fields(value: SSAValue) -> list[BitField]:
    """Matches a field, or the `or` of two, perhaps widened and of at most `SMALL_WEIGHT`."""
    value = _unwidened(value)
    fields, largest = [], 0
    for part in _arguments(value, "or") or [value]:
        masked, place = _arguments(part, "shl") or (part, None)
        shifted, mask = _arguments(masked, "and") or (masked, masked)
        stored, shift = _arguments(shifted, "shr") or (None, None)
        ones, up = _literal(mask), 0 if place is None else _literal(place)
        if shift is None or stored is None or not isinstance(stored.owner, loop.LoadOp):
            return []
        if ones is None or up is None or not (ones >= 0 and 0 <= up < 8):
            return []
        fields.append(BitField(stored.owner, shift, mask, place))
        largest |= ones << up
    return fields if largest <= SMALL_WEIGHT else []


def _literal(value: SSAValue) -> int | None:
    is_integer = loop.dtype_of(value).kind in "iu"
    op = value.owner
    return int(op.value.data) if is_integer and isinstance(op, loop.LiteralOp) else None


@dataclass(frozen=True)
class CrossedProduct:
    """`(a + gate * partners[0]) * (b + gate * partners[1])` in i16, as in `nn.crossed_matmul`."""

    loads: OperandLoads
    partners: OperandLoads
    gate: index.Index


def crossed_product(reduction: loop.ReduceOp) -> CrossedProduct | None:
    """The gate must be 0 or 1, and the same along the sum's last axis."""
    found: list[tuple[loop.LoadOp, loop.LoadOp, index.Index]] = []
    for operand in operands_of(reduction):
        own, gated = _arguments(_unwidened(operand), "add") or (operand, operand)
        partner, gate = _arguments(gated, "mul") or (operand, operand)
        match own.owner, partner.owner, _uncast(gate).owner:
            case loop.LoadOp() as x, loop.LoadOp() as y, loop.IndexOp() as position:
                is_plain = all(z.parent_op() is reduction and not z.lookups for z in (x, y))
                if is_plain and loop.dtype_of(own) == I16 and loop.dtype_of(operand) == I32:
                    found.append((x, y, position.value.data))
    if len(found) != 2 or found[0][2] != found[1][2]:
        return None
    (a, a_partner, gate_index), (b, b_partner, _) = found
    extents = {axis.name: axis.extent for axis in reduction.axes.data[:-1]}
    if not index.variables(gate_index) <= extents.keys():
        return None
    reach = index.bounds(gate_index, extents)
    is_flag = reach.low >= 0 and reach.high <= 1
    return CrossedProduct((a, b), (a_partner, b_partner), gate_index) if is_flag else None


def _arguments(value: SSAValue, function: str) -> Sequence[SSAValue]:
    op = value.owner
    return op.args if isinstance(op, loop.ComputeOp) and op.function.data == function else ()


def dot_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches a contraction whose last axis a CPU's dot-product instruction can sum."""
    loads, axes = integer_loads(reduction) or field_loads(reduction), reduction.axes.data
    if loads is None and (crossed := crossed_product(reduction)):
        unrolled = {axis.name for axis in axes if axis.kind == loop.AxisKind.UNROLL}
        in_pairs = (reads_words(x, axes[-1].name, 2) for x in (*crossed.loads, *crossed.partners))
        fits = index.variables(crossed.gate) <= unrolled and axes[-1].extent == 2 and all(in_pairs)
        return crossed.loads if fits else None
    if loads is None or not axes or (depth := axes[-1].extent) not in (1, 2, 4):
        return None
    assert isinstance(depth, int)
    read = *loads, *(field.load for field in bit_fields(operands_of(reduction)[1]))
    whole = depth == 1 or all(reads_words(load, axes[-1].name, depth) for load in read)
    return loads if whole else None


def byte_loads(reduction: loop.ReduceOp) -> OperandLoads | None:
    """Matches a contraction of bytes whose last axis is a `dot` of four, as a GPU's `dp4a` is."""
    loads, axes = integer_loads(reduction), reduction.axes.data
    if loads is None or not axes or not axes[-1].is_dot or axes[-1].extent != 4:
        return None
    return loads if all(loop.dtype_of(x.result).itemsize == 1 for x in loads) else None


def narrow_operands(operands: Sequence[SSAValue]) -> list[SSAValue]:
    """Returns what the operands were widened from, if both are f16 or both are bytes."""
    narrow = [_uncast(x) for x in operands]
    kinds = {(loop.dtype_of(x).name, loop.dtype_of(operands[0]).name) for x in narrow}
    widens = kinds == {("float16", "float32")} or kinds <= {("int8", "int32"), ("uint8", "int32")}
    return narrow if widens else []


def reads_words(access: loop.AccessOp, name: str, depth: int) -> bool:
    """Whether an axis of `depth` steps goes through one whole word of the buffer's rows."""
    if not access.at.data or access.lookups:
        return False
    *outer, last = access.at.data
    if last.index is None or last.padded or name in index.variables(*(p.index or 0 for p in outer)):
        return False
    start, length = last.index - index.variable(name), loop.buffer_type(access.buffer).shape[-1]
    return name not in index.variables(start) and start % depth == 0 and length % depth == 0


def fills_word(store: loop.StoreOp, name: str, count: int) -> bool:
    """Whether the small integers that an axis of `count` steps stores make up one word."""
    dtype = loop.dtype_of(store.value)
    return dtype in DOT_TYPES and count in (2, 4) and reads_words(store, name, count)


def _unwidened(value: SSAValue) -> SSAValue:
    source = _uncast(value)
    widens = loop.dtype_of(value) == I32 and loop.dtype_of(source) in DOT_TYPES
    return source if widens else value


def _uncast(value: SSAValue) -> SSAValue:
    op = value.owner
    return op.args[0] if isinstance(op, loop.ComputeOp) and op.function.data == "cast" else value
