"""The frontend for TFLite models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.nn.encodings import Side, attach_report, state_encodings
from nnopt.dialects.nn.layouts import image_layouts
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import declare_states
from nnopt.dialects.nn.tflite_rounding import declare_rounding
from nnopt.dialects.quantization_report import Report
from nnopt.importers.causes import end_survey, refuse, refuse_unsupported, reporting_every_cause
from nnopt.importers.context import ImportContext
from nnopt.importers.diagnostics import blaming
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.inputs import bind_inputs
from nnopt.importers.tensorflow.complex_numbers import Complex
from nnopt.importers.tensorflow.operators import is_built_in
from nnopt.importers.tensorflow.values import COMPLEX_OUTPUT, REPORTED, Value, as_tensor
from nnopt.importers.tflite.interface import Interface
from nnopt.importers.tflite.model import CUSTOM, Subgraph, TFLiteModel
from nnopt.importers.tflite.registry import COMPLEX_FORMS, CONVERTERS
from nnopt.importers.tflite.scope import TFLiteScope
from nnopt.importers.tflite.states import States
from nnopt.importers.tflite.variables import PureModel, without_variables
from nnopt.importers.traversal import scan_operators
from nnopt.names import respelled

_FLEX = f"{CUSTOM}Flex"


@dataclass(frozen=True)
class TFLiteFrontend(Frontend):
    model: TFLiteModel
    signature: str | None
    rounding: str
    fixed: Specialization
    finish: Callable[[ModuleOp], None]
    """Runs on each module that is imported."""

    @cached_property
    def interface(self) -> Interface:
        return Interface.of(self.model, self.signature, self.fixed.outputs)

    @cached_property
    def pure(self) -> PureModel:
        return without_variables(self.model, self.interface.graph, self.interface.outputs.values())

    def inputs(self) -> list[Declared]:
        return [*map(self._declared, self.interface.inputs)]

    def _declared(self, name: str) -> Declared:
        """As in LiteRT, an input can be resized, even along an axis that the file has fixed."""
        declared = self.interface.declared(name)
        given, shape = respelled(self.fixed.shapes, self.interface.inputs).get(name), declared.shape
        if given is None or shape is None or len(given) != len(shape):
            return declared
        pairs = zip(shape, given, strict=True)
        return replace(declared, shape=tuple(n if isinstance(x, int) else x for x, n in pairs))

    def can_resize(self, name: str) -> bool:
        """A state has the sizes of the first call, and the user's own sizes are meant to hold."""
        return not self.pure.updates and name not in respelled(self.fixed.shapes, [name])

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

    @reporting_every_cause
    def specialize(self, bindings: InputBindings) -> Imported:
        interface, pure, context = self.interface, self.pure, ImportContext()
        wanted = (*pure.outputs, *pure.updates.values())
        _check_operators(pure.model, replace(pure.entry, outputs=wanted))
        refusals = {name: x for name in interface.inputs if (x := interface.tensor(name).refusal)}
        refuse(refusals.values())
        carried = States(context, [*interface.inputs, *interface.outputs])
        scope = TFLiteScope(
            context=context, model=pure.model, states=carried, rounding=self.rounding
        )
        with context.building():
            declared = [self._declared(name) for name in interface.inputs if name not in refusals]
            inputs = bind_inputs(context, declared, self.fixed, bindings)
            given: dict[int, Value] = dict.fromkeys(interface.inputs.values(), REPORTED)
            given |= {interface.inputs[name]: x for name, (x,) in inputs.items()}
            values = scope.run(pure.entry, given, wanted)
            refuse(COMPLEX_OUTPUT for x in values if isinstance(x, Complex))
            end_survey()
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
        declare_rounding(module, self.rounding)
        encodings = self._encodings(nn.Graph.of(module))
        state_encodings(module, encodings)
        self.finish(module)
        if scope.float_reasons and (report := Report.of(module)):
            attach_report(module, report.with_reasons(scope.float_reasons))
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
    refuse_unsupported(unsupported, _flex_advice(unsupported))


def _flex_advice(unsupported: Collection[str]) -> str:
    if not (ops := [op.removeprefix(_FLEX) for op in unsupported if op.startswith(_FLEX)]):
        return ""
    if lacking := [op for op in ops if not is_built_in(op)]:
        return (
            f". Flex operators are TensorFlow's ops, and nnopt lacks {', '.join(lacking)} there too"
        )
    advice = ". Flex operators are TensorFlow's ops; give the SavedModel or Keras model instead"
    are_lists = all(op.startswith("TensorList") for op in ops)
    return advice + ", or convert it with a fixed batch size and no SELECT_TF_OPS" * are_lists
