"""Importing a whole graph: its inputs, its nodes and its outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.names import respelled
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, building, constant
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.frontend import Declared
from nnopt.importers.tensorflow.frames import with_loops
from nnopt.importers.tensorflow.interface import (
    choose_outputs,
    declare_input,
    find_inputs,
    find_outputs,
)
from nnopt.importers.tensorflow.operators import Census, Operators
from nnopt.importers.tensorflow.protos import GraphDef
from nnopt.importers.tensorflow.scope import Scope, Session
from nnopt.importers.tensorflow.structure import Body, Port, steps_of
from nnopt.importers.tensorflow.values import UnavailableError, available


def import_graph(
    graph: GraphDef,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    fixed: Specialization | None = None,
    constants: Mapping[str, Array] | None = None,
) -> ModuleOp:
    """`inputs` and `outputs` map the names that users see to tensors, and are found if not given.

    `constants` holds the values of inputs on which the graph's structure depends.
    """
    return Importer(graph, inputs, outputs, fixed or Specialization()).build(constants or {})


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
        self.operators, self.fixed = Operators(graph), fixed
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
        self.census = Census(self.operators)
        self.census.count(self.body)

        def declared(name: str, port: Port) -> Declared:
            return declare_input(name, port, nodes, self.operators, graph.versions.producer)

        self.inputs = {name: declared(name, port) for name, port in given.items()}
        self.overridable = [replace(declared(*x), has_default=True) for x in defaults.items()]

    def build(self, constants: Mapping[str, Array]) -> ModuleOp:
        session = Session(self.operators)
        session.declare(self.nodes.values())
        try:
            with building(session.top.add_op, observe=session.knowledge.note):
                tensors = self._convert(session, constants)
        except (UnavailableError, UndeterminedError):
            self.census.complain()
            raise
        names = list(session.knowledge.input_names.values())
        result = nn.Graph.around(session.top, names, {name: x.value for name, x in tensors.items()})
        result.dce()
        makers = {name: port.step for name, port in self.outputs.items()}
        return session.log.attach(ModuleOp([result.function]), makers)

    def _convert(self, session: Session, constants: Mapping[str, Array]) -> dict[str, Tensor]:
        shapes = self._shapes(constants)
        args = [
            constant(constants[name], declared.dtype, name)
            if name in constants
            else session.knowledge.add_input(session.top, name, declared.dtype, shapes[name])
            for name, declared in self.inputs.items()
        ]
        body = self.operators.structured(self.body)
        tensors = {}
        for name, value in zip(
            self.outputs, Scope(session).run(body, args, body.results), strict=True
        ):
            if not isinstance(tensor := available(value), Tensor):
                raise UnsupportedError(f"the output '{name}' is a list; stack it into a tensor")
            tensors[name] = tensor
        return tensors

    def _shapes(self, constants: Mapping[str, Array]) -> dict[str, Shape]:
        given = {name: x.shape for name, x in constants.items()} | respelled(
            self.fixed.shapes, self.inputs
        )
        shapes = {
            name: tuple(given.get(name, ())) if x.shape is None else x.shape
            for name, x in self.inputs.items()
        }
        sizes = self.fixed.symbol_values(shapes)
        for name, declared in self.inputs.items():
            if declared.shape is None and name not in given:
                raise UndeterminedError(
                    f"input '{name}' has no declared rank; give it with --shape or shapes="
                )
        return {
            name: tuple(index.bind_symbols(size, sizes) for size in shape)
            for name, shape in shapes.items()
        }


def _ports(tensors: Mapping[str, str]) -> dict[str, Port]:
    return {name: Port.parse(tensor) for name, tensor in tensors.items()}
