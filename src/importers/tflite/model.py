"""A `.tflite` file as plain data. All the damage that a file can have is found here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from nnopt.dialects.dtypes import Array
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tflite import schema
from nnopt.importers.tflite.schema import FIELDS
from nnopt.importers.tflite.tables import DAMAGE, Table
from nnopt.importers.tflite.tensors import TensorInfo, read_tensor
from nnopt.sources import Source, contents_of, is_tflite, path_of

SCHEMA_VERSION = 3

CUSTOM = "custom "
"""Precedes the type of an operator that is not builtin."""

ABSENT = -1
"""The tensor index of an optional input that is omitted."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    """The file gives none, so it is that of the first output."""
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]

    @property
    def subgraphs(self) -> list[int]:
        """The indices of the subgraphs that the operator calls in every run."""
        options = {} if self.op.startswith(CUSTOM) else self.options
        return [number for name, number in options.items() if name.endswith("_subgraph")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A graph whose operators are in execution order, and name tensors by their indices."""

    tensors: Sequence[TensorInfo]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: Sequence[Operator]

    @cached_property
    def makers(self) -> dict[int, Operator]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def needed_for(self, results: Iterable[int]) -> tuple[list[Operator], set[int]]:
        """The operators and the tensors that some tensors depend on."""
        tensors, operators = set(results), []
        for operator in reversed(self.operators):
            if not tensors.isdisjoint(operator.outputs):
                operators.append(operator)
                tensors.update(operator.inputs)
        return operators[::-1], tensors


@dataclass(frozen=True)
class Signature:
    """A subgraph as a function, with the names that users know its inputs and outputs by."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class TFLiteModel:
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, Signature]

    def subgraph(self, number: int) -> Subgraph:
        if not 0 <= number < len(self.subgraphs):
            raise ModelError(f"it calls subgraph {number}, which the model does not hold")
        return self.subgraphs[number]


def read_model(source: Source) -> TFLiteModel:
    data, name = contents_of(source), str(path_of(source) or "the model")
    if not is_tflite(data):
        raise ModelError(f"{name} is not a TFLite model: it does not begin as one")
    try:
        return _read_model(data, name)
    except _ContradictionError as error:
        raise ModelError(f"{name} is damaged: {error}") from error
    except DAMAGE as error:
        raise ModelError(
            f"{name} is truncated or damaged: it refers to data that its {len(data):,} bytes do "
            "not hold; copy or download it again"
        ) from error


class _ContradictionError(Exception):
    pass


def _read_model(data: bytes, name: str) -> TFLiteModel:
    root = Table(data, FIELDS["Model"])
    if (version := root.scalar("version", "I")) != SCHEMA_VERSION:
        raise UnsupportedError(
            f"{name} has version {version} of the TFLite schema, and not {SCHEMA_VERSION}"
        )
    codes = [_read_code(table) for table in root.children("operator_codes", FIELDS["OperatorCode"])]
    buffers = [_read_buffer(table, data) for table in root.children("buffers", FIELDS["Buffer"])]
    graphs = root.children("subgraphs", FIELDS["SubGraph"])
    subgraphs = [_read_subgraph(table, codes, buffers) for table in graphs]
    if not subgraphs:
        raise _ContradictionError("it has no graph")
    tables = root.children("signature_defs", FIELDS["SignatureDef"])
    signatures = {x.text("signature_key"): _read_signature(x, subgraphs) for x in tables}
    return TFLiteModel(subgraphs, signatures)


def _read_code(table: Table) -> str:
    """Return an operator's type. The deprecated field holds only numbers up to 127."""
    number = max(table.scalar("deprecated_builtin_code", "b"), table.scalar("builtin_code", "i"))
    op = schema.OPERATORS.get(number, f"builtin operator {number}")
    return CUSTOM + table.text("custom_code") if op == "CUSTOM" else op


def _read_buffer(table: Table, data: bytes) -> Array:
    """A FlatBuffer ends at 2 GB, so a large model has its weights behind it, at an offset."""
    offset, size = table.scalar("offset", "Q"), table.scalar("size", "Q")
    return np.frombuffer(data, "B", size, offset) if offset > 1 else table.vector("data", "B")


def _read_subgraph(table: Table, codes: Sequence[str], buffers: Sequence[Array]) -> Subgraph:
    tensor_tables = table.children("tensors", FIELDS["Tensor"])
    names = _distinct(x.text("name") or f"tensor_{n}" for n, x in enumerate(tensor_tables))
    tensors = [read_tensor(x, name, buffers) for x, name in zip(tensor_tables, names, strict=True)]
    inputs, outputs = table.ints("inputs"), table.ints("outputs")
    operator_tables = table.children("operators", FIELDS["Operator"])
    operators = [_read_operator(x, n, codes, tensors) for n, x in enumerate(operator_tables)]
    written = [*inputs, *(tensor for operator in operators for tensor in operator.outputs)]
    read = [n for x in operators for n in x.inputs if n != ABSENT]
    for tensor in (*written, *outputs, *read):
        if not 0 <= tensor < len(tensors):
            raise _ContradictionError(f"a graph of {len(tensors)} tensors names number {tensor}")
    if len(set(written)) < len(written):
        raise _ContradictionError("a tensor is written twice")
    return Subgraph(tensors, inputs, outputs, operators)


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for position, name in enumerate(names):
        while name in found:
            name = f"{name}#{position}"
        found[name] = None
    return list(found)


def _read_operator(
    table: Table, position: int, codes: Sequence[str], tensors: Sequence[TensorInfo]
) -> Operator:
    op, outputs = codes[table.scalar("opcode_index", "I")], table.ints("outputs")
    name = tensors[outputs[0]].name if outputs else f"{op}#{position}"
    options = _custom_options(table) if op.startswith(CUSTOM) else _builtin_options(table, op)
    if op in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"):  # They hold the scales inside the cell.
        options = {**options, "intermediates": [tensors[n] for n in table.ints("intermediates")]}
    return Operator(name, op, table.ints("inputs"), outputs, options)


def _builtin_options(operator: Table, op: str) -> dict[str, Any]:
    if (layout := schema.OPTIONS.get(op)) is None:
        return {}
    union = "builtin_options_2" if layout.in_second_union else "builtin_options"
    is_present = operator.scalar(f"{union}_type", "B") == layout.tag
    names = [x.name if x else None for x in layout.fields]
    table = operator.child(union, names) if is_present else None
    return {x.name: x.read(table) for x in layout.fields if x}


def _custom_options(operator: Table) -> Mapping[str, Any]:
    """Read options as a FlexBuffer map. That is usual, but an operator may store anything."""
    try:
        entries = flexbuffers.GetRoot(operator.vector("custom_options", "B").tobytes()).AsMap
        items = ((key.AsKey, entries[key.AsKey]) for key in entries.Keys)
        return {name: x.Value for name, x in items if x.IsNumeric or x.IsBool}
    except DAMAGE:
        return {}


def _read_signature(table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
    number = table.scalar("subgraph_index", "I")
    sides = (table.children(side, FIELDS["TensorMap"]) for side in ("inputs", "outputs"))
    inputs, outputs = ({x.text("name"): x.scalar("tensor_index", "I") for x in xs} for xs in sides)
    if max(outputs.values(), default=0) >= len(subgraphs[number].tensors):
        raise _ContradictionError("a signature names a tensor that its graph lacks")
    return Signature(number, inputs, outputs)
