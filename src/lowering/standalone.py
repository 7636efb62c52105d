"""Making each kernel the unit of compilation: one that stands alone, under a key of its own.

A kernel's dynamic sizes become its arguments. Layers at different scales of an image, or in
different models, then have equal kernels, whose code is generated once.
"""

from __future__ import annotations

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import cache
from itertools import chain

from xdsl.ir import Attribute, Data, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.index import Atom, Index
from nnopt.dialects.parameters import Real
from nnopt.lowering.memory_plan import allocations, planned_size


@dataclass(frozen=True)
class StandaloneKernel:
    op: loop.KernelOp
    """Its only symbols are those that `parameters` names."""
    sizes: tuple[Index, ...]
    """A caller passes these for the parameters. They are in terms of the program's symbols."""
    key: str
    """Two kernels with one key have the same code."""
    may_fault: bool
    scratch_size: Index

    @property
    def parameters(self) -> list[str]:
        return [*map(_parameter, range(len(self.sizes)))]

    @staticmethod
    def of(kernel: loop.KernelOp) -> StandaloneKernel:
        """The kernel itself stays as it is."""
        ops = list(kernel.walk())
        checks = any(isinstance(op, loop.CheckOp) for op in ops)
        allocs = [op for op in ops if isinstance(op, loop.AllocOp)]
        buffers = [*kernel.args, *(alloc.result for alloc in allocs)]
        shapes = (size for buffer in buffers for size in loop.buffer_type(buffer).shape)
        indices = (x for op in ops if isinstance(op, loop.IndexedOp) for x in op.indices)
        sizes: tuple[Index, ...] = ()
        if any(map(index.symbols, chain(shapes, indices))):
            sizes = _abstract_sizes(kernel := kernel.clone())
        return StandaloneKernel(kernel, sizes, _digest(kernel), checks, planned_size(allocs))


def _parameter(number: int) -> str:
    return f"size{number}"


def _abstract_sizes(kernel: loop.KernelOp) -> tuple[Index, ...]:
    """Puts a symbol in the place of each largest atom that depends on symbols alone."""
    parameters: dict[Atom, Index] = {}

    def parameter(atom: Atom) -> Index | None:
        if atom.variables:
            return None
        span = index.bounds(index.of_atom(atom))
        if span.low < 0 or span.high < math.inf:  # A symbol would have other bounds.
            return None
        return parameters.setdefault(atom, index.symbol(_parameter(len(parameters))))

    @cache
    def abstracted(size: Index) -> Index:
        return index.replace_atoms(size, parameter) if index.symbols(size) else size

    for buffer in [*kernel.args, *(alloc.result for alloc in allocations(kernel))]:
        if index.symbols(*(kind := loop.buffer_type(buffer)).shape):
            shape = [*map(abstracted, kind.shape)]
            Rewriter.replace_value_with_new_type(buffer, kind.of(kind.dtype, shape))
    for op in kernel.walk():
        if isinstance(op, loop.IndexedOp):
            op.map_indices(abstracted)
    return tuple(map(index.of_atom, parameters))


def _digest(kernel: loop.KernelOp) -> str:
    """Covers all that the kernel's body says, but not its name or its schedule's history."""
    numbers: dict[SSAValue, int] = {}
    words: list[object] = []
    for op in kernel.walk():
        if op is not kernel:
            words += [op.name, *[numbers[operand] for operand in op.operands]]
            words += [(name, _text(value)) for name, value in sorted(op.properties.items())]
        blocks = [region.block for region in op.regions]
        words += [len(block.ops) for block in blocks]
        for value in (*op.results, *(arg for block in blocks for arg in block.args)):
            numbers[value] = len(numbers)
            words.append(_text(value.type))
    return hashlib.sha256(repr(words).encode()).hexdigest()


def _text(attribute: Attribute) -> str:
    if isinstance(attribute, Real) and isinstance(attribute.data, float):
        return repr(struct.pack("d", attribute.data))  # As text, all NaNs look alike.
    if isinstance(attribute, loop.PositionsAttr):  # The commonest, and slow in `repr`.
        return repr([(position.index, position.padded) for position in attribute.data])
    if isinstance(attribute, Data):
        return repr(attribute.data)
    return _SCALAR_NAMES.get(attribute) or str(attribute)


_SCALAR_NAMES: dict[Attribute, str] = {
    kind: dtype.name for dtype, kind in loop.SCALAR_TYPES.items()
}
