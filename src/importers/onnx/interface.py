"""A model's inputs and outputs as it declares them."""

from __future__ import annotations

from onnx import ModelProto, ValueInfoProto

from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.frontend import Declared
from nnopt.importers.onnx.tensors import element_type

_PLACEHOLDER_NAMES = ("", "?", "None", "-1")
"""Exporters give these names to unnamed dimensions, so two of them need not be equal."""


def declaration_of(info: ValueInfoProto, has_default: bool = False) -> Declared:
    kind = info.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if not kind.HasField("tensor_type"):
        raise UnsupportedError("it is not a tensor, or a sequence or optional of tensors")
    shape: list[Index] = []
    for axis, dim in enumerate(kind.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            name = dim.dim_param
            unnamed = name in _PLACEHOLDER_NAMES or name.startswith("#")
            shape.append(index.symbol(f"{info.name}_{axis}" if unnamed else name))
    ranked = tuple(shape) if kind.tensor_type.HasField("shape") else None
    dtype = element_type(kind.tensor_type.elem_type)
    return Declared(info.name, dtype, ranked, is_sequence, is_optional, has_default)


def declared_inputs(model: ModelProto) -> list[Declared]:
    stored = {tensor.name for tensor in model.graph.initializer}
    stored.update(sparse.values.name for sparse in model.graph.sparse_initializer)
    inputs: dict[str, Declared] = {}
    for info in model.graph.input:
        if info.name in inputs and info.name not in stored:  # A shared weight may be listed twice.
            raise ModelError(f"two inputs of the model are called '{info.name}'")
        try:
            inputs[info.name] = declaration_of(info, info.name in stored)
        except Error as error:
            if info.name not in stored:
                error.args = (f"input '{info.name}': {error}",)
                raise
    return list(inputs.values())
