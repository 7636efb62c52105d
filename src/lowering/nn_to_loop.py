"""Lowers `nn` to `loop`: bufferization gives each tensor a buffer, and a program calls kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi.assumptions import OTHER_SIZE
from nnopt.dialects import index, loop, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.history import amend_history
from nnopt.dialects.index import Index
from nnopt.dialects.nn.shared_buffers import shared_inputs, shared_names
from nnopt.dialects.nn.state import declare_states, states_of
from nnopt.dialects.nn.ties import lineage, updater
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError
from nnopt.lowering.flop_attribution import FlopAttribution
from nnopt.lowering.growing_states import GrowingState, growing_states
from nnopt.lowering.in_place import Occupancy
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
        states = states_of(op)
        growing = list(growing_states(graph, states))
        axes = {x.state: x.axis for x in growing}
        declare_states(op, (replace(state, axis=axes.get(state)) for state in states))
        builder = _ProgramBuilder(graph, growing)
        program = builder.build()
        amend_history(graph.function, lowered=builder.attribution.plain(builder.aliased))
        Rewriter.replace_op(graph.function, [*builder.library.kernels, program])


def _is_resized_by(op: Operation, result: SSAValue) -> bool:
    return not index.symbols(*nn.type_of(result).shape).isdisjoint(nn.symbols_bound(op))


class _ProgramBuilder:
    def __init__(self, graph: nn.Graph, growing: Sequence[GrowingState]) -> None:
        axes = {tensor: x.axis for x in growing for tensor in x.tensors}
        self.graph, self.library = graph, KernelLibrary(axes)
        self._growing = {tensor: x for x in growing for tensor in (x.new, *x.appended)}
        self.attribution, self._occupancy = FlopAttribution(graph), Occupancy(graph)
        inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
        self._main = self._block = Block(
            arg_types=[buffer_for(x, axes.get(x, 0)) for x in inputs + outputs]
        )
        self._buffers: dict[SSAValue, SSAValue] = {}
        self._constants: dict[Blob, loop.ConstantOp] = {}
        for tensor, arg in zip(inputs, self._main.args, strict=False):
            self._buffers[tensor], arg.name_hint = arg, tensor.name_hint
        self._data_dependent = nn.symbols_bound_in(graph.block)
        self._outputs = list(zip(outputs, self._main.args[len(inputs) :], strict=True))
        for tensor, arg in self._outputs:
            if tensor not in self._growing:
                self._occupancy.add_memory(arg)
        self._homes: dict[SSAValue, SSAValue]
        self._homes = {
            nn.behind_reshapes(x): arg for x, arg in self._outputs if not self._is_data_dependent(x)
        }
        """The tensors that may be computed straight into an output or a region's result."""
        self._required: set[Index] = set()
        self.aliased: list[nn.TensorOp] = []

    def build(self) -> loop.ProgramOp:
        shared = self._move_shared_inputs()
        self._lower_ops(self.graph.block)
        planned = [x for x in self._outputs if not self._is_data_dependent(x[0])]
        for tensor, output in self._outputs:
            if self._is_data_dependent(tensor):
                if loop.underlying(buffer := self._buffer(tensor)) in shared:
                    buffer = self._spare_copy(buffer)
                self._block.add_op(loop.PublishOp.on(buffer, output))
        self._copy_all([tensor for tensor, _ in planned], [output for _, output in planned])
        return loop.ProgramOp.of(list(self.graph.inputs), list(self.graph.outputs), self._main)

    def _move_shared_inputs(self) -> Sequence[SSAValue]:
        """Such an input starts in its output's buffer, so liveness decides when that is written.

        The copy costs nothing if the caller has put the output where the input is. It returns the
        buffers that may have been overwritten by the time that a published output is fetched.
        """
        outputs = dict(zip(self.graph.outputs, self._outputs, strict=True))
        overwritten = list[SSAValue]()
        for name, old in shared_inputs(self.graph).items():
            new, output = outputs[name]
            if self._is_data_dependent(new):
                overwritten.append(self._buffers[old])  # It is copied there after the run.
            else:
                if difference := nn.type_of(new).size - nn.type_of(old).size:
                    message = f"output '{name}' {OTHER_SIZE}"
                    self._block.add_op(loop.RequireOp.of(difference, message))
                self._copy(self._buffers[old], self._place(old, self._alias(output, old)))
                overwritten.append(output)
        if names := shared_names(self.graph):
            self._occupancy.keep_for_guards(outputs[x][1] for x in names if x in outputs)
        return overwritten

    def _lower_ops(self, block: Block) -> None:
        for op in block.ops:
            match op:
                case nn.ConstantOp():
                    pass  # It becomes a buffer when a kernel first needs it in memory.
                case nn.ReshapeOp():
                    self._require([op])
                    view = loop.ViewOp.of(self._buffer(op.input), buffer_for(op.result))
                    view.location = op.location
                    self._place(op.result, self._add(view))
                case nn.TensorOp():
                    self._call(op, [op])
                case nn.FusedOp():
                    self._call(op, op.members)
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
                case nn.LoopOp():
                    self._loop(op)
                case _ if op is not block.last_op:
                    raise ModelError(f"{op.name} cannot be part of a model")

    def _call(self, op: Operation, members: Sequence[nn.TensorOp]) -> None:
        self._require(members)
        (result,), last = op.results, updater(op)
        tied = self._buffers.get(last.operands[0]) if last else None
        in_place = bool(last and tied and self._occupancy.can_update(tied, op, last))
        if result in self._growing:
            in_place, output = True, self._start_with_old_rows(result)
        elif in_place:
            assert tied is not None
            output = self._place(result, self._alias(tied, result))
        else:
            output = self._allocate(result, op)
        if in_place and isinstance(last, nn.SliceOp):
            self.aliased += members
        elif nn.type_of(result).size != 0:
            name, reads = self.library.find(members, in_place)
            ops = self.attribution.records(members)
            self._block.add_op(loop.CallOp.of(name, [*map(self._buffer, reads), output], ops))

    def _start_with_old_rows(self, result: SSAValue) -> SSAValue:
        """The copy costs nothing if the caller has put the output where the input is."""
        state = self._growing[result]
        old, new = self._buffers[state.old], self._homes[state.new]
        self._copy(old, self._add(loop.ViewOp.of(new, loop.buffer_type(old))))
        self._buffers[result] = self._buffers[state.new] = new
        return new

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
        places: list[SSAValue] = []
        for result in op.results:
            if result in self._growing:
                places.append(self._homes[result])
                continue
            outer = (x for x in lineage(result) if not op.is_ancestor(x.owner))
            places.append(self._taken_over(next(outer, None), op, result, places))
        arms = []
        for region in op.regions:
            with self._region() as arm:
                self._lower_region(region.block, places)
                self._copy_all(nn.yielded(region.block), places)
            arms.append(arm)
        self._block.add_op(loop.IfOp.on(self._buffer(op.condition), blocks=tuple(arms)))
        for result, place in zip(op.results, places, strict=True):
            if result not in self._growing:
                self._place(result, self._alias(place, result))

    def _loop(self, op: nn.LoopOp) -> None:
        """The carried values live in the results' buffers from the start."""
        source, state = op.body.block, list[SSAValue]()
        self._assign({size.symbol: size.initial for size in op.carried_sizes})
        for value, result in zip(op.initial, op.results, strict=False):
            state.append(self._alias(self._taken_over(value, op, result, state), result))
        stacks = [self._allocate(result, op) for result in op.results[len(state) :]]
        self._copy_all(op.initial, state)
        for arg, result, place in zip(op.carried, op.results, state, strict=False):
            self._place(arg, self._place(result, place))
        counter = []
        if isinstance(op, nn.ForOp):  # It is read-only, as the rows are placed by it.
            counter.append(self._add(loop.AllocOp.of(buffer_for(source.args[0]))))
            self._place(source.args[0], counter[0])
        with self._region() as body:
            self._lower_region(source, state)
            for row, stack in zip(nn.yielded(source)[len(state) :], stacks, strict=True):
                self._block.add_op(loop.CopyOp.on(self._buffer(row), stack, *counter))
            self._copy_all(nn.yielded(source)[: len(state)], state)
            self._assign({size.symbol: size.following for size in op.carried_sizes})
        if isinstance(op, nn.ForOp):
            self._block.add_op(loop.RepeatOp.of(counter[0], op.count.data, body))
        else:
            self._block.add_op(loop.WhileOp.on(state[0], blocks=(body,)))

    def _taken_over(
        self, start: SSAValue | None, op: nn.ControlOp, result: SSAValue, taken: Sequence[SSAValue]
    ) -> SSAValue:
        """Gives a region's result the buffer of the tensor that it starts as, or a new one."""
        buffer = self._buffers.get(start) if start else None
        if (
            buffer is not None
            and loop.underlying(buffer) not in map(loop.underlying, taken)
            and self._occupancy.can_take_over(buffer, op, result)
            and (self._occupancy.can_grow(buffer) or not _is_resized_by(op, result))
        ):
            return buffer
        return self._allocate(result, op)

    def _lower_region(self, block: Block, places: Sequence[SSAValue]) -> None:
        for value, place in zip(nn.yielded(block), places, strict=False):
            if (source := nn.behind_reshapes(value)).owner.parent is block:
                self._homes[source] = place
        self._lower_ops(block)

    def _assign(self, sizes: Mapping[str, Index]) -> None:
        if sizes:
            self._block.add_op(loop.AssignOp.of(sizes))

    def _copy_all(self, tensors: Sequence[SSAValue], places: Sequence[SSAValue]) -> None:
        """Copies as if all at once, because a carried value may be moving to another's place."""
        pairs = zip(tensors, map(self._buffer, tensors), places, strict=True)
        moves = [x for x in pairs if loop.underlying(x[1]) is not loop.underlying(x[2])]
        overwritten = {loop.underlying(place) for *_, place in moves}
        for number, (tensor, source, place) in enumerate(moves):
            if loop.underlying(source) in overwritten:
                moves[number] = tensor, self._spare_copy(source), place
        for tensor, source, place in moves:
            self._copy(source, self._alias(place, tensor))

    # Buffers

    def _is_data_dependent(self, tensor: SSAValue) -> bool:
        return not self._data_dependent.isdisjoint(index.symbols(*nn.type_of(tensor).shape))

    def _add(self, op: Operation) -> SSAValue:
        self._block.add_op(op)
        return op.results[0]

    def _copy(self, source: SSAValue, place: SSAValue) -> None:
        self._block.add_op(loop.CopyOp.on(source, place))

    def _spare_copy(self, source: SSAValue) -> SSAValue:
        self._copy(source, spare := self._add(loop.AllocOp.of(loop.buffer_type(source))))
        return spare

    def _buffer(self, tensor: SSAValue) -> SSAValue:
        if tensor not in self._buffers:
            assert isinstance(tensor.owner, nn.ConstantOp)
            if (blob := tensor.owner.value.data) not in self._constants:
                self._constants[blob] = loop.ConstantOp.of(blob)
                self._main.add_op(self._constants[blob])  # Any loop being built is added after it.
            self._buffers[tensor] = self._constants[blob].result
        return self._buffers[tensor]

    def _place(self, tensor: SSAValue, buffer: SSAValue) -> SSAValue:
        self._buffers[tensor] = buffer
        self._occupancy.add_tenant(tensor, buffer)
        return buffer

    def _alias(self, buffer: SSAValue, tensor: SSAValue) -> SSAValue:
        if buffer.type == (wanted := buffer_for(tensor)):
            return buffer
        resizes = self._occupancy.can_grow(buffer) and loop.buffer_type(buffer).size != wanted.size
        return self._add((loop.ResizeOp if resizes else loop.ViewOp).of(buffer, wanted))

    def _allocate(self, tensor: SSAValue, op: Operation) -> SSAValue:
        """Finds memory for a result of `op`: the place that it is bound for, if that is free."""
        wanted, home, grows = (
            buffer_for(tensor),
            self._homes.get(tensor),
            _is_resized_by(op, tensor),
        )
        if (
            home
            and loop.buffer_type(home).size == wanted.size
            and self._occupancy.is_free(home, op)
        ):
            return self._place(tensor, self._alias(home, tensor))
        self._occupancy.add_memory(buffer := self._add(loop.AllocOp.of(wanted)), grows)
        return self._place(tensor, buffer)
