"""The reference evaluator: a whole model, run op by op in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import FIRST_RUN, MAX_ELEMENTS
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.index import Index, static_size
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.errors import InputError, ModelError
from nnopt.support.forks import let_forks_pass

Step = tuple[Operation, list[Array]]


def evaluate_graph(
    graph: nn.Graph, inputs: Sequence[Array], sizes: Mapping[str, int]
) -> list[Array]:
    """The outputs for inputs that fit the graph, given the value of each input symbol."""
    outputs = Evaluator({**FIRST_RUN, **sizes}).block(graph.block, inputs)
    return [np.array(output, order="C") for output in outputs]


def evaluate_steps(graph: nn.Graph, inputs: Sequence[Array]) -> list[Step]:
    """The results of each outermost op, in a graph whose inputs have fixed sizes."""
    steps: list[Step] = []
    Evaluator({**FIRST_RUN}).block(graph.block, inputs, steps)
    return steps


@dataclass
class Evaluator:
    """The values and sizes of one run."""

    sizes: dict[str, int]
    values: dict[SSAValue, Array] = field(default_factory=dict)

    def block(
        self, block: Block, args: Sequence[Array] = (), steps: list[Step] | None = None
    ) -> list[Array]:
        let_forks_pass()  # A loop may run for ever.
        self.values.update(zip(block.args, args, strict=True))
        *ops, terminator = block.ops
        last_reader = {x: op for op in block.ops for inner in op.walk() for x in inner.operands}
        dies_after: dict[Operation, list[SSAValue]] = {}
        for result in (result for op in ops for result in op.results):
            dies_after.setdefault(last_reader.get(result, terminator), []).append(result)
        for op in ops:
            results = self.op(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
            if steps is not None:
                steps.append((op, results))
            for dead in dies_after.get(op, ()):
                del self.values[dead]
        return [self.values[x] for x in terminator.operands]

    def op(self, op: Operation, operands: list[Array]) -> list[Array]:
        match op:
            case nn.TensorOp():
                for condition in op.conditions():
                    if static_size(condition.zero, self.sizes):
                        raise self.fault(op, condition.message)
                return [evaluate_op(op, operands, self.sizes)]
            case nn.FusedOp():
                return self.block(op.body.block)
            case nn.IfOp():
                return self.block((op.if_true if operands[0] else op.if_false).block)
            case nn.WhileOp():
                self.assign({x.symbol: x.initial for x in op.carried_sizes})
                while operands[0]:
                    operands = self.iteration(op, operands)
                return operands
            case nn.ForOp():
                return self.counted_loop(op, operands)
            case nn.AssertOp():
                if not operands[0]:
                    raise self.fault(op, op.message.data)
                return []
            case nn.RequireOp():
                if static_size(op.zero.data, self.sizes):
                    raise self.fault(op, op.message.data)
                return []
            case nn.BindOp():
                if not 0 <= operands[0] <= MAX_ELEMENTS:
                    raise self.fault(op, f"{operands[0]} cannot be a size")
                self.sizes[op.symbol] = int(operands[0])
                return []
        raise ModelError(f"{op.name} cannot be part of a model")

    def counted_loop(self, op: nn.ForOp, carried: list[Array]) -> list[Array]:
        types = map(nn.type_of, op.results[len(carried) :])
        stacks = [np.empty([static_size(n, self.sizes) for n in t.shape], t.dtype) for t in types]
        self.assign({x.symbol: x.initial for x in op.carried_sizes})
        for step in range(static_size(op.count.data, self.sizes)):
            results = self.iteration(op, [np.asarray(step, I64), *carried])
            carried = results[: len(carried)]
            for stack, row in zip(stacks, results[len(carried) :], strict=True):
                stack[step] = row
        return carried + stacks

    def iteration(self, op: nn.LoopOp, args: Sequence[Array]) -> list[Array]:
        results = self.block(op.body.block, args)
        self.assign({x.symbol: x.following for x in op.carried_sizes})
        return results

    def assign(self, sizes: Mapping[str, Index]) -> None:
        self.sizes.update({name: static_size(size, self.sizes) for name, size in sizes.items()})

    def fault(self, op: Operation, message: str) -> InputError:
        known = ", ".join(
            f"{name} = {size}" for name, size in self.sizes.items() if name not in FIRST_RUN
        )
        return InputError(f"{provenance.describe(op)}: {message}" + f", with {known}" * bool(known))
