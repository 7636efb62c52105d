"""A reader for each format. Importers are slow to load, so each reader loads only its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.artifacts.artifact import read_artifact, read_build
from nnopt.artifacts.kept_ir import restore
from nnopt.dialects import nn, storage
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import check_module_states, states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import ModelError, UsageError
from nnopt.importers.frontend import Frontend
from nnopt.importers.state_pairs import PairedFrontend, chosen_pairs, pair_states
from nnopt.options import Fixed
from nnopt.sources import Serialized, Source, is_proto, path_of, text_encoding
from nnopt.sources.sniff import Format, format_of
from nnopt.support import plugins
from nnopt.support.files import Watch, unwatched
from nnopt.transforms.integer.layers import form_integer_layers
from nnopt.transforms.keep_float32 import keep_float32

if TYPE_CHECKING:
    from onnx import ModelProto


def read(source: Source, fixed: Fixed, watch: Watch = unwatched) -> ModuleOp | Frontend:
    """A new module, or a family of them if the model's structure may depend on its inputs."""
    plugins.registry()  # Installed ones may bind operators.
    found = format_of(source)
    if found == Format.ARTIFACT:
        fixed = read_build(source).still_to_fix(fixed)
    if fixed.signature is not None and found not in (Format.SAVED_MODEL, Format.TFLITE):
        raise UsageError("only a SavedModel or a TFLite model has signatures to choose from")
    reader = _READERS[found]
    if (state := fixed.state) is None:
        return reader(source, fixed, watch)
    if fixed.outputs is not None:  # The state's own outputs are needed too.
        whole = reader(source, replace(fixed, outputs=None), watch)
        fed = (x for x in chosen_pairs(state, *_names(whole)) if x not in fixed.outputs)
        fixed = replace(fixed, outputs=(*fixed.outputs, *fed))
    model = reader(source, fixed, watch)
    if isinstance(model, Frontend):
        return PairedFrontend(model, state)
    pair_states(model, state)
    return model


def _names(model: ModuleOp | Frontend) -> tuple[list[str], list[str]]:
    """The names of the inputs, and those of the outputs."""
    if isinstance(model, Frontend):
        return [x.name for x in model.inputs()], list(model.outputs())
    graph = nn.Graph.of(model)
    return list(graph.inputs), list(graph.outputs)


def read_header(source: Source) -> Mapping[str, Any]:
    """What an ONNX model says of itself. The other formats say nothing."""
    if format_of(source) != Format.ONNX:
        return {}

    from nnopt.importers.onnx.header import header_of

    return header_of(_onnx_model(source))


def specialized(module: ModuleOp, fixed: Specialization) -> ModuleOp:
    if fixed != Specialization():
        if Stage.of(module) != Stage.NN:
            raise UsageError("shapes and outputs can be chosen only in the nn stage")
        if fixed.outputs is not None:
            fed = (state.output for state in states_of(module))
            fixed = replace(fixed, outputs=[*fixed.outputs, *fed])
        fixed.apply(nn.Graph.of(module))
    return module


def _read_mlir(source: Source, fixed: Fixed, watch: Watch) -> ModuleOp:
    if isinstance(source, ModuleOp):
        module = source.clone()
    elif path := path_of(source):
        module = _parse(path.read_bytes(), str(path), path.parent, watch)
    else:
        module = _parse(sys.stdin.buffer.read(), "<stdin>", Path(), watch)
    if Stage.of(module) == Stage.NN:
        check_module_states(module)
    return specialized(module, _specialization(fixed))


def _read_artifact(source: Source, fixed: Fixed, watch: Watch) -> ModuleOp:
    module = restore(read_artifact(source), str(path_of(source) or "<pickle>"))
    return specialized(module, _specialization(fixed))


def _read_onnx(source: Source, fixed: Fixed, watch: Watch) -> Frontend:
    from nnopt.importers.onnx import OnnxFrontend

    model, path = _onnx_model(source), path_of(source)
    return OnnxFrontend(model, path, _specialization(fixed), watch, _finish_import)


def _read_tensorflow(source: Source, fixed: Fixed, watch: Watch) -> Frontend:
    from nnopt.importers.tensorflow.frontend import TensorFlowFrontend
    from nnopt.importers.tensorflow.sources import freeze

    frozen = freeze(source, fixed.signature, fixed.outputs, watch)
    return TensorFlowFrontend(frozen, _specialization(fixed), keep_float32)


def _read_tflite(source: Source, fixed: Fixed, watch: Watch) -> Frontend:
    from nnopt.importers.tflite import TFLiteFrontend, read_model

    # An int8 model is meant to run on processors without floating point too.
    finish = partial(_finish_import, fixed_point=True)
    return TFLiteFrontend(read_model(source), fixed.signature, _specialization(fixed), finish)


def _finish_import(module: ModuleOp, fixed_point: bool = False) -> None:
    keep_float32(module)
    form_integer_layers(module, fixed_point)


_READERS: dict[Format, Callable[[Source, Fixed, Watch], ModuleOp | Frontend]] = {
    Format.MLIR: _read_mlir,
    Format.ARTIFACT: _read_artifact,
    Format.ONNX: _read_onnx,
    Format.GRAPH_DEF: _read_tensorflow,
    Format.SAVED_MODEL: _read_tensorflow,
    Format.KERAS: _read_tensorflow,
    Format.TF_FUNCTION: _read_tensorflow,
    Format.TFLITE: _read_tflite,
}


def _onnx_model(source: Source) -> ModelProto:
    from nnopt.importers.onnx import parse_model, read_model

    if isinstance(source, Serialized):
        return parse_model(source.data)
    if path := path_of(source):
        return read_model(path)
    assert is_proto(source)
    return source


def _parse(data: bytes, name: str, folder: Path, watch: Watch) -> ModuleOp:
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is damaged, or is not MLIR: it is not UTF-8 text") from error
    return storage.parse(text.replace("\r\n", "\n"), name, folder, watch)


def _specialization(fixed: Fixed) -> Specialization:
    return Specialization(fixed.shapes, fixed.dims, fixed.outputs)
