"""Converting the operators of a subgraph, one after another."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nnopt.abi.quantization import TFLITE_MICRO
from nnopt.dialects import nn
from nnopt.dialects.dtypes import NAMES, lowest
from nnopt.dialects.nn.builder import Tensor, build, constant, maximum, minimum
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.causes import ReportedError
from nnopt.importers.diagnostics import diagnosing
from nnopt.importers.nodes import Takes
from nnopt.importers.registry import Converter
from nnopt.importers.scope import Scope
from nnopt.importers.tensorflow.complex_numbers import (
    PART_TYPES,
    Complex,
    check_complex_inputs,
    declared_as,
    part_by_part,
)
from nnopt.importers.tensorflow.values import REPORTED, Function, Value, as_tensor, stacked
from nnopt.importers.tflite.model import ABSENT, Operator, Subgraph, TFLiteModel
from nnopt.importers.tflite.operands import Operand, quantized
from nnopt.importers.tflite.registry import (
    BOUNDS,
    COMPLEX_FORMS,
    CONVERTERS,
    INTEGER_FORMS,
    LINEAR_OPERATORS,
    TFLiteNode,
)
from nnopt.importers.tflite.states import States
from nnopt.importers.tflite.tensors import TensorInfo


@dataclass(frozen=True, kw_only=True)
class TFLiteScope(Scope):
    model: TFLiteModel
    states: States
    rounding: str
    float_reasons: dict[str, str] = field(default_factory=dict)
    constants: dict[TensorInfo, Value] = field(default_factory=dict)

    def constant(self, info: TensorInfo) -> Value:
        if info not in self.constants:
            with self.context.at_top(), diagnosing(f"tensor '{info.name}'"):
                array, named = info.contents(), partial(constant, name=info.name)
                is_complex = array.dtype.kind == "c"
                self.constants[info] = Complex.stored(array, named) if is_complex else named(array)
        return self.constants[info]

    def run(
        self, graph: Subgraph, given: Mapping[int, Value], results: Sequence[int]
    ) -> list[Value]:
        values, log = dict(given), self.context.log

        def value(number: int) -> Value:
            return values.get(number) or self.constant(graph.tensors[number])

        def names(numbers: Sequence[int]) -> list[str]:
            return [self.prefix + graph.tensors[n].name for n in numbers if n != ABSENT]

        for operator in graph.operators:
            name = self.prefix + operator.name
            log.declare(name, operator.op, names(operator.inputs), names(operator.outputs))
        operators, needed = graph.needed_for(results)
        for operator in operators:
            name = self.prefix + operator.name
            reads, writes = names(operator.inputs), names(operator.outputs)
            recover = partial(self._recover, graph, operator, values)
            with self.surviving(name, reads, writes, recover), self.converting(name, operator.op):
                inputs = [None if n == ABSENT else value(n) for n in operator.inputs]
                node = self._view(graph, operator, needed)
                outputs = _convert(node, operator, graph, inputs)
                used = {
                    operator.outputs[n]: _finished(node, outputs[n], node.results[n])
                    for n in sorted(node.used_outputs)
                }
                values.update(used)
                log.converted(name, inputs, used.values())
        return [value(number) for number in results]

    def _recover(self, graph: Subgraph, operator: Operator, values: dict[int, Value]) -> bool:
        """The file's shapes are only examples, so the stand-ins are never certain."""
        for number in operator.outputs:
            info = graph.tensors[number]
            shape = [None if n in info.dynamic_axes else x for n, x in enumerate(info.shape)]
            try:
                values[number] = self.stand_in(info.name, info.dtype, shape)
            except ModelError:
                values[number] = REPORTED
        return False

    def _view(self, graph: Subgraph, operator: Operator, needed: Collection[int]) -> TFLiteNode:
        name = self.prefix + operator.name

        def function(callee: Subgraph, role: str) -> Function:
            scope = replace(self, prefix=f"{name}/{role}/")
            return _SubgraphFunction(callee.inputs, callee.outputs, callee, scope, role)

        return TFLiteNode(
            name,
            operator.op,
            self.context,
            self.iterations,
            len(operator.outputs),
            frozenset(n for n, tensor in enumerate(operator.outputs) if tensor in needed),
            [graph.tensors[n] for n in operator.outputs],
            operator.options.get("activation", "NONE"),
            self.model,
            self.states,
            self.rounding == TFLITE_MICRO,
            self.float_reasons,
            self.constant,
            function,
        )


def _convert(
    node: TFLiteNode, operator: Operator, graph: Subgraph, inputs: Sequence[Value | None]
) -> Sequence[Value]:
    def call(converter: Converter[Value], args: Sequence[object]) -> Sequence[Value]:
        options = {k: x for k, x in operator.options.items() if converter.accepts(k)}
        options.pop("activation", None)
        return converter(node, args, options)

    converter, form = CONVERTERS.find(operator.op, 1), INTEGER_FORMS.find(operator.op, 1)
    if converter is None and operator.op not in COMPLEX_FORMS:
        raise ReportedError  # The scan has listed it.
    if converter and converter.takes == Takes.ANYTHING:
        return call(converter, inputs)
    if any(x is REPORTED for x in inputs):
        raise ReportedError
    is_complex = any(isinstance(x, Complex) for x in inputs) or node.result.is_complex
    if converter is None or is_complex:
        if converter and operator.op in LINEAR_OPERATORS:
            found = part_by_part(partial(call, converter), inputs)
        elif operator.op in COMPLEX_FORMS:
            check_complex_inputs(COMPLEX_FORMS[operator.op], inputs)
            found = list(call(COMPLEX_FORMS[operator.op], inputs))
        else:
            raise UnsupportedError("it is not supported on complex numbers")
        if len(found) != node.output_count or node.activation != "NONE":
            raise ModelError("its outputs or its activation do not suit complex numbers")
        return [
            declared_as(
                x, PART_TYPES[info.type_name] if info.is_complex else info.dtype, info.is_complex
            )
            for x, info in zip(found, node.results, strict=True)
        ]
    operands = [
        None if x is None else Operand.of(stacked(x), graph.tensors[number])
        for x, number in zip(inputs, operator.inputs, strict=True)
    ]
    results = call(form, args) if form and (args := _integer_inputs(node, form, operands)) else []
    results = results or call(converter, [x and _seen(x, converter.takes) for x in operands])
    if len(results) <= max(node.used_outputs):
        raise ModelError(f"it cannot have {node.output_count} outputs")
    return results


def _integer_inputs(
    node: TFLiteNode, form: Converter[Value], operands: Sequence[Operand | None]
) -> list[QuantizedTensor | Tensor] | None:
    """Return the inputs for an integer form, if they and the result each have one scale.

    The kernels for int16 assume that its zero point is 0, and have no room for another.
    """
    found: list[QuantizedTensor | Tensor] = []
    for position, x in enumerate(operands):
        if x and form.parameter(position).annotation is not QuantizedTensor:
            found.append(x.tensor)
        elif x and x.qparams and (x.is_bytes or x.is_symmetric_int16):
            found.append(QuantizedTensor(x.tensor, x.qparams))
        else:
            return None
    return found if node.result.qparams or node.result.dtype.kind == "b" else None


def _seen(x: Operand, takes: Takes) -> Operand | Tensor:
    if takes == Takes.OPERANDS:
        return x
    is_wide_integer = x.tensor.dtype.kind in "iu" and x.tensor.dtype.itemsize > 2
    return x.tensor if takes == Takes.NARROW or is_wide_integer else x.real()


def _finished(node: TFLiteNode, x: Value, info: TensorInfo) -> Value:
    """Apply the activation and quantize, unless the converter has done both in integers."""
    if info.is_resource or not isinstance(x, Tensor):
        return x
    if info.quantization and x.dtype.kind == "f":
        return quantized(activated(x, node.activation), info)
    if not info.is_quantized:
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
class _SubgraphFunction(Function):
    graph: Subgraph
    scope: TFLiteScope
    role: str

    def sources(self, wanted: Collection[int]) -> set[int]:
        return self.graph.needed_for(self.graph.outputs[n] for n in wanted)[1]

    def run(
        self, args: Sequence[Value], wanted: Sequence[int], iteration: Tensor | None
    ) -> list[Value]:
        scope = self.scope.enter(self.scope.prefix, iteration)
        given = dict(zip(self.graph.inputs, args, strict=True))
        found = scope.run(self.graph, given, [self.graph.outputs[n] for n in wanted])
        if self.role == "cond":  # The file may give a condition any shape of one element.
            return [as_tensor(x, "condition").reshape(()) for x in found]
        return found
