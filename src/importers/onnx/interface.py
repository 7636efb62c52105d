"""A model's inputs and outputs as it declares them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from nnopt.abi import Unread
from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.causes import refuse
from nnopt.importers.frontend import Declared
from nnopt.importers.onnx.structure import captured_by, domain_of, reads_of
from nnopt.importers.onnx.tensors import element_type
from nnopt.names import respelled

_PLACEHOLDER_NAMES = ("", "?", "None", "-1")
"""Exporters give these names to unnamed dimensions, so two of them need not be equal."""


def declaration_of(
    info: ValueInfoProto, has_default: bool = False, placeholders: Container[str] = ()
) -> Declared:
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
            unnamed = name in _PLACEHOLDER_NAMES or name in placeholders or name.startswith("#")
            shape.append(index.symbol(f"{info.name}_{axis}" if unnamed else name))
    ranked = tuple(shape) if kind.tensor_type.HasField("shape") else None
    is_text = kind.tensor_type.elem_type == TensorProto.STRING and not is_sequence
    dtype = np.dtype(object) if is_text else element_type(kind.tensor_type.elem_type)
    return Declared(info.name, dtype, ranked, is_sequence, is_optional, has_default)


def declared_inputs(model: ModelProto, fixed: Specialization | None = None) -> list[Declared]:
    """The shapes that the user has `fixed` may be looser than the declared ones."""
    fixed = fixed or Specialization()
    given = respelled(fixed.shapes, [x.name for x in model.graph.input])
    placeholders = _names_for_any_size(model, given).difference(fixed.dims)
    stored = {tensor.name for tensor in model.graph.initializer}
    stored.update(sparse.values.name for sparse in model.graph.sparse_initializer)
    inputs: dict[str, Declared] = {}
    for info in model.graph.input:
        if info.name in inputs and info.name not in stored:  # A shared weight may be listed twice.
            raise ModelError(f"two inputs of the model are called '{info.name}'")
        try:
            inputs[info.name] = declaration_of(info, info.name in stored, placeholders)
        except Error as error:
            if info.name in stored:
                continue
            error.args = (f"input '{info.name}': {error}",)
            if not isinstance(error, UnsupportedError):
                raise
            inputs[info.name] = Declared(info.name, np.dtype(np.uint8), (0,), refusal=str(error))
    return [replace(x, shape=x.shape or None) if x.name in given else x for x in inputs.values()]


def _names_for_any_size(model: ModelProto, given: Mapping[str, Sequence[int]]) -> set[str]:
    """Find the names that only mean "dynamic".

    Such a name is on both a batch and an image's axis, or has two sizes in the `given` shapes.
    """
    found, sizes = set[str](), dict[str, int]()
    for info in model.graph.input:
        names = [dim.dim_param for dim in info.type.tensor_type.shape.dim]
        found.update(name for name in names[:1] if name in names[2:])
        pairs = zip(names, given.get(info.name, ()), strict=False)
        found.update(name for name, size in pairs if sizes.setdefault(name, size) != size)
    return found


def find_unread(
    inputs: Sequence[Declared], nodes: Sequence[NodeProto], outputs: Collection[str]
) -> dict[str, Unread]:
    """Find the inputs that are never read, or only by one branch of an `If` on another input.

    A merged decoder is given dummies for its KV cache in the first step. This matters only for
    types that nnopt lacks, and for inputs that share a dimension's name.
    """
    readers: dict[str, set[tuple[str, bool] | None]] = {name: {None} for name in outputs}
    for node in nodes:
        is_branch = node.op_type == "If" and not domain_of(node) and len(node.input) == 1
        for name in node.input if is_branch else reads_of(node):
            readers.setdefault(name, set()).add(None)
        for arm in node.attribute if is_branch else ():
            for name in captured_by(arm.g):
                readers.setdefault(name, set()).add((node.input[0], arm.name == "then_branch"))
    uses = Counter(name for x in inputs for size in x.shape or () for name in index.symbols(size))
    flags = {x.name for x in inputs if x.dtype == bool and x.shape in ((), (1,))}
    refuse(x.refusal for x in inputs if x.refusal and x.name in readers)
    found = {}
    for x in inputs:
        if x.refusal or any(uses[name] > 1 for name in index.symbols(*x.shape or ())):
            match list(readers.get(x.name, ())):
                case []:
                    found[x.name] = Unread()
                case [(flag, value)] if flag in flags:
                    found[x.name] = Unread(flag, not value)
    return found
