"""One `loop.kernel` for each op or fused group.

Layers that differ only in their weights share a kernel, which is found before any loop is built.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi import moved_first
from nnopt.dialects import formula, loop, nn
from nnopt.dialects.loop.accesses import split_lookups
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.nn.fused import inputs_of
from nnopt.dialects.nn.tracing import immediate, trace
from nnopt.dialects.nn.winograd_guard import is_fallback
from nnopt.lowering.kernel_names import group_stem, unique_name


def buffer_for(tensor: SSAValue, first_axis: int = 0) -> loop.BufferType:
    kind = nn.type_of(tensor)
    if first_axis:
        return loop.BufferType.of(kind.dtype, moved_first(kind.shape, first_axis))
    return loop.BufferType(kind.data)


@dataclass(frozen=True)
class _SharedKernel:
    kernel: loop.KernelOp
    reads: tuple[int, ...]
    """Which of the group's inputs it takes. One-element constants are compiled in."""


class KernelLibrary:
    def __init__(self, first_axes: Mapping[SSAValue, int]) -> None:
        """The tensors in `first_axes` lie in memory with another axis than their first in front."""
        self._first_axes = first_axes
        self._shared: dict[Hashable, _SharedKernel] = {}
        self._names: set[str] = set()

    @property
    def kernels(self) -> list[loop.KernelOp]:
        return [shared.kernel for shared in self._shared.values()]

    def find(
        self, members: Sequence[nn.TensorOp], in_place: bool = False
    ) -> tuple[str, list[SSAValue]]:
        """Returns the name of the kernel that computes a group, and the tensors that it reads.

        A kernel that works `in_place` finds its tied operand in the result's memory.
        """
        stem, inputs = group_stem(members), inputs_of(members)
        axes = tuple(self._first_axes.get(x, 0) for x in (*inputs, members[-1].result))
        key = stem, in_place, axes, _structure(members, inputs)
        if key not in self._shared:
            self._names.add(name := unique_name(stem, self._names))
            shared = self._shared[key] = _build_kernel(name, members, inputs, in_place)
            for buffer, position in zip(shared.kernel.args, (*shared.reads, -1), strict=True):
                if axes[position]:
                    _move_first(buffer, axes[position])
        shared = self._shared[key]
        return shared.kernel.sym_name.data, [inputs[position] for position in shared.reads]


def _move_first(buffer: SSAValue, axis: int) -> None:
    for access in [use.operation for use in buffer.uses]:
        assert isinstance(access, loop.AccessOp)
        positions, moved = split_lookups(moved_first(access.places, axis))
        access.at = positions
        access.operands = [*access.operands[: len(access.operands) - len(moved)], *moved]
    kind = loop.buffer_type(buffer)
    Rewriter.replace_value_with_new_type(buffer, kind.of(kind.dtype, moved_first(kind.shape, axis)))


def _structure(members: Sequence[nn.TensorOp], inputs: Sequence[SSAValue]) -> Hashable:
    """Equal for two groups exactly when one kernel, with one schedule, serves both."""

    def describe(value: SSAValue) -> Hashable:
        literal = immediate(value)
        return value.type, isinstance(value.owner, nn.ConstantOp), literal and repr(literal.value)

    number = {value: n for n, value in enumerate([*inputs, *(op.result for op in members)])}
    wiring = [(op.name, _parameters(op), *(number[x] for x in op.operands)) for op in members]
    return (*map(describe, inputs), *wiring)


def _parameters(op: nn.TensorOp) -> str:
    """A `scale` only says what results mean, and a `fill` does nothing where nothing is padded."""
    if isinstance(op, nn.QuantizedOp):
        idle = "scale"
    elif isinstance(op, nn.ConvOp) and op.widening.data and all(x == 0 for x in op.pads.data):
        idle = "fill"
    else:
        return op.parameters_text()
    return repr(sorted(item for item in op.parameters.items() if item[0] != idle))


def _build_kernel(
    name: str, members: Sequence[nn.TensorOp], inputs: Sequence[SSAValue], in_place: bool
) -> _SharedKernel:
    writes = [write for write in trace(members)[in_place:] if 0 not in write.axes.values()]
    nodes = (node for write in writes for node in formula.nodes(*write.roots))
    read = {node.tensor for node in nodes if isinstance(node, formula.Read)}
    tensors = [tensor for tensor in inputs if tensor in read]
    body = Block(arg_types=map(buffer_for, [*tensors, members[-1].result]))
    for tensor, arg in zip(tensors, body.args, strict=False):
        arg.name_hint = "w" if isinstance(tensor.owner, nn.ConstantOp) else "x"
    body.args[-1].name_hint = "out"
    writer = FormulaWriter(body, dict(zip([*tensors, members[-1].result], body.args, strict=True)))
    for write in writes:
        writer.write(write, body.args[-1])
    kernel = loop.KernelOp.of(name, body)
    kernel.cold = UnitAttr() if is_fallback(members[-1]) else None
    return _SharedKernel(kernel, tuple(map(inputs.index, tensors)))
