"""A model's inputs, outputs and metadata, as plain data in onnxruntime's terms."""

from __future__ import annotations

from typing import Any

import onnx

from nnopt.dialects.dtypes import DType
from nnopt.errors import Error
from nnopt.importers.onnx.interface import declaration_of, declared_inputs

_NO_VERSION = 2**63 - 1
"""onnxruntime reports this for a model that states none."""


def header_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Each tensor is `[name, shape, type]`. The type is None for an output that has none."""
    graph = model.graph
    infos, inputs = {info.name: info for info in graph.input}, declared_inputs(model)
    # Before IR version 4 every initializer had to be an input, so onnxruntime lists none of them.
    overridable = [x for x in inputs if x.has_default and model.ir_version >= 4]
    return {
        "inputs": [_describe(infos[x.name]) for x in inputs if not x.has_default],
        "overridable": [_describe(infos[x.name]) for x in overridable],
        "outputs": [_describe(info) for info in graph.output],
        "metadata": {
            "producer_name": _text(model.producer_name),
            "graph_name": _text(graph.name),
            "domain": _text(model.domain),
            "description": _text(model.doc_string),
            "graph_description": _text(graph.doc_string),
            "version": model.model_version if model.HasField("model_version") else _NO_VERSION,
            "custom_metadata_map": {_text(x.key): _text(x.value) for x in model.metadata_props},
        },
    }


def type_name(dtype: DType) -> str:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _describe(info: onnx.ValueInfoProto) -> list[Any]:
    if (row := info.type.sequence_type.elem_type).HasField("map_type"):  # A ZipMap's result.
        key = "string" if row.map_type.key_type == onnx.TensorProto.STRING else "int64"
        return [_text(info.name), [], f"seq(map({key},tensor(float)))"]
    try:
        declared = declaration_of(info)
    except Error:
        return [_text(info.name), [], None]
    name = type_name(declared.dtype)
    name = f"seq({name})" if declared.is_sequence else name
    shape = [_size_of(dim) for dim in info.type.tensor_type.shape.dim]
    return [_text(info.name), shape, f"optional({name})" if declared.is_optional else name]


def _size_of(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return _text(dim.dim_param) or None


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
