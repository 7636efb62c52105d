"""Converting the steps of a graph, a function or a branch, one after another."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, TypeGuard

from nnopt.dialects.debug_info.history import Role
from nnopt.dialects.dtypes import widened
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.causes import AttributeFault, ReportedError, current_survey, refuse
from nnopt.importers.context import VariesInLoopError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.registry import Converter, refuse_attributes
from nnopt.importers.scope import Scope
from nnopt.importers.tensorflow.complex_numbers import (
    Complex,
    check_complex_inputs,
    declared_as,
    part_by_part,
)
from nnopt.importers.tensorflow.definitions import Definition
from nnopt.importers.tensorflow.frames import INSIDE_LOOP
from nnopt.importers.tensorflow.operators import PLACEHOLDERS, TensorFlowOperators, is_variable
from nnopt.importers.tensorflow.protos import NodeDef
from nnopt.importers.tensorflow.registry import COMPLEX_FORMS, CONVERTERS, LINEAR_OPS
from nnopt.importers.tensorflow.structure import FORWARDING, Body, GraphStep, Port
from nnopt.importers.tensorflow.tensors import (
    TensorReader,
    element_type,
    numeric_type,
    part_type,
    partial_shape,
)
from nnopt.importers.tensorflow.values import (
    REPORTED,
    UNWANTED,
    Function,
    Unavailable,
    UnavailableError,
    Value,
    as_tensor,
)

_ROLES: dict[str, Role] = {
    **dict.fromkeys(PLACEHOLDERS, "input"),
    **dict.fromkeys(("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"), "control"),
}
"""The roles of the nodes that play a part without being converted."""


@dataclass(frozen=True, kw_only=True)
class TensorFlowScope(Scope):
    operators: TensorFlowOperators
    reader: TensorReader = field(default_factory=TensorReader)
    constants: dict[GraphStep, Value] = field(default_factory=dict)

    def declare(self, steps: Iterable[GraphStep]) -> None:
        for step in steps:
            name, reads = self.prefix + step.name, [self.prefix + x.step for x in step.inputs]
            self.context.log.declare(name, step.op, reads, [name], _ROLES.get(step.op, "unused"))

    def run(self, body: Body, args: Sequence[Value], results: Sequence[Port]) -> list[Value]:
        operators = self.operators
        steps, checks = operators.needed(body, results), set(operators.checks(body))
        for_results = set(body.in_order(results) if checks else steps)
        values = dict(zip(body.parameters, args, strict=True))
        used: dict[str, set[int]] = defaultdict(set)
        for port in chain(results, *(step.inputs for step in steps)):
            if port not in values:
                used[port.step].add(port.number)
        self.declare(steps)
        for step in steps:
            name, inputs = self.prefix + step.name, [values[x] for x in step.inputs]
            recover = partial(self._recover, step, inputs, used[step.name], values)
            with (
                self.surviving(name, [x.step for x in step.inputs], [step.name], recover),
                self.converting(name, step.op, partial(self._validate, step)),
            ):
                convert = self._convert if step in for_results else self._convert_for_check
                outputs = convert(step, inputs, used[step.name])
                if current_survey():
                    if step in for_results:
                        self._record_loss(step, inputs, outputs)
                elif step in checks and isinstance(outputs, Unavailable):
                    warnings.warn(f"node '{name}' is not checked: {outputs.reason}", stacklevel=1)
                results_used = {Port(step.name, n): _output(outputs, n) for n in used[step.name]}
                values.update(results_used)
                self.context.log.converted(name, inputs, results_used.values())
        return [values[port] for port in results]

    def _record_loss(self, step: GraphStep, inputs: Sequence[Value], outputs: object) -> None:
        """In a survey, record why a needed step has no value, so that it gets stand-ins."""
        if is_variable(step) or not self.operators.is_supported(step.op):
            # The scan has listed it. A string constant that it reads is no further cause.
            refuse(x.reason for x in inputs if _is_cause(x) and x.text is None)
            raise ReportedError
        if isinstance(outputs, Unavailable) and outputs in inputs:
            refuse(x.reason for x in inputs if _is_cause(x))
            raise ReportedError

    def _recover(
        self,
        step: GraphStep,
        inputs: Sequence[Value],
        used: Collection[int],
        values: dict[Port, Value],
    ) -> bool:
        """A graph seldom states shapes, so each stand-in has that of the node's first input."""
        types: Sequence[int] = ()
        if step.node is not None and (definition := self.operators.definition(step.op)):
            with suppress(ModelError):
                types = definition.output_types(step.node)
        like = next((x for x in inputs if isinstance(x, Tensor)), None)
        for n in used:
            dtype = numeric_type(types[n]) if n < len(types) else like.dtype if like else None
            stand_in = (
                None
                if dtype is None
                else self.stand_in(step.name, dtype, like.shape if like else ())
            )
            values[Port(step.name, n)] = stand_in or REPORTED
        return False

    def _convert_for_check(
        self, step: GraphStep, inputs: list[Value], used: Collection[int]
    ) -> Sequence[Value] | Unavailable:
        """No result needs this step, so the model is not refused if nnopt cannot compute it."""
        try:
            return self._convert(step, inputs, used)
        except (LimitError, UndeterminedError, VariesInLoopError):
            raise
        except (UnavailableError, ReportedError) as error:
            return Unavailable(str(error))
        except UnsupportedError as error:
            return self._unavailable(step, error)

    def _convert(
        self, step: GraphStep, inputs: list[Value], used: Collection[int]
    ) -> Sequence[Value] | Unavailable:
        operators = self.operators
        self.context.count_node()
        if is_variable(step) or not operators.is_supported(step.op):
            return self._unavailable(step, "it is not supported")
        if step.op in PLACEHOLDERS:
            return self._unavailable(step, "it is needed, but is not an input of a numeric type")
        if step.op == INSIDE_LOOP:
            raise ModelError("it has no value outside its loop")
        if step.op in ("Const", "HostConst"):
            return [self._constant(step)]
        if step.op in FORWARDING:
            return inputs if step.op == "IdentityN" else inputs[:1]
        if operators.is_function(step.op):
            return self._function(step, operators.function(step.op))(inputs, used)
        return self._apply(self._converter(step), step, inputs, frozenset(used))

    def _converter(self, step: GraphStep) -> Converter[Value]:
        usual = CONVERTERS.find(step.op, 1)
        if usual is None or (step.op in COMPLEX_FORMS and self._is_complex(step)):
            return COMPLEX_FORMS[step.op]
        if usual.takes != Takes.ANYTHING and step.op not in LINEAR_OPS and self._is_complex(step):
            raise UnsupportedError("it is not supported on complex numbers")
        return usual

    def _is_complex(self, step: GraphStep) -> bool:
        """Whether an input or an output of the node is complex."""
        if step.node is None or (definition := self.operators.definition(step.op)) is None:
            return False
        codes = chain(definition.input_types(step.node), definition.output_types(step.node))
        return any(part_type(code) is not None for code in codes)

    def _validate(self, step: GraphStep) -> None:
        if step.node is not None and (definition := self.operators.definition(step.op)):
            definition.check_types(step.node)

    def _unavailable(self, step: GraphStep, reason: object) -> Unavailable:
        return Unavailable(f"node '{self.prefix}{step.name}' ({step.op}): {reason}")

    def _constant(self, step: GraphStep) -> Value:
        if step not in self.constants:
            value = None if step.node is None else step.node.attr.get("value")
            if value is None or not value.HasField("tensor"):
                raise ModelError("the attribute 'value' must hold a tensor")
            try:
                if part_type(value.tensor.dtype) is None:
                    element_type(value.tensor.dtype)
            except UnsupportedError as error:
                text = b" ".join(value.tensor.string_val).decode(errors="replace")
                return replace(self._unavailable(step, error), text=text)
            with self.context.at_top():
                self.constants[step] = self.reader.build(value.tensor, step.name)
        return self.constants[step]

    def _function(self, step: GraphStep, body: Body) -> Function:
        prefix = self.prefix if step.node is None else f"{self.prefix}{step.name}/"
        body, stops = self.operators.structured(body), frozenset(body.parameters)
        results = [body.source_of(port, stops) for port in body.results]
        return _BodyFunction(body.parameters, results, body, replace(self, prefix=prefix))

    def _apply(
        self,
        converter: Converter[Value],
        step: GraphStep,
        inputs: list[Value],
        used: frozenset[int],
    ) -> Sequence[Value] | Unavailable:
        def view(outputs: int) -> Node:
            name = self.prefix + step.name
            return Node(name, step.op, self.context, self.iterations, outputs, used)

        if step.node is None:
            return converter(view(max(used, default=-1) + 1), [inputs], self._bodies(step))
        passes_values_on = converter.takes == Takes.ANYTHING
        if not passes_values_on and (lost := [x for x in inputs if isinstance(x, Unavailable)]):
            return lost[0]
        definition = self.operators.definition(step.op)
        if definition is None:
            raise UnsupportedError("this version of TensorFlow does not know the op")
        _check_inputs(inputs, definition.input_types(step.node))
        types = definition.output_types(step.node)
        if max(used, default=-1) >= len(types):
            raise ModelError(f"its output {max(used)} is read, but it has only {len(types)}")
        attributes = self._attributes(converter, step, definition)

        def call(args: Sequence[Value]) -> Sequence[Value]:
            return converter(view(len(types)), definition.grouped(step.node, args), attributes)

        if passes_values_on:
            return call(inputs)
        if step.op not in CONVERTERS or self._is_complex(step):
            if step.op in LINEAR_OPS:
                return list(map(_typed, part_by_part(call, inputs), types))
            check_complex_inputs(converter, inputs)
            return list(map(_typed, call(inputs), types))
        tensors = [as_tensor(x, "input") for x in inputs]
        if converter.takes == Takes.WIDE:
            tensors = [x.cast(widened(x.dtype)) for x in tensors]
        return [
            as_tensor(x, "output").declared_as(element_type(code)) if number in used else x
            for number, (x, code) in enumerate(zip(call(tensors), types, strict=False))
        ]

    def _bodies(self, step: GraphStep) -> dict[str, Any]:
        return {
            name: self._function(step, x)
            if isinstance(x, Body)
            else [self._function(step, body) for body in x]
            for name, x in step.bodies.items()
        }

    def _attributes(
        self, converter: Converter[Value], step: GraphStep, definition: Definition
    ) -> dict[str, Any]:
        node: NodeDef = step.node
        taken = converter.attributes.intersection(definition.attributes)
        others = set(node.attr).difference(taken, definition.implied, converter.ignores)
        others = {x for x in others if not x.startswith("_")}  # Notes to TensorFlow's own runtime.
        for name in sorted(others):
            if name not in definition.attributes:
                raise AttributeFault(f"there is no attribute '{name}'")
        refuse_attributes(name for name in others if not definition.is_default(node, name))
        return {name: self._plain(step, definition, name) for name in taken}

    def _plain(self, step: GraphStep, definition: Definition, name: str) -> Any:
        value, kind = definition.attribute(step.node, name), definition.field(name)

        def read(item: Any) -> Any:
            match kind:
                case "s":
                    return item.decode(errors="replace")
                case "type":
                    return element_type(item)
                case "shape":
                    return partial_shape(item)
                case "tensor":
                    return self.reader.read(item)
                case "func":
                    return self._function(step, self.operators.function(item.name))
            return item

        if definition.attributes[name].type.startswith("list("):
            return [read(item) for item in getattr(value.list, kind)]
        return read(getattr(value, kind))


def _is_cause(x: Value) -> TypeGuard[Unavailable]:
    return isinstance(x, Unavailable) and x is not REPORTED and x is not UNWANTED


def _output(outputs: Sequence[Value] | Unavailable, number: int) -> Value:
    if isinstance(outputs, Unavailable):
        return outputs
    if number >= len(outputs):
        raise UnsupportedError(f"its output {number} is read, but it gives no such output")
    return outputs[number]


def _typed(x: Value, code: int) -> Value:
    assert isinstance(x, Tensor | Complex)
    part = part_type(code)
    return declared_as(x, element_type(code) if part is None else part, part is not None)


def _check_inputs(inputs: Sequence[Value], types: Sequence[int]) -> None:
    if len(inputs) != len(types):
        raise ModelError(f"it takes {len(types)} input{'s' * (len(types) != 1)}, not {len(inputs)}")
    for position, (x, code) in enumerate(zip(inputs, types, strict=True)):
        if isinstance(x, Tensor | Complex) and isinstance(x, Complex) == (part_type(code) is None):
            raise ModelError(f"its input {position} has the wrong element type")
        if isinstance(x, Tensor) and (dtype := numeric_type(code)) is not None and x.dtype != dtype:
            raise ModelError(f"its input {position} is declared as {dtype}, but is {x.dtype}")


@dataclass(frozen=True)
class _BodyFunction(Function):
    body: Body
    scope: TensorFlowScope

    def sources(self, wanted: Collection[int]) -> set[Port]:
        results = [self.body.results[n] for n in wanted]
        steps = self.scope.operators.needed(self.body, results)
        return {port for step in steps for port in step.inputs}.union(results)

    def run(
        self, args: Sequence[Value], wanted: Sequence[int], iteration: Tensor | None
    ) -> list[Value]:
        scope = self.scope.enter((self.scope.prefix, self.body), iteration)
        return scope.run(self.body, args, [self.body.results[n] for n in wanted])
