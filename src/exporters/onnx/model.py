"""A whole module as an ONNX model, in memory or in a file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.encodings import report_as_metadata
from nnopt.dialects.nn.labels import labels_for
from nnopt.dialects.nn.signature import describe_tensor, input_symbols
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import OutputError, UnsupportedError, UsageError
from nnopt.exporters.onnx.labels import add_labels
from nnopt.exporters.onnx.writer import GraphWriter, Names, Shared, all_nodes
from nnopt.support.weight_files import WeightsFormat, write_with_weights
from nnopt.transforms.fuse import dissolve_groups
from nnopt.transforms.insertion import building_after, building_before
from nnopt.transforms.integer.pairs import restore_pairs

MAX_MESSAGE = (1 << 31) - (1 << 20)
"""A protobuf holds 2 GiB, less some room for the records around the weights."""

_SMALL = 1024
"""Bytes. Such constants stay in the model, since shape inference reads no external data."""

_PAGE = 1 << 12
_PRODUCER = "nnopt"


def export_model(module: ModuleOp) -> ModelProto:
    """The model with its weights inside. The module is left as it is."""
    model, constants = _without_constants(module)
    if not _fits(model, constants):
        raise UsageError("the model is over 2 GiB, so its weights need a file; write it with -o")
    return _with_constants(model, constants)


def save_model(module: ModuleOp, path: Path) -> None:
    """Past what one protobuf holds, the weights go to a file named `path` plus `.data`."""
    model, constants = _without_constants(module)
    external: list[TensorProto] = []

    def write_data(draft: Path) -> None:
        with draft.open("wb") as file:
            for name in [name for name, array in constants.items() if array.nbytes > _SMALL]:
                array = constants.pop(name)
                raw = _packed(array)
                file.write(bytes(-file.tell() % _PAGE))  # Runtimes map what starts on a page.
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=element)
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in {"offset": file.tell(), "length": len(raw)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                external.append(tensor)
                file.write(raw)

    def write_model(draft: Path, data: str | None) -> None:
        for tensor in external:
            tensor.external_data.add(key="location", value=data)
        draft.write_bytes(_with_constants(model, constants).SerializeToString())

    fits = _fits(model, constants)
    if not fits and path.exists() and not path.is_file():
        raise OutputError(f"cannot write {path}: a model over 2 GiB needs a plain file")
    form = WeightsFormat(".data", _is_ours)
    write_with_weights(path, form, None if fits else write_data, write_model)


def _is_ours(model: Path, data: Path) -> bool:
    """Tell whether nnopt wrote the file. The producer follows the IR version's two bytes."""
    producer = ModelProto(producer_name=_PRODUCER).SerializeToString()
    with model.open("rb") as file:
        return bool(file.read(2 + len(producer))[2:] == producer)


def _packed(array: Array) -> bytes:
    """Return a tensor's bytes as ONNX stores them, with the types of under a byte packed."""
    return array.tobytes() if array.itemsize > 1 else numpy_helper.from_array(array).raw_data


def _fits(model: ModelProto, constants: Mapping[str, Array]) -> bool:
    weights = sum(array.nbytes + len(name) + 64 for name, array in constants.items())
    return bool(model.ByteSize() + weights <= MAX_MESSAGE)


def _with_constants(model: ModelProto, constants: Mapping[str, Array]) -> ModelProto:
    for name, array in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _without_constants(module: ModuleOp) -> tuple[ModelProto, dict[str, Array]]:
    if (stage := Stage.of(module)) != Stage.NN:
        raise UsageError(f"ONNX is written from the nn stage, and the module is at {stage}")
    graph = nn.Graph.of(_starting_from_zeros(_with_pairs(module)))
    types = {name: nn.type_of(value) for name, value in graph.inputs.items()}
    symbols = {
        symbol: (name, tensor.shape.index(index.symbol(symbol)))
        for name, tensor in reversed(types.items())
        for symbol in input_symbols({name: tensor})
    }
    shared = Shared(Names([*graph.inputs, *graph.outputs]), symbols, _leaders(graph))
    shared.values.update({value: name for name, value in graph.inputs.items()})
    writer = GraphWriter(shared)
    _name_outputs(writer, graph, list(map(writer.after_checks, writer.write(graph.block))))
    proto = writer.graph(
        graph.function.sym_name.data,
        [writer.describe(*item) for item in types.items()],
        [writer.describe(name, nn.type_of(value)) for name, value in graph.outputs.items()],
    )
    opsets = [helper.make_opsetid("", shared.opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, graph=proto
    )
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in sorted(shared.domains))
    model.producer_name = _PRODUCER
    specs = (describe_tensor(name, nn.type_of(value)) for name, value in graph.outputs.items())
    add_labels(model, labels_for(module, specs), shared.tensor_names)
    nodes = (node.SerializeToString() for node in model.graph.node)
    helper.set_model_props(model, report_as_metadata(module, nodes))
    used = {name for node in all_nodes(proto.node) for name in node.input}
    return model, {name: array for name, array in shared.constants.items() if name in used}


def _with_pairs(module: ModuleOp) -> ModuleOp:
    """ONNX spells an integer layer as a float one between quantize and dequantize nodes."""
    if not any(isinstance(op, nn.QuantizedOp) for op in module.walk()):
        return module
    graph = nn.Graph.of(copy := module.clone())
    dissolve_groups(graph)
    restore_pairs(graph)
    return copy


def _starting_from_zeros(module: ModuleOp) -> ModuleOp:
    """ONNX cannot say what a state starts as, so quantized bytes travel less their zero point."""
    if not (shifted := [state for state in states_of(module) if state.fill]):
        return module
    graph = nn.Graph.of(copy := module.clone())
    outputs = graph.outputs
    with building_before(graph.terminator):
        for state in shifted:
            outputs[state.output] = (Tensor(outputs[state.output]) - state.fill).value
    graph.set_outputs(outputs)
    with building_after(graph.block.args[-1]):
        for state in shifted:
            uses = list(graph.inputs[state.input].uses)
            quantized = Tensor(graph.inputs[state.input]) + state.fill
            for use in uses:
                use.operation.operands[use.index] = quantized.value
    return copy


def _leaders(graph: nn.Graph) -> dict[str, Operation]:
    def importance(op: Operation) -> tuple[bool, bool]:
        is_view = isinstance(op, nn.TransposeOp | nn.ReshapeOp | nn.SliceOp | nn.BroadcastOp)
        return not is_view, not isinstance(op, nn.ElementwiseOp | nn.WinogradOp)

    ops = sorted(
        (op for op in graph.block.walk() if not isinstance(op, nn.FusedOp)), key=importance
    )
    return {name: op for op in ops for name in provenance.sources(op)[:1]}


def _name_outputs(writer: GraphWriter, graph: nn.Graph, results: list[str]) -> None:
    """A node's result takes the output's name. An input, a constant or a repeat needs a copy."""
    made, inputs = {name for node in writer.nodes for name in node.output}, graph.inputs
    renamed: dict[str, str] = {}
    for name, result in zip(graph.outputs, results, strict=True):
        if name in inputs and result != name:
            raise UnsupportedError(f"ONNX cannot give the name '{name}' to an input and an output")
        if name not in inputs:
            is_free = result in made and result not in renamed
            renamed[result if is_free else writer.node("Identity", result)] = name
    for node in all_nodes(writer.nodes):
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
