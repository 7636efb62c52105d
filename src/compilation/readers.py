"""A reader for each format. Importers are slow to load, so each reader loads only its own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.quantization import LITERT
from nnopt.artifacts.artifact import read_artifact, read_build
from nnopt.artifacts.kept_ir import restore
from nnopt.dialects import functions, nn, storage
from nnopt.dialects.nn.encodings import attach_report
from nnopt.dialects.nn.shared_buffers import declare_shared
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import check_module_states, states_of
from nnopt.dialects.nn.tflite_rounding import check_rounding
from nnopt.dialects.nn.typical_sizes import declare_typical_sizes
from nnopt.dialects.quantization_report import Report
from nnopt.dialects.stages import Stage
from nnopt.dialects.text.document import Document
from nnopt.errors import InputError, ModelError, UsageError
from nnopt.importers.frontend import Frontend
from nnopt.importers.state_pairs import PairedFrontend, chosen_pairs, pair_states
from nnopt.options import Fixed
from nnopt.passes.instrumentation import Observer
from nnopt.passes.manager import run_passes
from nnopt.passes.pipelines import import_passes
from nnopt.sources import Serialized, contents_of, is_proto, is_standard_input
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.support import plugins
from nnopt.support.files import Watch, unwatched
from nnopt.support.garbage_collection import making_long_lived

if TYPE_CHECKING:
    from onnx import ModelProto

    from nnopt.importers.onnx.reading import OnnxFile

_WITH_SIGNATURES = (Format.SAVED_MODEL, Format.TFLITE, Format.MLIR)
_STORED = (Format.ARTIFACT, Format.MLIR)
_NOTHING_TO_ROUND = "only a .tflite model has a rounding to choose; others state their arithmetic"


@dataclass(frozen=True)
class Reading:
    """How a source is read. The defaults give one model, to be run with a heap."""

    every_function: bool = False
    """Whether to keep them all, unless an option speaks of one model."""
    unregistered: bool = False
    """Whether the text may use unknown dialects."""
    part: Document | None = None
    """Text to read in place of the whole source. It may be empty."""
    has_heap: bool = True
    """Without one, dynamic sizes take the values that the model states, if it states any."""


ONE_MODEL = Reading()


def read(
    source: ResolvedSource,
    fixed: Fixed,
    watch: Watch = unwatched,
    observers: Sequence[Observer] = (),
    reading: Reading = ONE_MODEL,
) -> ModuleOp | Frontend:
    """Give a new module, or a frontend if the model's structure may depend on its inputs."""
    plugins.registry()  # Installed ones may bind operators.
    if source.is_artifact:
        fixed = read_build(source.given).still_to_fix(fixed)
    if fixed.rounding and source.format not in (Format.TFLITE, *_STORED):
        raise UsageError(_NOTHING_TO_ROUND)
    model = _read_with_state(source, fixed, watch, observers, reading)
    if fixed.rounding and source.format in _STORED:
        if not isinstance(model, ModuleOp):
            raise UsageError(_NOTHING_TO_ROUND)
        check_rounding(model, fixed.rounding)
    if fixed.typical:
        try:
            _check_typical_names(model, fixed)
        except InputError:
            if not fixed.shapes:
                raise
            if not is_standard_input(source.given):  # Fixing a shape may have removed the name.
                unfixed = replace(fixed, shapes={})
                _check_typical_names(_read_with_state(source, unfixed, watch, (), reading), unfixed)
        if isinstance(model, ModuleOp):
            declare_typical_sizes(model, fixed.typical)
    if isinstance(model, Frontend) and not reading.has_heap:
        return model.with_stated_sizes()
    return model


def _check_typical_names(model: ModuleOp | Frontend, fixed: Fixed) -> None:
    """A hint for a dimension that has been fixed does no harm, but a misspelt one is an error."""
    if isinstance(model, Frontend):
        shapes = [x.shape for x in model.inputs()]
    elif Stage.of(model) == Stage.NN:
        shapes = [nn.type_of(x).shape for x in nn.Graph.of(model).inputs.values()]
    else:
        return
    if None not in shapes:  # Otherwise the names are not all known here.
        hints = {name: x for name, x in (fixed.typical or {}).items() if name not in fixed.dims}
        Specialization(dims=hints).symbol_values({str(n): x or () for n, x in enumerate(shapes)})


def _read_with_state(
    source: ResolvedSource,
    fixed: Fixed,
    watch: Watch,
    observers: Sequence[Observer],
    reading: Reading,
) -> ModuleOp | Frontend:
    if fixed.signature is not None and source.format not in _WITH_SIGNATURES:
        raise UsageError("only a SavedModel, a TFLite model or MLIR has signatures to choose from")
    finish = partial(_finish_import, source.format, fixed, observers)
    reader: Callable[[Fixed], ModuleOp | Frontend] = partial(_read, source, watch, finish)
    if source.format == Format.MLIR:
        text = None if isinstance(source.given, ModuleOp) else reading.part or document_of(source)
        if text is None or not _is_upstream(text, reading.unregistered):
            return _read_mlir(source, text, fixed, watch, reading)
        reader = partial(_read_linalg, text, finish)
    if (state := fixed.state) is None:
        return reader(fixed)
    model = reader(_with_state_outputs(fixed, lambda: reader(replace(fixed, outputs=None))))
    if isinstance(model, Frontend):
        return PairedFrontend(model, state)
    pair_states(model, state)
    return model


def _with_state_outputs(fixed: Fixed, whole: Callable[[], ModuleOp | Frontend]) -> Fixed:
    """If outputs are chosen, the state's own are needed too."""
    if fixed.state is None or fixed.outputs is None:
        return fixed
    fed = (x for x in chosen_pairs(fixed.state, *_names(whole())) if x not in fixed.outputs)
    return replace(fixed, outputs=(*fixed.outputs, *fed))


def _names(model: ModuleOp | Frontend) -> tuple[list[str], list[str]]:
    """List the names of the inputs, and those of the outputs."""
    if isinstance(model, Frontend):
        return [x.name for x in model.inputs()], list(model.outputs())
    graph = nn.Graph.of(model)
    return list(graph.inputs), list(graph.outputs)


def read_header(source: ResolvedSource) -> Mapping[str, Any]:
    """Read an ONNX model's signature and metadata. The other formats give none."""
    if source.format != Format.ONNX:
        return {}

    from nnopt.importers.onnx.header import header_of

    return header_of(_onnx_file(source, with_weights=False).model)


def read_probe(source: ResolvedSource, size_prefix: str) -> bytes:
    """Give a model with only the names that a session's options can override, if there are any."""
    if source.format != Format.ONNX:
        return b""

    from nnopt.importers.onnx.initializers import probe_of

    return probe_of(_onnx_file(source, with_weights=False).model, size_prefix)


def read_with_weights(
    source: ResolvedSource, given: Mapping[str, Any], path: Path | None
) -> ModelProto:
    """Give an ONNX model that holds the `given` weights, and those in files beside `path`."""
    if source.format != Format.ONNX:
        raise UsageError("only an ONNX model takes initializers from a session's options")

    from nnopt.importers.onnx.initializers import embed_weights
    from nnopt.importers.onnx.reading import parse_model

    name = str(source.path or "the model")
    model = source.given if is_proto(source.given) else parse_model(contents_of(source.given), name)
    embed_weights(model, given, path)
    return model


def specialized(module: ModuleOp, fixed: Specialization) -> ModuleOp:
    if fixed != Specialization():
        if Stage.of(module) != Stage.NN:
            raise UsageError("shapes and outputs can be chosen only in the nn stage")
        if fixed.outputs is not None:
            fed = (state.output for state in states_of(module))
            fixed = replace(fixed, outputs=[*fixed.outputs, *fed])
        fixed.apply(nn.Graph.of(module))
    return module


def _read(
    source: ResolvedSource, watch: Watch, finish: Callable[[ModuleOp], None], fixed: Fixed
) -> ModuleOp | Frontend:
    shared = frozenset((fixed.shared or {}).values())
    wanted = Specialization(fixed.shapes, fixed.dims, fixed.outputs, shared)
    match source.format:
        case Format.ARTIFACT:
            module = restore(read_artifact(source.given), str(source.path or "<pickle>"))
            return specialized(module, wanted)
        case Format.ONNX:
            with making_long_lived():
                from nnopt.importers.onnx.frontend import OnnxFrontend

            file = source.read_ahead.pop() if source.read_ahead else _onnx_file(source)
            return OnnxFrontend(
                file.model,
                source.path,
                wanted,
                watch,
                finish,
                file.held,
                source.threads,
                file.ahead,
            )
        case Format.TFLITE:
            from nnopt.importers.tflite import TFLiteFrontend, read_model

            model, rounding = read_model(source.given), fixed.rounding or LITERT
            return TFLiteFrontend(model, fixed.signature, rounding, wanted, finish)
        case Format.GGUF:
            from nnopt.importers.gguf import import_gguf

            assert source.path is not None
            finish(module := specialized(import_gguf(source.path), wanted))
            return module
        case Format.PYTORCH:
            from nnopt.importers.pytorch.frontend import pytorch_frontend

            return pytorch_frontend(source, wanted, finish)
        case _:
            from nnopt.importers.tensorflow.frontend import TensorFlowFrontend
            from nnopt.importers.tensorflow.sources import freeze

            frozen = freeze(source, fixed.signature, fixed.outputs, watch)
            return TensorFlowFrontend(frozen, wanted, finish)


def _finish_import(
    found: Format, fixed: Fixed, observers: Sequence[Observer], module: ModuleOp
) -> None:
    declare_typical_sizes(module, fixed.typical or {})
    declare_shared(module, fixed.shared or {})
    steps = list(import_passes(found, module))
    run_passes(steps, module, observers)
    if any(step.name == "integer-layers" for step in steps):
        from nnopt.transforms.integer.survey import survey

        attach_report(module, Report.of(module) or survey(module))


def _is_upstream(document: Document, unregistered: bool) -> bool:
    """Tell a model in upstream's dialects from our own IR, which may hold unregistered ops."""
    has = document.has_code
    if not has("func.func") or has("!nn.tensor<") or has("!loop.buffer<"):
        return False
    return has("linalg.") if unregistered else any(map(has, ("tensor<", "memref<", "arith.")))


def document_of(source: ResolvedSource) -> Document:
    if source.path is None:
        return Document.read(sys.stdin.buffer, "<stdin>")
    with source.path.open("rb") as file:
        return Document.read(file, str(source.path))


def _read_linalg(document: Document, finish: Callable[[ModuleOp], None], fixed: Fixed) -> Frontend:
    from nnopt.importers.linalg import LinalgFrontend, parse_file

    wanted = Specialization(fixed.shapes, fixed.dims, fixed.outputs)
    return LinalgFrontend(parse_file(document), fixed.signature, wanted, finish)


def _read_mlir(
    source: ResolvedSource, document: Document | None, fixed: Fixed, watch: Watch, reading: Reading
) -> ModuleOp:
    if document is None:
        assert isinstance(source.given, ModuleOp)
        module = source.given.clone()
    else:
        folder = source.path.parent if source.path else Path()
        module = storage.load(document, folder, watch, reading.unregistered)
        if module.body.block.is_empty and reading.part is None:
            raise ModelError(f"{document.name} is empty: it holds no model")
    if not reading.every_function or fixed != Fixed.checked():
        functions.keep_one(module, fixed.signature)
    if Stage.of(module) == Stage.NN and functions.is_one_model(module):
        check_module_states(module)
    outputs = _with_state_outputs(fixed, lambda: module).outputs
    specialized(module, Specialization(fixed.shapes, fixed.dims, outputs))
    if fixed.state is not None:
        pair_states(module, fixed.state)
    return module


def _onnx_file(source: ResolvedSource, with_weights: bool = True) -> OnnxFile:
    from nnopt.importers.onnx.reading import OnnxFile, read_onnx

    if isinstance(source.given, Serialized):
        return read_onnx(source.given.data, source.threads, with_weights)
    if path := source.path:
        return read_onnx(path, source.threads, with_weights)
    assert is_proto(source.given)
    return OnnxFile(source.given)
