"""Recognising the loops that a `Microkernel` can run, and the copies that widen its inputs."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dots import DOT_TYPES, WORD
from nnopt.dialects.dtypes import NAMES
from nnopt.dialects.index import Index
from nnopt.dialects.microkernels import PAIR_BIAS, SCALE_BITS, STEP, Form, Microkernel
from nnopt.lowering.analysis.contractions import operands_of

MIXED_PAIR = f"add(sub(shl(i16(i8), {SCALE_BITS}), i16(i8)), {PAIR_BIAS})"
"""This spells a scaled microkernel's second factor. It loads the later byte of a pair first."""

_SCALED_INPUT = f"i32(choose(i16(i8), {MIXED_PAIR}))"
_PLAIN_INPUTS = [f"i32({NAMES[dtype]})" for dtype in DOT_TYPES]
_FORMS = {
    "i32(i8)": Form.PLAIN,
    "i32(choose(i16, i16(i8(i16))))": Form.SCALED,
    "i32(i16)": Form.BATCHED,
}
"""The weights' formula tells the forms apart."""


@dataclass(frozen=True)
class Formula:
    """How a value is computed. A load is spelled as its type, and a cast as a call of one."""

    text: str
    loads: tuple[loop.LoadOp, ...] = ()
    choices: tuple[Index, ...] = ()

    @staticmethod
    def of(value: SSAValue, depth: int = 6) -> Formula:
        op, dtype = value.owner, NAMES[loop.dtype_of(value)]
        if isinstance(op, loop.LoadOp) and not op.lookups:
            return Formula(dtype, (op,))
        if isinstance(op, loop.LiteralOp):
            return Formula(str(op.value.data))
        if depth == 0 or not isinstance(op, loop.ComputeOp | loop.ChooseOp):
            return Formula("?")
        parts = [Formula.of(x, depth - 1) for x in op.operands]
        name = op.function.data if isinstance(op, loop.ComputeOp) else "choose"
        own = (op.position.data,) if isinstance(op, loop.ChooseOp) else ()
        return Formula(
            f"{dtype if name == 'cast' else name}({', '.join(x.text for x in parts)})",
            tuple(load for x in parts for load in x.loads),
            own + tuple(choice for x in parts for choice in x.choices),
        )


@dataclass(frozen=True)
class MicrokernelCall:
    kernel: Microkernel
    operands: tuple[loop.AccessOp, ...]
    """These access the inputs, the weights and the sums."""
    axes: tuple[str, ...]
    """With these at 0, each access is at the start of its operand."""


def microkernel_call(nest: loop.ForOp) -> MicrokernelCall | None:
    """Matches a loop that is marked `microkernel` and does just what a `Microkernel` does."""
    if [axis.kind for axis in nest.axes.data[:1]] != [loop.AxisKind.MICROKERNEL]:
        return None
    match list(nest.body.block.ops):
        case [loop.ReduceOp() as total, loop.StoreOp() as store] if store.value is total.result:
            factors, axes = operands_of(total), (*nest.axes.data, *total.axes.data)
        case _:
            return None
    extents = [axis.extent for axis in axes[1:] if isinstance(axis.extent, int) and axis.extent > 0]
    if not factors or (len(nest.names), len(axes), len(extents)) != (3, 5, 4):
        return None
    (x, w), (columns, rows, steps, depth) = map(Formula.of, factors), extents
    form = _FORMS.get(w.text)
    inputs = [_SCALED_INPUT, "i32(i16)"] if form == Form.SCALED else _PLAIN_INPUTS
    if form is None or x.text not in inputs or depth != STEP:
        return None
    kernel = Microkernel(rows, columns, steps, loop.dtype_of(x.loads[0].result), form)
    names = tuple(axis.name for axis in axes)
    panel, column, row, step, byte = map(index.variable, names)
    if not kernel.fits or not {*x.choices, *w.choices} <= {byte % 2} or len({*w.loads}) > 1:
        return None

    bytes_read = [2 * (byte // 2) + n for n in (0, 1, 0)] if len(x.loads) > 1 else [byte]
    places = (kernel.input_offset(panel, row, step, n) for n in bytes_read)
    wanted: list[list[tuple[loop.AccessOp, Index]]] = [
        [*zip(x.loads, places, strict=True)],
        [(w.loads[0], kernel.weight_offset(panel, step, column, byte))],
        [(store, (panel * columns + column) * rows + row)],
    ]
    ones = {axis.name: 0 for axis in axes if axis.extent == 1}
    for number, accesses in enumerate(wanted):
        starts = {
            (op.buffer, index.substitute(op.offset - at, {**ones, str(byte): n}))
            for op, at in accesses
            for n in range(STEP)
        }
        (buffer, start), *others = starts
        if others or index.variables(start) & {*names} or any(op.is_padded for op, _ in accesses):
            return None
        needs_alignment = number > 0 or kernel.is_widened  # Only `ldr` does without.
        if needs_alignment and start * loop.buffer_type(buffer).dtype.itemsize % WORD != 0:
            return None
    operands = tuple(accesses[0][0] for accesses in wanted)
    is_apart = all(op.buffer is not store.buffer for op in operands[:2])
    return MicrokernelCall(kernel, operands, names) if is_apart else None
