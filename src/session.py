"""onnxruntime's `InferenceSession`, so that code written for it runs after changing the import."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from nnopt import api
from nnopt.abi import TensorSpec
from nnopt.dialects.dtypes import DType
from nnopt.errors import InputError, ModelError, UsageError
from nnopt.importers.onnx import read_model
from nnopt.importers.onnx.interface import Declared, declared_inputs
from nnopt.importers.sniff import Format, sniff

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class RunOptions:
    """Any setting may be made, and none takes effect."""


@dataclass
class SessionOptions:
    """The thread count and the fixed dimensions take effect. Other settings may be made freely."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    dims: dict[str, int] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These tune onnxruntime's own machinery, and have no counterpart here."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """nnopt writes no log."""


class InferenceSession:
    """The model runs on the CPU whatever `providers` asks for, as in a CPU build of onnxruntime."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[object] | None = None,
        **ignored: object,
    ) -> None:
        source = _parse(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        self._header = _header_of(source)
        self._dims: dict[str, int] = {}
        self._options = sess_options or SessionOptions()
        threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        dims = dict(getattr(sess_options, "dims", {}))
        if self._header is not None:  # An override may name a dimension that the model lacks.
            known = {size for arg in self.get_inputs() for size in arg.shape}
            dims = {name: size for name, size in dims.items() if name in known}
        self._model, self._dims = api.compile(source, threads=threads, dims=dims), dims

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Any]:
        listed = self._model.outputs if self._header is None else self._header.graph.output
        names = [output.name for output in listed]
        if unknown := [name for name in output_names or () if name not in names]:
            raise InputError(f"the model has no output '{unknown[0]}'; it has {', '.join(names)}")
        results = self._model.run(input_feed)
        return [results[name] for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        if self._header is None:
            return [_from_spec(spec) for spec in self._model.inputs]
        return self._declared(has_default=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._declared(has_default=True)

    def get_outputs(self) -> list[NodeArg]:
        found = {spec.name: spec for spec in self._model.outputs}
        if self._header is None:
            return [_from_spec(spec) for spec in found.values()]
        return [
            _from_info(info, self._dims) if _is_typed(info) else _from_spec(found[info.name])
            for info in self._header.graph.output
        ]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._header or onnx.ModelProto()
        custom = {entry.key: entry.value for entry in model.metadata_props}
        texts = (model.producer_name, model.graph.name, model.domain, model.doc_string)
        return ModelMetadata(*texts, model.graph.doc_string, model.model_version, custom)

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """There is only the one."""

    def get_session_options(self) -> Any:
        return self._options

    def _declared(self, has_default: bool) -> list[NodeArg]:
        if self._header is None:
            return []
        wanted = {x.name for x in declared_inputs(self._header) if x.has_default == has_default}
        return [_from_info(x, self._dims) for x in self._header.graph.input if x.name in wanted]


def _header_of(source: str | os.PathLike[str] | onnx.ModelProto) -> onnx.ModelProto | None:
    """The ONNX model without its nodes and weights; None for an `.mlir` file."""
    if isinstance(source, onnx.ModelProto):
        return _without_weights(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a session takes a path or bytes, not {type(source).__name__}")
    path = Path(source)
    return _without_weights(read_model(path)) if sniff(path) == Format.ONNX else None


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError("the bytes are truncated or damaged, or are not an ONNX model") from error
    if not model.HasField("graph"):
        raise ModelError("the bytes are incomplete, or are not an ONNX model: they hold no graph")
    return model


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    def fields(message: Any, *dropped: str) -> dict[str, Any]:
        return {key.name: value for key, value in message.ListFields() if key.name not in dropped}

    stored = [*model.graph.initializer, *(x.values for x in model.graph.sparse_initializer)]
    graph = onnx.GraphProto(
        **fields(model.graph, "node", "initializer", "sparse_initializer", "value_info"),
        initializer=[onnx.TensorProto(name=tensor.name) for tensor in stored],
    )
    return onnx.ModelProto(**fields(model, "graph", "functions"), graph=graph)


def _is_typed(info: onnx.ValueInfoProto) -> bool:
    return info.type.WhichOneof("value") is not None


def _type_name(dtype: DType) -> str:
    # The dtype `object` stands for a type that is not known until the model is given its inputs.
    code = 0 if dtype.hasobject else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _from_spec(spec: TensorSpec) -> NodeArg:
    return NodeArg(spec.name, list(spec.shape), _type_name(spec.dtype))


def _size_of(dim: onnx.TensorShapeProto.Dimension, fixed: Mapping[str, int]) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    name = str(dim.dim_param)
    return fixed.get(name, name or None)


def _from_info(info: onnx.ValueInfoProto, fixed: Mapping[str, int]) -> NodeArg:
    declared = Declared.of(info)
    name = _type_name(declared.dtype)
    name = f"seq({name})" if declared.is_sequence else name
    shape = [_size_of(dim, fixed) for dim in info.type.tensor_type.shape.dim]
    return NodeArg(info.name, shape, f"optional({name})" if declared.is_optional else name)
