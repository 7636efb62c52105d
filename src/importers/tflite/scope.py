"""Converting the operators of a subgraph, one after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from xdsl.ir import Block

from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import NAMES, lowest
from nnopt.dialects.nn.builder import Tensor, build, building, constant, located, maximum, minimum
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.context import ImportContext
from nnopt.importers.diagnostics import check_conversions, diagnosing
from nnopt.importers.node_log import NodeLog
from nnopt.importers.tensorflow.values import UNWANTED, Value, as_tensor, available
from nnopt.importers.tflite.model import ABSENT, Model, Operator, Subgraph
from nnopt.importers.tflite.operands import Operand, quantized
from nnopt.importers.tflite.registry import BOUNDS, CONVERTERS, INTEGER_FORMS, Converter, Node, Sees
from nnopt.importers.tflite.states import States
from nnopt.importers.tflite.tensors import TensorInfo


@dataclass(frozen=True)
class Session:
    """What all the scopes of one import share."""

    model: Model
    names: Sequence[str]
    """Those of the model's inputs and outputs."""
    top: Block = field(default_factory=Block)
    knowledge: ImportContext = field(default_factory=ImportContext)
    constants: dict[TensorInfo, Tensor] = field(default_factory=dict)
    conversions: Counter[str] = field(default_factory=Counter)
    log: NodeLog = field(default_factory=NodeLog)

    @cached_property
    def states(self) -> States:
        return States(self.top, self.knowledge, self.names)

    def constant(self, info: TensorInfo) -> Tensor:
        if info not in self.constants:
            # At the top, every region can use it.
            with building(self.top.add_op), diagnosing(f"tensor '{info.name}'"):
                self.constants[info] = constant(info.contents(), name=info.name)
        return self.constants[info]


@dataclass(frozen=True)
class Scope:
    session: Session
    prefix: str = ""
    """Leads the names of the nodes of a subgraph that is called."""
    iterations: tuple[Tensor, ...] = ()
    depth: int = 0

    def run(
        self, graph: Subgraph, given: Mapping[int, Value], results: Sequence[int]
    ) -> list[Value]:
        values, log = dict(given), self.session.log

        def value(number: int) -> Value:
            return values.get(number) or self.session.constant(graph.tensors[number])

        def names(numbers: Sequence[int]) -> list[str]:
            return [self.prefix + graph.tensors[n].name for n in numbers if n != ABSENT]

        for operator in graph.operators:
            name = self.prefix + operator.name
            log.declare(name, operator.op, names(operator.inputs), names(operator.outputs))
        operators, needed = graph.needed_for(results)
        for operator in operators:
            name = self.prefix + operator.name
            location = provenance.location_of([name])
            diagnosis = diagnosing(f"node '{name}' ({operator.op})")
            with operator.blamed(self.prefix), located(location), diagnosis:
                inputs = [None if n == ABSENT else value(n) for n in operator.inputs]
                node = self._view(graph, operator, needed)
                with log.converting(name):
                    outputs = _convert(node, operator, graph, inputs)
                used = {
                    operator.outputs[n]: _finished(node, outputs[n], node.results[n])
                    for n in sorted(node.used_outputs)
                }
            values.update(used)
            log.converted(name, inputs, used.values())
        return [value(number) for number in results]

    def function(self, subgraph: int, role: str) -> Function:
        return Function(
            self.session.model.subgraph(subgraph), replace(self, prefix=f"{self.prefix}{role}/")
        )

    def _view(self, graph: Subgraph, operator: Operator, needed: Collection[int]) -> Node:
        name = self.prefix + operator.name
        return Node(
            name,
            operator.op,
            self.session.knowledge,
            self.iterations,
            len(operator.outputs),
            frozenset(n for n, tensor in enumerate(operator.outputs) if tensor in needed),
            [graph.tensors[n] for n in operator.outputs],
            operator.options.get("activation", "NONE"),
            replace(self, prefix=f"{name}/", depth=self.depth + 1),
        )


def _convert(
    node: Node, operator: Operator, graph: Subgraph, inputs: Sequence[Value | None]
) -> Sequence[Value]:
    options = {name: x for name, x in operator.options.items() if name != "activation"}
    converter, results = CONVERTERS[operator.op], None
    if converter.sees == Sees.VALUES:
        return converter(node, inputs, options) or []
    operands = [
        None if x is None else Operand.of(stacked(x), graph.tensors[number])
        for x, number in zip(inputs, operator.inputs, strict=True)
    ]
    if (form := INTEGER_FORMS.get(operator.op)) and (codes := _as_codes(node, form, operands)):
        results = form(node, codes, options)
    if results is None:
        results = converter(node, [x and _seen(x, converter.sees) for x in operands], options)
    if results is None or len(results) <= max(node.used_outputs):
        raise ModelError(f"it cannot have {node.output_count} outputs")
    return results


def stacked(value: Value) -> Tensor:
    return found if isinstance(found := available(value), Tensor) else found.stacked()


def _as_codes(
    node: Node, form: Converter, operands: Sequence[Operand | None]
) -> list[QuantizedTensor | Tensor] | None:
    """If all that is real, in the inputs and the result, is bytes with one scale to a tensor."""
    found: list[QuantizedTensor | Tensor] = []
    for position, x in enumerate(operands):
        if x and form.annotation(position) != QuantizedTensor.__name__:
            found.append(x.tensor)
        elif x and x.qparams and x.is_bytes:
            found.append(QuantizedTensor(x.tensor, x.qparams))
        else:
            return None
    is_byte = node.result.dtype.itemsize == 1
    return found if is_byte and (node.result.qparams or node.result.dtype.kind == "b") else None


def _seen(x: Operand, sees: Sees) -> Operand | Tensor:
    if sees == Sees.OPERANDS:
        return x
    is_wide_integer = x.tensor.dtype.kind in "iu" and x.tensor.dtype.itemsize > 2
    return x.tensor if sees == Sees.CODES or is_wide_integer else x.real()


def _finished(node: Node, x: Value, info: TensorInfo) -> Value:
    """A converter that gives codes has applied the activation itself."""
    if info.is_resource or not isinstance(x, Tensor):
        return x
    if info.quantization and x.dtype.kind == "f":
        return quantized(activated(x, node.activation), info)
    if not info.holds_codes:
        return activated(x, node.activation).declared_as(info.dtype)
    if x.dtype != info.dtype:
        raise ModelError(f"its output is declared as {NAMES[info.dtype]}, but is {NAMES[x.dtype]}")
    return x


def activated(x: Tensor, activation: str) -> Tensor:
    match activation:
        case "NONE":
            return x
        case "RELU":
            return build(nn.ReluOp, x)
        case "TANH":
            return build(nn.TanhOp, x)
        case _ if activation in BOUNDS:
            low, high = BOUNDS[activation]
            return minimum(maximum(x, max(low, lowest(x.dtype))), high)
    raise UnsupportedError(f"the activation {activation} is not supported")


@dataclass(frozen=True)
class Function:
    """A subgraph that an operator calls. Each call converts it afresh, where ops are built."""

    graph: Subgraph
    scope: Scope
    is_condition: bool = False
    """Then its result is made a scalar, which the file may give any shape of one element."""

    @property
    def result_count(self) -> int:
        return len(self.graph.outputs)

    def __call__(
        self, args: Sequence[Value], wanted: Collection[int], iteration: Tensor | None = None
    ) -> list[Value]:
        scope, graph = self.scope, self.graph
        self.check(len(args), wanted)
        check_conversions(scope.session.conversions, scope.prefix, scope.depth)
        if iteration is not None:
            scope = replace(scope, iterations=(*scope.iterations, iteration))
        given, positions = dict(zip(graph.inputs, args, strict=True)), sorted(wanted)
        found = scope.run(graph, given, [graph.outputs[n] for n in positions])
        if self.is_condition:
            found = [as_tensor(x, "condition").reshape(()) for x in found]
        results = dict(zip(positions, found, strict=True))
        return [results.get(n, UNWANTED) for n in range(self.result_count)]

    def check(self, arg_count: int, wanted: Collection[int]) -> None:
        if arg_count != len(self.graph.inputs):
            count = len(self.graph.inputs)
            raise ModelError(f"its subgraph takes {count} inputs, but is given {arg_count}")
        if max(wanted, default=-1) >= self.result_count:
            raise ModelError(f"its subgraph gives only {self.result_count} outputs")

    def reads(self, wanted: Collection[int]) -> set[int]:
        _, tensors = self.graph.needed_for(self.graph.outputs[n] for n in wanted)
        return {n for n, tensor in enumerate(self.graph.inputs) if tensor in tensors}

    @cached_property
    def unchanged(self) -> frozenset[int]:
        pairs = enumerate(zip(self.graph.inputs, self.graph.outputs, strict=False))
        return frozenset(n for n, (given, result) in pairs if given == result)
