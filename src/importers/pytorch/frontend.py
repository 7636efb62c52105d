"""The frontend for a PyTorch program: that of ONNX, with the weights taken from memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.nn.signature import Specialization
from nnopt.importers.onnx.frontend import OnnxFrontend
from nnopt.importers.onnx.reading import parse_model
from nnopt.importers.pytorch.conditions import add_conditions
from nnopt.importers.pytorch.library import require
from nnopt.sources import TorchGraph
from nnopt.sources.resolved import ResolvedSource
from nnopt.support.files import unwatched


class PyTorchFrontend(OnnxFrontend):
    def apart_from(self, source: object) -> PyTorchFrontend:
        return self  # It has its own graph, and holds copies of the weights.


def pytorch_frontend(
    source: ResolvedSource, fixed: Specialization, finish: Callable[[ModuleOp], None]
) -> PyTorchFrontend:
    graph = source.given if isinstance(source.given, TorchGraph) else _exported(source)
    model = parse_model(graph.onnx)
    inputs = list(model.graph.input)
    model.graph.ClearField("input")
    for value in inputs:
        if (weight := graph.weights.get(value.name)) is None:
            model.graph.input.append(value)
            continue
        tensor = model.graph.initializer.add(name=value.name, dims=weight.shape)
        tensor.data_type = value.type.tensor_type.elem_type
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=value.name)

    def finish_with_conditions(module: ModuleOp) -> None:
        add_conditions(module, graph.conditions)
        finish(module)

    # These are copies, since PyTorch may change the weights while the module lives.
    held = {name: x.flatten().view(np.uint8) for name, x in graph.weights.items()}
    return PyTorchFrontend(model, None, fixed, unwatched, finish_with_conditions, held=held)


def _exported(source: ResolvedSource) -> TorchGraph:
    require("torch")
    from nnopt.importers.pytorch.archive import load_program
    from nnopt.importers.pytorch.exporting import export_onnx
    from nnopt.importers.pytorch.interface import Interface, weights_of
    from nnopt.importers.pytorch.tensors import read_only_array

    program = load_program(source.path) if source.path else source.given
    interface = Interface.of(program)
    export = export_onnx(program, interface)
    updated = {interface.operands[position].name for position in export.updated}
    weights = {k: read_only_array(x) for k, x in weights_of(program).items() if k not in updated}
    return TorchGraph(export.onnx, weights, interface.conditions)
