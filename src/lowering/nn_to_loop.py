"""From `nn` to `loop`: one kernel for each op or fused group, and a program that calls them.

Layers that differ only in their weights share a kernel, which is found before any loop is built.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import formula, loop, nn, provenance
from nnopt.dialects.index import Index
from nnopt.dialects.nn.fused import inputs_of
from nnopt.dialects.nn.tracing import immediate, trace
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.formula_writer import FormulaWriter


@dataclass(frozen=True)
class NnToLoopPass(StagePass):
    """Make a kernel of each op or group, sharing equal ones, and a program that calls them."""

    name = "nn-to-loop"
    stage: ClassVar[Stage] = Stage.NN
    converts: ClassVar[bool] = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = nn.Graph.of(op)
        graph.remove_unused()
        _copy_borrowed_outputs(graph)
        PatternRewriteWalker(LowerGraph(), apply_recursively=False).rewrite_module(op)


class LowerGraph(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, function: func.FuncOp, rewriter: PatternRewriter, /) -> None:
        builder = _ProgramBuilder(nn.Graph(function))
        program = builder.build()
        rewriter.replace(
            function, [*(shared.kernel for shared in builder.kernels.values()), program]
        )


def _behind_reshapes(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, nn.ReshapeOp):
        value = value.owner.input
    return value


def _copy_borrowed_outputs(graph: nn.Graph) -> None:
    """Each output needs a kernel of its own that writes it, even one that is only an input."""
    written: set[SSAValue] = set()
    for position, output in enumerate(graph.terminator.operands):
        source = _behind_reshapes(output)
        if source in written or isinstance(source.owner, Block | nn.ConstantOp):
            copy = nn.BroadcastOp.of(output, shape=nn.type_of(output).shape)
            Rewriter.insert_op(copy, InsertPoint.before(graph.terminator))
            graph.terminator.operands[position] = copy.result
        written.add(source)


def _buffer_for(tensor: SSAValue) -> loop.BufferType:
    return loop.BufferType(nn.type_of(tensor).data)


@dataclass(frozen=True)
class _SharedKernel:
    kernel: loop.KernelOp
    reads: tuple[int, ...]
    """Which of the group's inputs it takes. One-element constants are compiled in."""


class _ProgramBuilder:
    def __init__(self, graph: nn.Graph) -> None:
        self.graph = graph
        self.kernels: dict[Hashable, _SharedKernel] = {}
        self._names: Counter[str] = Counter()
        inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
        self._block = Block(arg_types=map(_buffer_for, inputs + outputs))
        self._buffers: dict[SSAValue, SSAValue] = {}
        for tensor, arg in zip(inputs, self._block.args, strict=False):
            self._buffers[tensor], arg.name_hint = arg, tensor.name_hint
        self._outputs = dict(
            zip(map(_behind_reshapes, outputs), self._block.args[len(inputs) :], strict=True)
        )

    def build(self) -> loop.ProgramOp:
        self._add_conditions()
        for op in self.graph.block.ops:
            if isinstance(op, nn.ReshapeOp):
                view = loop.ViewOp.of(self._buffer(op.input), _buffer_for(op.result))
                view.location = op.location
                self._buffers[op.result] = self._add(view)
            elif isinstance(op, nn.FusedOp):
                self._call(op.members, op.result)
            elif isinstance(op, nn.TensorOp) and not isinstance(op, nn.ConstantOp):
                self._call([op], op.result)
        return loop.ProgramOp.of(list(self.graph.inputs), list(self.graph.outputs), self._block)

    def _add_conditions(self) -> None:
        messages: dict[Index, str] = {}
        for op in self.graph.tensor_ops():
            for condition in op.conditions():
                messages.setdefault(
                    condition.zero, f"{provenance.describe(op)}: {condition.message}"
                )
        self._block.add_ops(loop.RequireOp.of(zero, text) for zero, text in messages.items())

    def _add(self, op: Operation) -> SSAValue:
        self._block.add_op(op)
        return op.results[0]

    def _buffer(self, tensor: SSAValue) -> SSAValue:
        if tensor not in self._buffers:
            assert isinstance(tensor.owner, nn.ConstantOp)
            self._buffers[tensor] = self._add(loop.ConstantOp.of(tensor.owner.value.data))
        return self._buffers[tensor]

    def _call(self, members: Sequence[nn.TensorOp], result: SSAValue) -> None:
        wanted, output = _buffer_for(result), self._outputs.get(result)
        if output is not None and output.type == wanted:
            self._buffers[result] = output
        else:
            place = loop.AllocOp.of(wanted) if output is None else loop.ViewOp.of(output, wanted)
            self._buffers[result] = self._add(place)
        if wanted.size == 0:
            return
        inputs = inputs_of(members)
        key = _structure(members, inputs)
        if key not in self.kernels:
            self.kernels[key] = _build_kernel(self._name(members), members, inputs)
        shared = self.kernels[key]
        args = [*(self._buffer(inputs[i]) for i in shared.reads), self._buffers[result]]
        ops = [
            {"op": op.name.removeprefix("nn."), "sources": provenance.sources(op), **op.parameters}
            for op in members
        ]
        self._block.add_op(loop.CallOp.of(shared.kernel.sym_name.data, args, ops))

    def _name(self, members: Sequence[nn.TensorOp]) -> str:
        kinds = list(dict.fromkeys(op.name.removeprefix("nn.") for op in members))
        stem = "_".join(kinds[:5])
        self._names[stem] += 1
        return f"{stem}_{self._names[stem] - 1}"


def _structure(members: Sequence[nn.TensorOp], inputs: Sequence[SSAValue]) -> Hashable:
    """Equal for two groups exactly when one kernel, with one schedule, serves both."""

    def describe(value: SSAValue) -> Hashable:
        literal = immediate(value)
        return value.type, isinstance(value.owner, nn.ConstantOp), literal and repr(literal.value)

    number = {value: n for n, value in enumerate([*inputs, *(op.result for op in members)])}
    wiring = [(op.name, op.parameters_text(), *(number[x] for x in op.operands)) for op in members]
    return (*map(describe, inputs), *wiring)


def _build_kernel(
    name: str, members: Sequence[nn.TensorOp], inputs: Sequence[SSAValue]
) -> _SharedKernel:
    writes = [write for write in trace(members) if 0 not in write.axes.values()]
    nodes = (node for write in writes for node in formula.nodes(write.value))
    read = {node.tensor for node in nodes if isinstance(node, formula.Read)}
    tensors = [tensor for tensor in inputs if tensor in read]
    body = Block(arg_types=map(_buffer_for, [*tensors, members[-1].result]))
    for tensor, arg in zip(tensors, body.args, strict=False):
        arg.name_hint = "w" if isinstance(tensor.owner, nn.ConstantOp) else "x"
    body.args[-1].name_hint = "out"
    writer = FormulaWriter(body, dict(zip(tensors, body.args, strict=False)))
    for write in writes:
        writer.write(write, body.args[-1])
    return _SharedKernel(loop.KernelOp.of(name, body), tuple(map(inputs.index, tensors)))
