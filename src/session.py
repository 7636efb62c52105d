"""onnxruntime's `InferenceSession`, so that code written for it runs after changing the import."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.abi.names import spelled
from nnopt.cache.entries import ModelCache
from nnopt.compilation import compile_model
from nnopt.errors import DeviceError, InputError, UsageError
from nnopt.options import HIGHEST_LEVEL, Fixed, Options
from nnopt.runtime.interruption import stopping_when
from nnopt.sources import Serialized
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.support.api_calls import api_call
from nnopt.targets.target import find_target, runs_here

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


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
    """Setting `terminate` stops the runs that were given these options. Others have no effect."""

    terminate: bool = False


@dataclass
class SessionOptions:
    """The threads, the level and the fixed dimensions take effect. Other settings are ignored."""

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


@api_call()
def get_available_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER] if runs_here("cuda") else [CPU_PROVIDER]


@api_call()
def get_device() -> str:
    return "GPU" if runs_here("cuda") else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """nnopt writes no log."""


class InferenceSession:
    """The first of `providers` that can work here runs the model, or else the CPU does."""

    @api_call()
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **ignored: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise UsageError(f"a session takes a path or bytes, not {type(path_or_bytes).__name__}")
        source = Serialized(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        self._source, self._options = source, sess_options or SessionOptions()
        self._compile(_chosen_target(providers, provider_options))

    def _compile(self, target: str) -> None:
        sess_options = self._options
        threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        options = Options.checked(_level_of(sess_options), None, target, threads, Fixed.checked())
        source = resolve(self._source, options.threads)
        cache = ModelCache(source, options)
        self._header: Mapping[str, Any] = cache.remember("header", lambda: _read_header(source))
        self._dims: dict[str, int] = dict(getattr(sess_options, "dims", {}))
        if self._header:  # An override may name a dimension that the model lacks.
            known = {size for _, shape, _ in self._header["inputs"] for size in shape}
            self._dims = {name: size for name, size in self._dims.items() if name in known}
        options = replace(options, fixed=Fixed.checked(dims=self._dims))
        self._model = compile_model(source, options)
        self._target = target

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Any]:
        listed = [name for name, *_ in self._header.get("outputs", ())]
        names = listed or [spec.name for spec in self._model.outputs]
        if unknown := [name for name in output_names or () if spelled(name, names) not in names]:
            raise InputError(f"the model has no output '{unknown[0]}'; it has {', '.join(names)}")
        if run_options is None:
            results = self._model.run(input_feed)
        else:
            with stopping_when(lambda: getattr(run_options, "terminate", False)):
                results = self._model.run(input_feed)
        return [_on_host(results[name]) for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        if not self._header:
            return [_from_spec(spec) for spec in self._model.inputs]
        return [self._declared(*row) for row in self._header["inputs"]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._declared(*row) for row in self._header.get("overridable", ())]

    def get_outputs(self) -> list[NodeArg]:
        found = {spec.name: spec for spec in self._model.outputs}
        if not self._header:
            return [_from_spec(spec) for spec in found.values()]
        return [
            self._declared(name, shape, kind) if kind else _from_spec(found[name])
            for name, shape, kind in self._header["outputs"]
        ]

    def get_modelmeta(self) -> ModelMetadata:
        if not self._header:
            return ModelMetadata("", "", "", "", "", 0, {})
        return ModelMetadata(**self._header["metadata"])

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER] if self._target == "cpu" else [CUDA_PROVIDER, CPU_PROVIDER]

    @api_call()
    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        if (target := _chosen_target(providers, provider_options)) != self._target:
            self._compile(target)

    def get_session_options(self) -> Any:
        return self._options

    def _declared(self, name: str, shape: Sequence[Any], kind: str) -> NodeArg:
        return NodeArg(name, [self._dims.get(size, size) for size in shape], kind)


def _chosen_target(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> str:
    """A provider is a name, or a name and its options. TF32 is off unless it is asked for."""
    for provider, listed in itertools.zip_longest(providers or (), options or ()):
        name, settings = (
            provider if isinstance(provider, tuple | list) else (provider, listed or {})
        )
        if name == CPU_PROVIDER:
            break
        if name == CUDA_PROVIDER:
            tf32 = str(settings.get("use_tf32")).lower() in ("1", "true")
            target = f"cuda:{settings.get('device_id', 0)}" + ":tf32" * tf32
            try:
                find_target(target).check_runs_here()
            except DeviceError as error:
                warnings.warn(f"the model runs on the CPU: {error}", stacklevel=3)
            else:
                return target
    return "cpu"


def _level_of(sess_options: Any) -> int:
    """Below its highest levels onnxruntime keeps each algorithm, but its kernels stay fast.

    The options may be onnxruntime's own, whose enumeration converts to the same numbers.
    """
    level = getattr(sess_options, "graph_optimization_level", GraphOptimizationLevel.ORT_ENABLE_ALL)
    keeps_algorithms = int(level) < GraphOptimizationLevel.ORT_ENABLE_LAYOUT
    return HIGHEST_LEVEL - 1 if keeps_algorithms else HIGHEST_LEVEL


def _on_host(result: object) -> object:
    return np.asarray(result) if hasattr(result, "__cuda_array_interface__") else result


def _read_header(source: ResolvedSource) -> Mapping[str, Any]:
    from nnopt.compilation import readers

    return readers.read_header(source)


@api_call()
def _from_spec(spec: TensorSpec) -> NodeArg:
    from nnopt.importers.onnx.header import type_name

    return NodeArg(spec.name, list(spec.shape), type_name(spec.dtype))
