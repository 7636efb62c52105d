"""Completing a model with weights that its caller holds in memory or in another folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto, TensorProto, external_data_helper, helper, numpy_helper

from nnopt.dialects.dtypes import Array
from nnopt.errors import InputError
from nnopt.importers.onnx.tensors import ExternalData, OnnxTensorReader, element_type


def embed_weights(model: ModelProto, given: Mapping[str, Array], path: Path | None) -> None:
    """Replace the initializers that are `given`, and read other external data from beside `path`.

    Several models may share one set of weights, so a name that this model lacks is no error.
    """
    for tensor in model.graph.initializer:
        if (array := given.get(tensor.name)) is not None:
            dtype, shape = element_type(tensor.data_type), list(tensor.dims)
            if (array.dtype, list(array.shape)) != (dtype, shape):
                raise InputError(
                    f"the initializer '{tensor.name}' is {dtype}{shape} in the model, "
                    f"but {array.dtype}{list(array.shape)} in the session's options"
                )
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    reader = OnnxTensorReader(ExternalData(path))
    for tensor in external_data_helper._get_all_tensors(model):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))


def probe_of(model: ModelProto, size_prefix: str) -> bytes:
    """Give a model that returns an empty input for each named size, and each initializer empty."""
    graph, kind = model.graph, TensorProto.FLOAT
    sizes = {dim.dim_param for x in graph.input for dim in x.type.tensor_type.shape.dim} - {""}
    names = dict.fromkeys(x.name for x in graph.initializer if x.name and isinstance(x.name, str))
    inputs = [
        helper.make_tensor_value_info(size_prefix + x, kind, [x, 0])
        for x in sizes
        if isinstance(x, str)
    ]
    outputs = [*inputs, *(helper.make_tensor_value_info(name, kind, None) for name in names)]
    empty = [TensorProto(name=name, data_type=kind, dims=[0]) for name in names]
    graph = helper.make_graph([], "probe", inputs, outputs, empty)
    probe = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(probe.SerializeToString()) if outputs else b""
