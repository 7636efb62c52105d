"""A TFLite model as a family of modules, one for each case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import Encoding
from nnopt.abi.names import respelled
from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import building, constant
from nnopt.dialects.nn.encodings import Side, state_encodings
from nnopt.dialects.nn.layouts import image_layouts
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import declare_states
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.tensorflow.values import as_tensor
from nnopt.importers.tflite.census import check_operators
from nnopt.importers.tflite.interface import Interface
from nnopt.importers.tflite.model import Model
from nnopt.importers.tflite.scope import Scope, Session
from nnopt.importers.tflite.variables import PureModel, without_variables


@dataclass(frozen=True)
class TFLiteFrontend(Frontend):
    model: Model
    signature: str | None
    fixed: Specialization
    finish: Callable[[ModuleOp], None]
    """Runs on the module of each case."""

    @cached_property
    def interface(self) -> Interface:
        return Interface.of(self.model, self.signature, self.fixed.outputs)

    @cached_property
    def pure(self) -> PureModel:
        pure = without_variables(self.model, self.interface.graph, self.interface.outputs.values())
        check_operators(pure.model, pure.entry, [*pure.outputs, *pure.updates.values()])
        return pure

    def inputs(self) -> list[Declared]:
        return [self.interface.declared(name) for name in self.interface.inputs]

    def outputs(self) -> dict[str, Declared | None]:
        return dict.fromkeys(self.interface.outputs)

    def apart_from(self, source: object) -> TFLiteFrontend:
        return self

    def with_stated_sizes(self) -> TFLiteFrontend:
        """Those that LiteRT uses unless it is told to resize. What the user fixed comes first."""
        declared, interface = {x.name: x.shape or () for x in self.inputs()}, self.interface
        stated = {
            symbol: number
            for name, shape in declared.items()
            for size, number in zip(shape, interface.tensor(name).shape, strict=True)
            for symbol in index.symbols(size)
            if number > 0
        }
        dims = stated | self.fixed.symbol_values(declared)
        return replace(self, fixed=replace(self.fixed, dims=dims))

    def case(self, givens: InputBindings) -> Imported:
        interface, pure, shapes = self.interface, self.pure, self._shapes(givens)
        session = Session(pure.model, [*interface.inputs, *interface.outputs])
        with building(session.top.add_op, observe=session.knowledge.note):
            given = {
                interface.inputs[x.name]: constant(givens.constants[x.name], x.dtype, x.name)
                if x.name in givens.constants
                else session.knowledge.add_input(session.top, x.name, x.dtype, shapes[x.name])
                for x in self.inputs()
            }
            values = Scope(session).run(pure.entry, given, [*pure.outputs, *pure.updates.values()])
            results = (as_tensor(x, "output") for x in values)
            outputs = {name: next(results).value for name in interface.outputs}
            states = session.states.outputs(dict(zip(pure.updates, results, strict=True)))
        outputs |= {state.output: value for state, value in states.items()}
        graph = nn.Graph.around(session.top, [*session.knowledge.input_names.values()], outputs)
        graph.dce()
        made = {
            name: pure.entry.tensors[n].name
            for name, n in zip(interface.outputs, pure.outputs, strict=True)
        }
        module = session.log.attach(ModuleOp([graph.function]), made)
        declare_states(module, states)
        encodings = self._encodings(graph)
        state_encodings(module, encodings)
        self.finish(module)
        state_encodings(module, encodings)  # The file knows better than what a pass infers.
        return Imported(module, {}, tuple(outputs))

    def _shapes(self, givens: InputBindings) -> dict[str, Shape]:
        declared = {x.name: x.shape or () for x in self.inputs()}
        exact = {
            name: [index.static(size) for size in form[0]]
            for name, form in givens.forms.items()
            if isinstance(form, tuple)
        }
        fixed = replace(self.fixed, shapes=respelled(self.fixed.shapes, declared) | exact)
        sizes = fixed.symbol_values(declared)
        return {
            name: tuple(index.bind_symbols(size, sizes) for size in shape)
            for name, shape in declared.items()
        }

    def _encodings(self, graph: nn.Graph) -> dict[tuple[Side, str], Encoding]:
        interface, layouts = self.interface, image_layouts(graph)
        sides: dict[Side, Mapping[str, int]] = {
            "input": {name: n for name, n in interface.inputs.items() if name in graph.inputs},
            "output": interface.outputs,
        }
        return {
            (side, name): Encoding(qparams.scale, qparams.zero_point, layouts.get(name))
            for side, tensors in sides.items()
            for name, number in tensors.items()
            if (qparams := interface.graph.tensors[number].qparams)
        }
