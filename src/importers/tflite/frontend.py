"""The frontend for TFLite models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.nn.encodings import Side, state_encodings
from nnopt.dialects.nn.layouts import image_layouts
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import declare_states
from nnopt.importers.context import ImportContext
from nnopt.importers.diagnostics import blaming, refuse_unsupported
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.inputs import bind_inputs
from nnopt.importers.tensorflow.values import as_tensor
from nnopt.importers.tflite.interface import Interface
from nnopt.importers.tflite.model import CUSTOM, Subgraph, TFLiteModel
from nnopt.importers.tflite.registry import COMPLEX_FORMS, CONVERTERS
from nnopt.importers.tflite.scope import TFLiteScope
from nnopt.importers.tflite.states import States
from nnopt.importers.tflite.variables import PureModel, without_variables
from nnopt.importers.traversal import scan_operators

_FLEX_ADVICE = (
    ". Flex operators call into TensorFlow; give the SavedModel or Keras model that the file was "
    "made from, or convert it with a fixed batch size and no SELECT_TF_OPS"
)


@dataclass(frozen=True)
class TFLiteFrontend(Frontend):
    model: TFLiteModel
    signature: str | None
    fixed: Specialization
    finish: Callable[[ModuleOp], None]
    """Runs on each module that is imported."""

    @cached_property
    def interface(self) -> Interface:
        return Interface.of(self.model, self.signature, self.fixed.outputs)

    @cached_property
    def pure(self) -> PureModel:
        pure = without_variables(self.model, self.interface.graph, self.interface.outputs.values())
        _check_operators(
            pure.model, replace(pure.entry, outputs=(*pure.outputs, *pure.updates.values()))
        )
        return pure

    def inputs(self) -> list[Declared]:
        return [self.interface.declared(name) for name in self.interface.inputs]

    def outputs(self) -> dict[str, Declared | None]:
        return dict.fromkeys(self.interface.outputs)

    def apart_from(self, source: object) -> TFLiteFrontend:
        return self

    def with_stated_sizes(self) -> TFLiteFrontend:
        """Fix the sizes that LiteRT uses unless told to resize. The user's sizes take priority."""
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

    def specialize(self, bindings: InputBindings) -> Imported:
        interface, pure, context = self.interface, self.pure, ImportContext()
        carried = States(context, [*interface.inputs, *interface.outputs])
        scope = TFLiteScope(context=context, model=pure.model, states=carried)
        with context.building():
            inputs = bind_inputs(context, self.inputs(), self.fixed, bindings)
            given = {interface.inputs[name]: x for name, (x,) in inputs.items()}
            values = scope.run(pure.entry, given, [*pure.outputs, *pure.updates.values()])
            results = (as_tensor(x, "output") for x in values)
            outputs = {name: next(results) for name in interface.outputs}
            states = carried.outputs(dict(zip(pure.updates, results, strict=True)))
        outputs |= {state.output: value for state, value in states.items()}
        made = {
            name: pure.entry.tensors[n].name
            for name, n in zip(interface.outputs, pure.outputs, strict=True)
        }
        module = context.module(outputs, made)
        declare_states(module, states)
        encodings = self._encodings(nn.Graph.of(module))
        state_encodings(module, encodings)
        self.finish(module)
        state_encodings(module, encodings)  # The file knows better than what a pass infers.
        return Imported(module, {}, tuple(outputs))

    def _encodings(self, graph: nn.Graph) -> dict[tuple[Side, str], QuantParams]:
        interface, layouts = self.interface, image_layouts(graph)
        sides: dict[Side, Mapping[str, int]] = {
            "input": {name: n for name, n in interface.inputs.items() if name in graph.inputs},
            "output": interface.outputs,
        }
        return {
            (side, name): replace(qparams, layout=layouts.get(name))
            for side, tensors in sides.items()
            for name, number in tensors.items()
            if (qparams := interface.graph.tensors[number].qparams)
        }


def _check_operators(model: TFLiteModel, entry: Subgraph) -> None:
    def nodes_of(graph: Subgraph) -> Iterator[tuple[str, str | None, list[Subgraph]]]:
        for operator in graph.needed_for(graph.outputs)[0]:
            with blaming(operator.name, operator.op):
                callees = [model.subgraph(number) for number in operator.subgraphs]
            is_supported = operator.op in CONVERTERS or operator.op in COMPLEX_FORMS
            yield operator.name, None if is_supported else operator.op, callees

    unsupported = scan_operators(entry, nodes_of)
    has_flex = any(op.startswith(f"{CUSTOM}Flex") for op in unsupported)
    refuse_unsupported(unsupported, _FLEX_ADVICE if has_flex else "")
