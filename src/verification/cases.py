"""A module with inputs for it, and the smaller cases that can be cut out of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import U8, Array
from nnopt.dialects.nn.graph import symbols_used
from nnopt.dialects.nn.interpreter.reference import Evaluator, evaluate_graph
from nnopt.runtime.inputs import bind_inputs
from nnopt.targets.signatures import input_specs

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Case:
    module: ModuleOp
    """The module is at the `nn` stage and never changes: passes run on clones."""
    inputs: Arrays
    stepwise: bool = False
    """Whether the outputs are all the tensors, and each is judged on the actual ones before it."""

    @property
    def graph(self) -> nn.Graph:
        return nn.Graph.of(self.module)

    def bound(self) -> tuple[list[Array], dict[str, int]]:
        return bind_inputs(input_specs(self.module), self.inputs)

    def evaluate(self) -> dict[str, Array]:
        return dict(zip(self.graph.outputs, evaluate_graph(self.graph, *self.bound()), strict=True))

    def on(self, module: ModuleOp) -> Case:
        return replace(self, module=module)


def name_ops(module: ModuleOp) -> None:
    """Give a name to each op that has no source node, so that it can be followed through passes."""
    ops = (op for op in module.walk() if isinstance(op, nn.TensorOp))
    for number, op in enumerate(op for op in ops if not isinstance(op, nn.ConstantOp)):
        if not provenance.sources(op):
            op.location = provenance.location_of([f"{op.name.partition('.')[2]}#{number}"])


@dataclass(frozen=True)
class Cut:
    case: Case
    origins: Mapping[str, OpResult]
    """Maps each output, in program order, to its value in the whole graph."""


@dataclass
class Recording(Evaluator):
    """A run that keeps every tensor. For a loop it keeps the last iteration's."""

    seen: dict[SSAValue, Array] = field(default_factory=dict)
    fixed: set[Operation] = field(default_factory=set)
    """The ops that depend on no input. A cut takes along those that it needs."""

    @staticmethod
    def of(case: Case) -> Recording:
        arrays, sizes = case.bound()
        recording = Recording({**sizes, **FIRST_RUN})
        recording.seen.update(zip(case.graph.block.args, arrays, strict=True))
        recording.block(case.graph.block, arrays)
        return recording

    def op(self, op: Operation, operands: list[Array]) -> list[Array]:
        results = super().op(op, operands)
        self.seen.update(zip((*op.operands, *op.results), (*operands, *results), strict=True))
        if isinstance(op, nn.TensorOp) and all(x.owner in self.fixed for x in op.operands):
            self.fixed.add(op)
        return results

    def steps(self, block: Block) -> list[Operation]:
        """Returns the ops of a block that may be at fault, or none if it never ran."""
        ran = [op for op in block.ops if op.results and op.results[0] in self.seen]
        yielded = block.last_op.operands if block.last_op else ()
        return [op for op in ran if op not in self.fixed or op.results[0] in yielded]

    def cut(self, chosen: Sequence[Operation]) -> Cut:
        """Extracts these ops as a model, whose inputs are the values that they were given.

        Only what the others read becomes an output, so rewrites and fusion see what they saw.
        """
        ops = self._with_constants(chosen)
        inside = {inner for op in ops for inner in op.walk()}
        block, inputs = Block(), dict[str, Array]()
        copies: dict[SSAValue, SSAValue] = {}
        outer = [x for op in ops for x in _operands(op) if _defining_op(x) not in inside]
        for value in dict.fromkeys(outer):
            inputs[f"x{len(inputs)}"] = self._last_seen(value)
            copies[value] = self._input(block, value)
        for op in ops:
            block.add_op(op.clone(copies))
        for symbol in sorted(_free_symbols(block)):
            inputs[f"size{len(inputs)}"] = np.zeros(self.sizes[symbol], U8)
            block.insert_arg(nn.TensorType.of(U8, [index.symbol(symbol)]), len(block.args))

        def leaves(value: SSAValue) -> bool:
            return any(use.operation not in inside for use in value.uses)

        kept = [x for op in chosen for x in op.results if leaves(x)]
        outputs = {f"y{number}": value for number, value in enumerate(kept)}
        graph = nn.Graph.around(block, list(inputs), {n: copies[x] for n, x in outputs.items()})
        return Cut(Case(ModuleOp([graph.function]), inputs), outputs)

    def _last_seen(self, value: SSAValue) -> Array:
        """A loop's own argument is not recorded if only a branch that never ran reads it."""
        return self.seen[value] if value in self.seen else self.values[value]

    def _with_constants(self, chosen: Sequence[Operation]) -> list[Operation]:
        ops, pending = set(chosen), list(chosen)
        while pending:
            user = pending.pop()
            for maker in (value.owner for value in _operands(user)):
                if maker in self.fixed and maker not in ops and not user.is_ancestor(maker):
                    assert isinstance(maker, Operation)
                    ops.add(maker)
                    pending.append(maker)
        top = chosen[0].get_toplevel_object()
        return [op for op in top.walk() if op in ops]

    def _input(self, block: Block, value: SSAValue) -> SSAValue:
        """An input's sizes must be numbers or symbols, so any other comes back with a reshape."""
        tensor, position = nn.type_of(value), len(block.args)

        def declared(axis: int, size: index.Index) -> index.Index:
            atom = index.as_atom(size)
            is_plain = isinstance(size, int) or (atom is not None and atom.kind == "symbol")
            return size if is_plain else index.symbol(f"x{position}.{axis}")

        shape = tuple(declared(axis, size) for axis, size in enumerate(tensor.shape))
        argument = block.insert_arg(tensor.of(tensor.dtype, shape), position)
        if shape == tensor.shape:
            return argument
        block.add_op(reshape := nn.ReshapeOp.of(argument, shape=tensor.shape))
        return reshape.result


def _operands(op: Operation) -> Iterator[SSAValue]:
    return (value for inner in op.walk() for value in inner.operands)


def _defining_op(value: SSAValue) -> Operation | None:
    return value.owner.parent_op() if isinstance(value.owner, Block) else value.owner


def _free_symbols(block: Block) -> set[str]:
    """Returns the symbols that neither an input's shape nor an op defines."""
    given = {*FIRST_RUN, *index.symbols(*(n for x in block.args for n in nn.type_of(x).shape))}
    given |= nn.symbols_bound_in(block)
    return {symbol for op in block.walk() for symbol in symbols_used(op)} - given


def exposed(case: Case) -> Cut:
    """Returns the whole model, with the result of each top-level op or group as an output."""
    module = case.module.clone()
    graph, originals = nn.Graph.of(module), case.graph.block.ops
    outputs, origins, fixed = graph.outputs, dict[str, OpResult](), set[object]()
    names = {value: name for name, value in outputs.items()}
    for op, original in zip(graph.block.ops, originals, strict=True):
        if isinstance(op, nn.TensorOp) and all(x.owner in fixed for x in op.operands):
            fixed.add(op)
        for result in op.results:
            if result in names or op not in fixed:
                name = names.get(result, f"tensor #{len(outputs)}")
                outputs[name], origins[name] = result, original.results[result.index]
    graph.set_outputs(outputs)
    return Cut(Case(module, case.inputs, stepwise=True), origins)
