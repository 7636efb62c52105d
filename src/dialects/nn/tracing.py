"""Running op definitions to get their formulas, alone or composed across a fused group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from nnopt.dialects.debug_info.provenance import describe
from nnopt.dialects.dtypes import WIDER
from nnopt.dialects.formula import Checked, Literal, Padding, Read, Scalar, Source, Write
from nnopt.dialects.index import Index
from nnopt.dialects.nn.base import TensorOp, type_of
from nnopt.dialects.nn.sources import ConstantOp
from nnopt.errors import ModelError

Positions = tuple[Index | Checked, ...]


class _Memo(Source):
    """Asking twice for one element gives one node, so shared values are computed once."""

    def __init__(self, value: SSAValue, make: Callable[[Read], Scalar]) -> None:
        self.dtype, self.shape = type_of(value).dtype, type_of(value).shape
        self._value, self._make = value, make
        self._elements: dict[tuple[Positions, Padding | None], Scalar] = {}

    def read(self, at: Sequence[Index | Checked], padding: Padding | None = None) -> Scalar:
        key = (tuple(at), padding)
        if key not in self._elements:
            self._elements[key] = self._make(Read(self.dtype, self._value, self.shape, *key))
        return self._elements[key]


def immediate(value: SSAValue) -> Literal | None:
    """The literal that stands for a constant with a single element."""
    op = value.owner
    if isinstance(op, ConstantOp) and op.type.size == 1 and op.type.dtype not in WIDER:
        return Literal(op.type.dtype, op.value.data.array.item())
    return None


def stored(value: SSAValue) -> Source:
    """An operand that lies in memory."""
    literal = immediate(value)
    return _Memo(
        value, lambda read: read if literal is None or read.plain_indices is None else literal
    )


def trace(members: Sequence[TensorOp]) -> list[Write]:
    """The writes of the last member, with the formulas of the others put in place of reads."""
    sources: dict[SSAValue, Source] = {}

    def inlined(op: TensorOp, operands: list[Source]) -> Source:
        def element(read: Read) -> Scalar:
            if read.plain_indices is None or not op.has_element_formula():
                raise ModelError(f"{describe(op)} cannot be fused into the op that reads it")
            return op.element(read.plain_indices, operands)

        return _Memo(op.result, element)

    operands: list[Source] = []
    for member in members:
        for operand in member.operands:
            if operand not in sources:
                sources[operand] = stored(operand)
        operands = [sources[operand] for operand in member.operands]
        sources[member.result] = inlined(member, operands)
    # A convolution's loops keep their telling names when an epilogue follows it.
    last = members[-1]
    named = (op for op in members if type(op).axis_names is not TensorOp.axis_names)
    namer = next((op for op in named if op.type.shape == last.type.shape), last)
    return last.writes(operands, namer.axis_names())
