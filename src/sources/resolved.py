"""Resolving a source: its format, its file and its digest are worked out once, on the way in."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nnopt import sources
from nnopt.errors import UsageError
from nnopt.sources.files import ModelFiles, digest_of
from nnopt.sources.sniff import Format, sniff
from nnopt.support.system import usable_cores


@dataclass(frozen=True)
class ResolvedSource:
    format: Format
    given: sources.Source
    """The caller's path, bytes or object."""
    path: Path | None = None
    files: ModelFiles | None = None
    """The file and its companions, with their digests. Only a regular file has them."""
    threads: int = 1
    """Hashing uses this many."""
    read_ahead: list[Any] = field(default_factory=list, compare=False)
    """The file's contents, if they have been read already. The first reader takes them."""

    @property
    def is_artifact(self) -> bool:
        return self.format == Format.ARTIFACT

    @cached_property
    def digest(self) -> str | None:
        """Hash a source in memory. A module or a live model has no digest."""
        if isinstance(given := self.given, sources.Serialized):
            return digest_of(given.data, self.threads)
        if isinstance(given, sources.TorchGraph):
            return given.digest
        if sources.is_proto(given) or sources.is_graph_def(given):
            with suppress(Exception):  # Past 2 GiB; the type varies with protobuf's build.
                return digest_of(given.SerializeToString(deterministic=True), self.threads)
        return None


def resolve(source: sources.Source, threads: int | None = None) -> ResolvedSource:
    """If the source is not a model, raise an error that says what it is."""
    threads = threads or usable_cores()
    if (path := sources.path_of(source)) is None:
        return ResolvedSource(_format_in_memory(source), source, threads=threads)
    files = None
    with suppress(OSError, ValueError):  # Sniffing will say what is wrong.
        files = ModelFiles(path, threads)
    return ResolvedSource(sniff(path), source, path, files, threads)


def _format_in_memory(source: sources.Source) -> Format:
    if sources.is_module(source) or sources.is_standard_input(source):
        return Format.MLIR
    if isinstance(source, sources.Serialized):
        if source.data.startswith(sources.ARTIFACT_MAGIC):
            return Format.ARTIFACT
        if sources.is_tflite(source.data):
            return Format.TFLITE
        return Format.GRAPH_DEF if source.is_graph_def else Format.ONNX
    if sources.is_proto(source):
        return Format.ONNX
    if sources.is_graph_def(source):
        return Format.GRAPH_DEF
    if sources.is_keras_model(source):
        return Format.KERAS
    if sources.is_tf_function(source):
        return Format.TF_FUNCTION
    if isinstance(source, sources.TorchGraph) or sources.is_exported_program(source):
        return Format.PYTORCH
    if sources.is_torch_module(source):
        raise UsageError(
            "a PyTorch module needs examples of its inputs: use nnopt.compile(module, "
            "example_inputs=(x,)), or elsewhere give torch.export.export(module, (x,))"
        )
    if sources.is_estimator(source):
        raise UsageError(
            "convert a scikit-learn model to ONNX first, as with skl2onnx.to_onnx(model, X[:1]), "
            "or with onnxmltools for LightGBM and XGBoost"
        )
    kinds = (
        "a path, an onnx.ModelProto, a GraphDef, a Keras model, a tf.function, "
        "a PyTorch exported program or an xDSL module"
    )
    raise UsageError(f"a model is {kinds}, not {type(source).__name__}")
