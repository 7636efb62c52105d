"""What a model says of itself, in onnxruntime's terms and as plain data."""

from __future__ import annotations

import contextlib
from typing import Any

import onnx

from nnopt.dialects.dtypes import DType
from nnopt.errors import Error
from nnopt.importers.onnx.interface import Declared, declared_inputs


def header_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Each tensor is `[name, shape, type]`. An output with no usable type is left out."""
    graph = model.graph
    infos, inputs = {info.name: info for info in graph.input}, declared_inputs(model)
    outputs = []
    for info in graph.output:
        with contextlib.suppress(Error):
            outputs.append(_describe(info))
    return {
        "inputs": [_describe(infos[x.name]) for x in inputs if not x.has_default],
        "overridable": [_describe(infos[x.name]) for x in inputs if x.has_default],
        "outputs": outputs,
        "metadata": {
            "producer_name": _text(model.producer_name),
            "graph_name": _text(graph.name),
            "domain": _text(model.domain),
            "description": _text(model.doc_string),
            "graph_description": _text(graph.doc_string),
            "version": model.model_version,
            "custom_metadata_map": {_text(x.key): _text(x.value) for x in model.metadata_props},
        },
    }


def type_name(dtype: DType) -> str:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _describe(info: onnx.ValueInfoProto) -> list[Any]:
    declared = Declared.of(info)
    name = type_name(declared.dtype)
    name = f"seq({name})" if declared.is_sequence else name
    dims = info.type.tensor_type.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or None for d in dims]
    return [_text(info.name), shape, f"optional({name})" if declared.is_optional else name]


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
