"""Importing a whole model: its inputs, its nodes and its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnx import ModelProto

from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.labels import declare_labels
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.unread_inputs import declare_unread
from nnopt.errors import ModelError
from nnopt.importers.causes import doubt, end_survey, reporting_every_cause
from nnopt.importers.context import ImportContext
from nnopt.importers.frontend import Imported, InputBindings, Length, item_name, packed_names
from nnopt.importers.inputs import bind_inputs
from nnopt.importers.lists import PackedList
from nnopt.importers.onnx import channel_blocks
from nnopt.importers.onnx.interface import declared_inputs, find_unread
from nnopt.importers.onnx.labels import Strings
from nnopt.importers.onnx.operators import OnnxOperators
from nnopt.importers.onnx.scope import OnnxScope
from nnopt.importers.onnx.structure import check_names
from nnopt.importers.onnx.tensors import ExternalData, OnnxTensorReader
from nnopt.importers.onnx.values import ABSENT, TensorSequence, Value


@reporting_every_cause
def import_model(
    model: ModelProto, external: ExternalData, fixed: Specialization, bindings: InputBindings
) -> Imported:
    graph = model.graph
    symbols = (dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim)
    check_names(
        graph.node, *symbols, *(x.name for x in (*graph.input, *graph.output, *graph.initializer))
    )
    outputs = tuple(
        dict.fromkeys([x.name for x in graph.output] if fixed.outputs is None else fixed.outputs)
    )
    if not outputs:
        raise ModelError("the model has no outputs")
    context, operators, reader = ImportContext(), OnnxOperators(model), OnnxTensorReader(external)
    scope = OnnxScope(context=context, operators=operators, reader=reader, opsets=operators.opsets)
    if channel_blocks.DOMAIN in operators.opsets:
        scope = replace(scope, block_size=channel_blocks.block_size_of(graph, reader))
    scope.add_initializers(graph)
    scope.values.update({x.name: None for x in graph.input if x.name not in scope.stored})
    nodes = scope.needed_nodes(graph.node, outputs)
    operators.check(nodes)

    inputs = declared_inputs(model, fixed)
    inputs = [x for x in inputs if not x.has_default or x.name in bindings.forms]
    unread = find_unread(inputs, nodes, outputs)
    doubt(x.name for x in inputs if x.refusal)

    with context.building():
        bound = bind_inputs(context, inputs, fixed, bindings)
        for x in inputs:
            if bindings.forms.get(x.name) == "absent":
                scope.values[x.name] = ABSENT
            else:
                items = tuple(Strings(t.value) if x.dtype.hasobject else t for t in bound[x.name])
                scope.values[x.name] = TensorSequence(items) if x.is_sequence else items[0]
        tensors, lengths = _as_outputs(dict(zip(outputs, scope.run(nodes, outputs), strict=True)))
    end_survey()
    sources = {name: name if name in outputs else name.rpartition("[")[0] for name in tensors}
    module = context.module(tensors, sources)
    declare_unread(module, unread)
    texts = [x.name for x in inputs if x.dtype.hasobject and bound[x.name]]
    declare_labels(module, scope.vocabulary.labels(texts, tensors))
    return Imported(module, lengths, outputs)


def _as_outputs(values: Mapping[str, Value]) -> tuple[dict[str, Tensor], dict[str, Length]]:
    tensors: dict[str, Tensor] = {}
    lengths: dict[str, Length] = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif not isinstance(value, TensorSequence):
            lengths[name] = None
        elif isinstance(items := value.outputs(), PackedList):
            lengths[name] = "packed"
            tensors.update(zip(packed_names(name), items.flattened(), strict=True))
        else:
            lengths[name] = len(items)
            tensors.update({item_name(name, n): item for n, item in enumerate(items)})
    return tensors, lengths
