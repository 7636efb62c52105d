"""A model's inputs, outputs and metadata, as a session reports them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnopt.abi import TensorSpec
from nnopt.abi.labels import Labels
from nnopt.compat.onnxruntime.values import type_name
from nnopt.runtime.callable import Model

Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[Size]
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


@dataclass(frozen=True)
class Signature:
    """Joins what a file's header declares with what compiling found. Only ONNX has a header."""

    header: Mapping[str, Any]
    dims: Mapping[str, int]
    """The session's options fix these dimensions."""
    model: Model

    def inputs(self) -> list[NodeArg]:
        if not self.header:
            return [_from_spec(x, self._labels.string_inputs) for x in self.model.inputs]
        return [self._declared(*row) for row in self.header["inputs"]]

    def overridable(self) -> list[NodeArg]:
        return [self._declared(*row) for row in self.header.get("overridable", ())]

    def outputs(self) -> list[NodeArg]:
        found = {spec.name: spec for spec in self.model.outputs}
        inferred = {name: self._output(spec) for name, spec in found.items()}
        if not self.header:
            return list(inferred.values())
        symbols = {size for _, shape, _ in self.header["inputs"] for size in shape}
        outputs = []
        for name, shape, kind in self.header["outputs"]:
            arg = self._declared(name, shape, kind or inferred[name].type)
            if arg.type.startswith("tensor(") and name in found and not self.model.assumes_data:
                arg = NodeArg(name, _merged(arg.shape, found[name].shape, symbols), arg.type)
            outputs.append(arg)
        return outputs

    def metadata(self) -> ModelMetadata:
        if not self.header:
            return ModelMetadata("", "", "", "", "", 0, {})
        plain = self.header["metadata"]
        return ModelMetadata(**plain | {"custom_metadata_map": dict(plain["custom_metadata_map"])})

    def _declared(self, name: str, shape: Sequence[Any], kind: str) -> NodeArg:
        return NodeArg(name, [self.dims.get(size, size) for size in shape], kind)

    @property
    def _labels(self) -> Labels:
        return self.model.manifest.labels if self.model.manifest else Labels()

    def _output(self, spec: TensorSpec) -> NodeArg:
        for zipped in (x for x in self._labels.maps if x.output == spec.name):
            key = "string" if isinstance(zipped.keys[0], str) else "int64"
            return NodeArg(spec.name, [], f"seq(map({key},tensor(float)))")
        return _from_spec(spec, self._labels.string_outputs)


def _from_spec(spec: TensorSpec, strings: Container[str]) -> NodeArg:
    kind = "tensor(string)" if spec.name in strings else type_name(spec.dtype)
    return NodeArg(spec.name, list(spec.shape), kind)


def _merged(
    declared: Sequence[Size], inferred: Sequence[int | str], symbols: Container[object]
) -> list[Size]:
    """Merge as onnxruntime does: a number beats a name, and a declared name an inferred one.

    Of inferred names only the inputs' `symbols` are shown, as callers look their values up.
    """
    shown = [size if isinstance(size, int) or size in symbols else None for size in inferred]
    if len(declared) != len(shown):
        return shown or list(declared)
    pairs = list(zip(declared, shown, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return [a if a == b else None for a, b in pairs]  # The file is wrong.
    return [b if a is None or isinstance(b, int) else a for a, b in pairs]
