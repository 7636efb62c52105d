"""Giving integer convolutions and matrix products the operands that a dot instruction takes.

The input changes its type where it is made, in the epilogue of the kernel before, so the inner
loop of the product only loads and multiplies. The results stay the same on every processor.
"""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import dots, index, nn
from nnopt.dialects.dots import I16, Dot
from nnopt.dialects.dtypes import I32, U8, DType
from nnopt.dialects.nn.builder import Tensor, build, constant, located, rebuild
from nnopt.dialects.nn.decompositions.integer_products import (
    SIGN_BIT,
    corrected_bias,
    integer_matmul,
    other_signedness,
)
from nnopt.dialects.nn.known_values import constant_value
from nnopt.errors import UsageError
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.block_products import (
    MovedTables,
    compare_magnitudes_as_integers,
    multiply_blocks,
)
from nnopt.transforms.canonicalize import cse
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.insertion import building_after, building_before
from nnopt.transforms.integer.matching import Layer
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, apply_rewrites


@dataclass(frozen=True)
class FamilyPass(GraphPass, ABC):
    """A graph pass that goes by the processor's dot instructions."""

    family: str | None = None
    """This names the dot instructions. By default the pipeline fills in the target's."""

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        return replace(self, family=machine.dot) if self.family is None and machine.dot else self

    def instructions(self) -> tuple[Dot, ...]:
        if self.family is not None and self.family not in dots.FAMILIES:
            raise UsageError(f"the families of '{self.name}' are {', '.join(dots.FAMILIES)}")
        return dots.vector_dots_of(self.family or "")


@dataclass(frozen=True)
class DotOperandsPass(FamilyPass):
    """Give integer contractions the types and channel counts that dot instructions take."""

    name = "dot-operands"
    suits_export = False  # `restore-pairs` cannot see through its conversions.

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        if self.family is None and isinstance(machine, Machine) and machine.lanes(I32) == 1:
            return replace(self, family=machine.dot or dots.SCALAR)
        return super().for_machine(machine)

    def transform(self, graph: nn.Graph) -> None:
        if self.family is None:
            return
        if any(isinstance(op, nn.PackedMatmulOp) for op in graph.block.walk()):
            products = multiply_blocks(self.instructions(), tables := MovedTables())
            apply_rewrites(graph, [compare_magnitudes_as_integers, products], repeat=False)
            apply_rewrites(graph, [Rewrite(tables.follow, (nn.GatherOp,))], repeat=False)
            cse(graph)  # Products of one input share its sums.
        sweep = _DotSweep(self.instructions())
        rewrite = Rewrite(sweep.adapt, (nn.ConvOp, nn.MatmulOp), keeps_sources=True)
        apply_rewrites(graph, [rewrite], repeat=False)
        for original, converted in sweep.converted.items():
            _share(original[0], converted)


@dataclass
class _DotSweep:
    options: tuple[Dot, ...]
    converted: dict[tuple[SSAValue, DType], Tensor] = field(default_factory=dict)

    def adapt(self, op: Layer) -> Tensor | None:
        if not op.widening.data or op.type.dtype != I32 or (dot := self._choose(op)) is None:
            return None
        x, w, *bias = map(Tensor, op.operands)
        depth = w.shape[1] if isinstance(op, nn.ConvOp) else w.shape[-2]
        missing = -depth % dot.depth
        if x.dtype == dot.input and missing == 0:
            return None
        flips = x.dtype != dot.input and dot.input != I16
        shift = 0 if not flips else SIGN_BIT if dot.input == U8 else -SIGN_BIT
        with located(op.location):
            if missing == 0:
                x = self._convert(x, dot.input, op)
            else:  # A kernel of its own pads it, and can convert it as well.
                x = _as_type(_extended_input(x, missing), dot.input)
            if isinstance(op, nn.MatmulOp):
                return integer_matmul(x, shift, _extended(w, -2, missing), None, *bias)
            bias = corrected_bias(next(iter(bias), None), shift, w, range(1, w.rank))
            return rebuild(op, x, _extended(w, 1, missing), *bias, fill=op.fill.data + shift)

    def _choose(self, op: Layer) -> Dot | None:
        x, w = Tensor(op.input), Tensor(op.weights)
        known = constant_value(op.weights)
        for dot in self.options:
            fits = dot.input == I16 or (x.dtype != I16 and w.dtype == dot.weights)
            if fits and dot.is_exact_for([] if known is None else [known]) and _sums_runs(op, dot):
                same = (other for other in self.options if other.takes(x.dtype, w.dtype))
                return next((other for other in same if other.name == dot.name), dot)
        return None

    def _convert(self, x: Tensor, dtype: DType, reader: Layer) -> Tensor:
        """The new ops go just after the tensor's own, for they will be part of its kernel."""
        if x.dtype == dtype:
            return x
        if (x.value, dtype) not in self.converted:
            maker = x.value.owner if isinstance(x.value.owner, nn.TensorOp) else None
            with building_after(x.value), located((maker or reader).location):
                self.converted[x.value, dtype] = _as_type(x, dtype)
        return self.converted[x.value, dtype]


def _sums_runs(op: Layer, dot: Dot) -> bool:
    """Tell whether the sum runs over adjacent elements, in whole words once zeros are added."""
    if isinstance(op, nn.MatmulOp):
        return True
    depth = nn.type_of(op.weights).shape[1]
    return op.channels_last.data and (op.groups.data == 1 or depth % dot.depth == 0)


def _as_type(x: Tensor, dtype: DType) -> Tensor:
    """Convert a tensor. Values shift between signed and unsigned bytes, and stay for i16."""
    return x.cast(dtype) if x.dtype == dtype or I16 in (x.dtype, dtype) else other_signedness(x)


def _extended(x: Tensor, axis: int, count: index.Index) -> Tensor:
    """Append zeros to an axis."""
    if count == 0:
        return x
    ends = nn.replaced((0,) * x.rank, x.axis(axis), count)
    if isinstance(op := x.value.owner, nn.ConstantOp) and isinstance(count, int):
        margins = [(0, index.static_size(end)) for end in ends]
        return constant(np.pad(op.value.data.array, margins), name=op.value.data.name)
    return build(nn.PadOp, x, pads=(*(0,) * x.rank, *ends))


def _extended_input(x: Tensor, count: index.Index) -> Tensor:
    """Extend the last axis. The new cells meet weights of zero, so they may hold anything.

    An image that is padded in memory already, as a network's input is, gets them in the same copy.
    """
    turn = producer(x.value, nn.TransposeOp)
    pad = producer(turn.input if turn else x.value, nn.PadOp)
    if pad is None:
        return _extended(x, -1, count)
    end = x.rank + (turn.order.data[-1] if turn else x.rank - 1)
    pads = nn.replaced(pad.pads.data, end, pad.pads.data[end] + count)
    longer = rebuild(pad, Tensor(pad.input), pads=pads)
    return rebuild(turn, longer) if turn else longer


def _share(original: SSAValue, converted: Tensor) -> None:
    """Let elementwise readers convert back, so that the tensor is stored in one form only.

    A residual is read so. Any other reader needs the original in memory anyway.
    """
    if not isinstance(original.owner, nn.ElementwiseOp):
        return
    steps = set()
    value = converted.value
    while value is not original and isinstance(value.owner, nn.ElementwiseOp):
        steps.add(value.owner)
        value = value.owner.operands[0]
    others = [use for use in original.uses if use.operation not in steps]
    if not all(isinstance(use.operation, nn.ElementwiseOp) for use in others):
        return
    for use in others:
        with building_before(use.operation), located(use.operation.location):
            use.operation.operands[use.index] = _as_type(converted, Tensor(original).dtype).value
