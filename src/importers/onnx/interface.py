"""A model's inputs and outputs as it declares them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnx import ModelProto, ValueInfoProto

from nnopt.dialects import index
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Index, Shape
from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.onnx.tensors import element_type

Form: TypeAlias = Literal["declared", "absent"] | tuple[Shape, ...]
"""How one call gives an input. The tuple holds the shape of a tensor, or those of a sequence."""

_PLACEHOLDER_NAMES = ("", "?", "None", "-1")
"""What exporters write for a dimension that has no name. Two of these need not be equal."""


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType
    shape: Shape | None
    """None if not even the rank is given. For a sequence, that of its tensors."""
    is_sequence: bool
    is_optional: bool
    has_default: bool
    """Whether it is also an initializer, which the caller may override."""

    def open_shape(self, item: str, shape: tuple[int, ...]) -> Shape:
        """For a tensor of a sequence: its shape, with a symbol for each size declared open."""
        if self.shape is None or len(self.shape) != len(shape):
            return shape
        return tuple(
            size if isinstance(declared, int) else index.symbol(f"{item}_{axis}")
            for axis, (declared, size) in enumerate(zip(self.shape, shape, strict=True))
        )

    @staticmethod
    def of(info: ValueInfoProto, has_default: bool = False) -> Declared:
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
        if info.name in inputs:
            raise ModelError(f"two inputs of the model are called '{info.name}'")
        try:
            inputs[info.name] = Declared.of(info, info.name in stored)
        except Error as error:
            if info.name not in stored:
                error.args = (f"input '{info.name}': {error}",)
                raise
    return list(inputs.values())


def item_name(sequence: str, position: int) -> str:
    return f"{sequence}[{position}]"
