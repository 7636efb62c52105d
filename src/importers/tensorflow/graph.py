"""Importing a whole graph: its inputs, its nodes and its outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.causes import (
    ReportedError,
    current_survey,
    end_survey,
    refuse,
    reporting_every_cause,
)
from nnopt.importers.context import ImportContext
from nnopt.importers.frontend import Declared, InputBindings
from nnopt.importers.inputs import bind_inputs
from nnopt.importers.tensorflow.frames import with_loops
from nnopt.importers.tensorflow.interface import (
    choose_outputs,
    declare_input,
    find_inputs,
    find_outputs,
)
from nnopt.importers.tensorflow.operators import TensorFlowOperators, refuse_scanned
from nnopt.importers.tensorflow.protos import GraphDef
from nnopt.importers.tensorflow.scope import TensorFlowScope
from nnopt.importers.tensorflow.structure import Body, Port, steps_of
from nnopt.importers.tensorflow.values import REPORTED, UnavailableError, Value, available


class Importer:
    """A graph with its inputs and outputs settled, and with nothing converted yet."""

    def __init__(
        self,
        graph: GraphDef,
        inputs: Mapping[str, str] | None,
        outputs: Mapping[str, str] | None,
        fixed: Specialization,
        fed: Collection[str] = (),
    ) -> None:
        """`fed` names placeholders whose defaults are not to be used."""
        self.operators, self.fixed = TensorFlowOperators(graph), fixed
        nodes = self.nodes = steps_of(graph.node)
        steps, given, defaults = with_loops(nodes), _ports(inputs or {}), dict[str, Port]()
        if fixed.outputs is not None:
            self.outputs = choose_outputs(fixed.outputs, given | _ports(outputs or {}))
        elif outputs is not None:
            self.outputs = _ports(outputs)
        else:
            self.outputs = find_outputs(nodes, self.operators)
        if not (results := tuple(self.outputs.values())):
            raise ModelError("the graph has no outputs: no node ends it with a numeric tensor")
        if inputs is None:
            given, defaults = find_inputs(steps, results, {*fixed.shapes, *fed}, self.operators)
        self.body = Body(steps, tuple(given.values()), results)
        self.unsupported = self.operators.scan(self.body)

        def declared(name: str, port: Port) -> Declared:
            return declare_input(name, port, nodes, self.operators, graph.versions.producer)

        self.input_names, self.inputs, self.refused_inputs = (
            list(given),
            dict[str, Declared](),
            dict[str, str](),
        )
        for name, port in given.items():
            try:
                self.inputs[name] = declared(name, port)
            except UnsupportedError as error:
                self.refused_inputs[name] = str(error)
        self.overridable = [replace(declared(*x), has_default=True) for x in defaults.items()]

    @reporting_every_cause
    def build(self, bindings: InputBindings) -> ModuleOp:
        if current_survey():
            refuse_scanned(self.unsupported)
        refuse(self.refused_inputs.values())
        context, body = ImportContext(), self.operators.structured(self.body)
        scope = TensorFlowScope(context=context, operators=self.operators)
        scope.declare(self.nodes.values())
        try:
            with context.building():
                inputs = bind_inputs(context, list(self.inputs.values()), self.fixed, bindings)
                args = [inputs[x][0] if x in inputs else REPORTED for x in self.input_names]
                results = scope.run(body, args, body.results)
                if current_survey():
                    refuse(filter(None, map(_output_fault, self.outputs, results)))
                end_survey()
                tensors = dict(zip(self.outputs, map(_output, self.outputs, results), strict=True))
        except (UnavailableError, UndeterminedError):
            refuse_scanned(self.unsupported)
            raise
        return context.module(tensors, {name: port.step for name, port in self.outputs.items()})


def _output(name: str, value: Value) -> Tensor:
    if not isinstance(tensor := available(value), Tensor):
        raise UnsupportedError(f"the output '{name}' is a list; stack it into a tensor")
    return tensor


def _output_fault(name: str, value: Value) -> str | None:
    try:
        _output(name, value)
    except UnsupportedError as error:
        return str(error)
    except ReportedError:
        pass
    return None


def _ports(tensors: Mapping[str, str]) -> dict[str, Port]:
    return {name: Port.parse(tensor) for name, tensor in tensors.items()}
