"""onnxruntime's `InferenceSession`, so that code written for it runs after changing the import."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

from nnopt.abi import TensorSpec
from nnopt.cache.entries import ModelCache
from nnopt.compilation import compile_model
from nnopt.errors import InputError
from nnopt.options import HIGHEST_LEVEL, Fixed, Options
from nnopt.sources import Serialized, Source, path_of

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass
class SessionOptions:
    """The thread count and the fixed dimensions take effect. Other settings may be made freely."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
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
        self._source: Source = (
            Serialized(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        )
        self._options = sess_options or SessionOptions()
        threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        self._plain = options = Options.checked(
            HIGHEST_LEVEL, None, "cpu", threads, Fixed.checked()
        )
        if dims := getattr(sess_options, "dims", None):
            # onnxruntime lets an override name a dimension that the model lacks.
            known = {size for arg in self._declared("inputs") for size in arg.shape}
            dims = {name: size for name, size in dims.items() if name in known or not self._header}
            options = replace(options, fixed=Fixed.checked(dims=dims))
        self._model = compile_model(self._source, options)
        if path_of(self._source) is None and self._header:
            del self._source  # It holds a second copy of the weights.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Any]:
        names = [spec.name for spec in self._model.outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise InputError(f"the model has no output '{unknown[0]}'; it has {', '.join(names)}")
        results = self._model.run(input_feed)
        return [results[name] for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        if not self._header:
            return [_from_spec(spec) for spec in self._model.inputs]
        return self._declared("inputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._declared("overridable")

    def get_outputs(self) -> list[NodeArg]:
        declared = {arg.name: arg for arg in self._declared("outputs")}
        return [declared.get(spec.name) or _from_spec(spec) for spec in self._model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        if not self._header:
            return ModelMetadata("", "", "", "", "", 0, {})
        return ModelMetadata(**self._header["metadata"])

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_session_options(self) -> Any:
        return self._options

    def _declared(self, group: str) -> list[NodeArg]:
        rows = self._header.get(group, ())
        return [NodeArg(name, list(shape), kind) for name, shape, kind in rows]

    @cached_property
    def _header(self) -> Mapping[str, Any]:
        """What an ONNX model says of itself; empty for an `.mlir` file."""

        def read() -> Mapping[str, Any]:
            from nnopt import driver

            return driver.read_header(self._source)

        header: Mapping[str, Any] = ModelCache(self._source, self._plain).remember("header", read)
        return header


def _from_spec(spec: TensorSpec) -> NodeArg:
    from nnopt.importers.onnx.header import type_name

    return NodeArg(spec.name, list(spec.shape), type_name(spec.dtype))
