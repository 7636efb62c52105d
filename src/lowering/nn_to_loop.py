"""Lowers `nn` to `loop`: bufferization gives each tensor a buffer, and a program calls kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, loop, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.history import amend_history
from nnopt.dialects.index import Index
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError
from nnopt.lowering.flop_attribution import FlopAttribution
from nnopt.lowering.kernels import KernelLibrary, buffer_for


@dataclass(frozen=True)
class NnToLoopPass(StagePass):
    """Make a kernel of each op or group, sharing equal ones, and a program that calls them."""

    name = "nn-to-loop"
    stage: ClassVar[Stage] = Stage.NN
    converts: ClassVar[bool] = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        graph = nn.Graph.of(op)
        graph.dce()
        builder = _ProgramBuilder(graph)
        program = builder.build()
        amend_history(graph.function, lowered=builder.attribution.plain())
        Rewriter.replace_op(graph.function, [*builder.library.kernels, program])


def _behind_reshapes(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, nn.ReshapeOp):
        value = value.owner.input
    return value


class _ProgramBuilder:
    def __init__(self, graph: nn.Graph) -> None:
        self.graph, self.library = graph, KernelLibrary()
        self.attribution = FlopAttribution(graph)
        inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
        self._main = self._block = Block(arg_types=map(buffer_for, inputs + outputs))
        self._buffers: dict[SSAValue, SSAValue] = {}
        for tensor, arg in zip(inputs, self._main.args, strict=False):
            self._buffers[tensor], arg.name_hint = arg, tensor.name_hint
        self._data_dependent = {x.symbol for x in graph.block.walk() if isinstance(x, nn.BindOp)}
        self._outputs = list(zip(outputs, self._main.args[len(inputs) :], strict=True))
        self._homes: dict[SSAValue, SSAValue]
        self._homes = {
            _behind_reshapes(x): arg for x, arg in self._outputs if not self._is_data_dependent(x)
        }
        """The tensors that are computed straight into an output's or a branch result's memory."""
        self._required: set[Index] = set()

    def build(self) -> loop.ProgramOp:
        self._lower_ops(self.graph.block)
        for tensor, output in self._outputs:
            if self._is_data_dependent(tensor):
                self._block.add_op(loop.PublishOp.on(self._buffer(tensor), output))
            elif loop.underlying(self._buffer(tensor)) is not output:
                self._copy(self._buffer(tensor), output)
        return loop.ProgramOp.of(list(self.graph.inputs), list(self.graph.outputs), self._main)

    def _lower_ops(self, block: Block) -> None:
        for op in block.ops:
            match op:
                case nn.ConstantOp():
                    pass  # It becomes a buffer when a kernel first needs it in memory.
                case nn.ReshapeOp():
                    self._require([op])
                    view = loop.ViewOp.of(self._buffer(op.input), buffer_for(op.result))
                    view.location = op.location
                    self._buffers[op.result] = self._add(view)
                case nn.TensorOp():
                    self._call([op], op.result)
                case nn.FusedOp():
                    self._call(op.members, op.result)
                case nn.BindOp():
                    message = f"{provenance.describe(op)}: {op.symbol} cannot be a size"
                    self._block.add_op(loop.BindOp.of(self._buffer(op.value), op.symbol, message))
                case nn.RequireOp():
                    self._require_zero(op.zero.data, op, op.message.data)
                case nn.AssertOp():
                    with self._region() as failure:
                        self._require_zero(1, op, op.message.data)
                    condition = self._buffer(op.condition)
                    self._block.add_op(loop.IfOp.on(condition, blocks=(Block(), failure)))
                case nn.IfOp():
                    self._branch(op)
                case nn.ForOp() | nn.WhileOp():
                    self._loop(op)
                case _ if op is not block.last_op:
                    raise ModelError(f"{op.name} cannot be part of a model")

    def _call(self, members: Sequence[nn.TensorOp], result: SSAValue) -> None:
        self._require(members)
        output = self._allocate(result)
        if nn.type_of(result).size != 0:
            name, reads = self.library.find(members)
            ops = self.attribution.records(members)
            self._block.add_op(loop.CallOp.of(name, [*map(self._buffer, reads), output], ops))

    def _require(self, ops: Sequence[nn.TensorOp]) -> None:
        for op, condition in [(x, condition) for x in ops for condition in x.conditions()]:
            self._require_zero(condition.zero, op, condition.message)

    def _require_zero(self, zero: Index, op: Operation, message: str) -> None:
        if zero not in self._required:
            self._required.add(zero)
            self._block.add_op(loop.RequireOp.of(zero, f"{provenance.describe(op)}: {message}"))

    # Control flow

    @contextmanager
    def _region(self) -> Iterator[Block]:
        outer = self._block, self._required
        self._block, self._required = Block(), set(self._required)
        yield self._block
        self._block, self._required = outer

    def _branch(self, op: nn.IfOp) -> None:
        results, arms = [self._allocate(result) for result in op.results], []
        for region in op.regions:
            yielded = list(zip(nn.yielded(region.block), results, strict=True))
            for value, result in yielded:
                if (source := _behind_reshapes(value)).owner.parent is region.block:
                    self._homes[source] = result
            with self._region() as arm:
                self._lower_ops(region.block)
                for value, result in yielded:
                    if loop.underlying(self._buffer(value)) is not loop.underlying(result):
                        self._copy(self._buffer(value), result)
            arms.append(arm)
        self._block.add_op(loop.IfOp.on(self._buffer(op.condition), blocks=tuple(arms)))

    def _loop(self, op: nn.ForOp | nn.WhileOp) -> None:
        """The carried values live in the results' buffers from the start."""
        source, results = op.body.block, [self._allocate(result) for result in op.results]
        state, stacks = results[: len(op.initial)], results[len(op.initial) :]
        for value, place in zip(op.initial, state, strict=True):
            self._copy(self._buffer(value), place)
        counter = [self._allocate(source.args[0])] if isinstance(op, nn.ForOp) else []
        self._buffers.update(zip(source.args, counter + state, strict=True))
        with self._region() as body:
            self._lower_ops(source)
            yielded = [self._buffer(value) for value in nn.yielded(source)]
            for row, stack in zip(yielded[len(state) :], stacks, strict=True):
                self._block.add_op(loop.CopyOp.on(row, stack, *counter))
            self._copy_all(yielded[: len(state)], state)
        if isinstance(op, nn.ForOp):
            self._block.add_op(loop.RepeatOp.of(counter[0], op.count.data, body))
        else:
            self._block.add_op(loop.WhileOp.on(state[0], blocks=(body,)))

    def _copy_all(self, sources: Sequence[SSAValue], places: Sequence[SSAValue]) -> None:
        """Copies as if all at once, because a carried value may be moving to another's place."""
        overwritten = {loop.underlying(place) for place in places}
        moves = []
        for source, place in zip(sources, places, strict=True):
            if loop.underlying(source) is loop.underlying(place):
                continue
            if loop.underlying(source) in overwritten:
                spare = self._add(loop.AllocOp.of(loop.buffer_type(source)))
                self._copy(source, spare)
                source = spare
            moves.append((source, place))
        for move in moves:
            self._copy(*move)

    # Buffers

    def _is_data_dependent(self, tensor: SSAValue) -> bool:
        return not self._data_dependent.isdisjoint(index.symbols(*nn.type_of(tensor).shape))

    def _add(self, op: Operation) -> SSAValue:
        self._block.add_op(op)
        return op.results[0]

    def _copy(self, source: SSAValue, place: SSAValue) -> None:
        self._block.add_op(loop.CopyOp.on(source, place))

    def _buffer(self, tensor: SSAValue) -> SSAValue:
        if tensor not in self._buffers:
            assert isinstance(tensor.owner, nn.ConstantOp)
            constant = loop.ConstantOp.of(tensor.owner.value.data)
            self._main.add_op(constant)  # Any loop being built is added after it.
            self._buffers[tensor] = constant.result
        return self._buffers[tensor]

    def _allocate(self, tensor: SSAValue) -> SSAValue:
        wanted, home = buffer_for(tensor), self._homes.get(tensor)
        if home is None or loop.buffer_type(home).size != wanted.size:
            self._buffers[tensor] = self._add(loop.AllocOp.of(wanted))
        else:
            self._buffers[tensor] = (
                home if home.type == wanted else self._add(loop.ViewOp.of(home, wanted))
            )
        return self._buffers[tensor]
