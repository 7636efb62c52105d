"""onnxruntime's `InferenceSession`, so that code written for it runs after changing the import."""

from __future__ import annotations

import os
import traceback
from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnopt.cache.entries import ModelCache
from nnopt.compat.onnxruntime.binding import NO_BUFFERS, Buffers, IOBinding
from nnopt.compat.onnxruntime.hidden_options import SIZE_PREFIX, may_hide_calls, record_hidden_calls
from nnopt.compat.onnxruntime.options import WEIGHTS_FOLDER, SessionOptions, read_options
from nnopt.compat.onnxruntime.profiling import Trace
from nnopt.compat.onnxruntime.providers import chosen_target, provider_options_of
from nnopt.compat.onnxruntime.sharing import SharingModels
from nnopt.compat.onnxruntime.signature import ModelMetadata, NodeArg, Signature
from nnopt.compat.onnxruntime.unhonoured import warn_once
from nnopt.compat.onnxruntime.values import OrtValue, array_of, is_ort_value
from nnopt.compilation import compile_model
from nnopt.errors import InputError, UsageError
from nnopt.machine import HIGHEST
from nnopt.names import Outputs, spelled
from nnopt.options import Fixed, Options
from nnopt.runtime.inputs import checked_names
from nnopt.runtime.interruption import stop_when
from nnopt.sources import Serialized
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.support.api_calls import api_call
from nnopt.support.garbage_collection import making_long_lived
from nnopt.support.progress import progress_display

if TYPE_CHECKING:
    from concurrent.futures import Executor

DELEGATE = "_nnopt"
"""An object of a patched class of onnxruntime's keeps its counterpart in this attribute."""

_ARRAY_TYPES = frozenset([np.ndarray])


class _SessionType(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """A patched session of onnxruntime's counts as one of ours while it runs on nnopt."""
        if (ours := getattr(instance, DELEGATE, None)) is not None:
            return super().__instancecheck__(ours) and ours.runs_on_nnopt
        return super().__instancecheck__(instance)


class InferenceSession(metaclass=_SessionType):
    """The first of `providers` that can work here runs the model, or else the CPU does."""

    runs_on_nnopt = True
    _enable_fallback = True
    _trace: Trace | None = None
    _typical: Mapping[str, int] | None = None
    _precision: str = HIGHEST
    _sharing: SharingModels | None = None

    @api_call()
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **more: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise UsageError(f"a session takes a path or bytes, not {type(path_or_bytes).__name__}")
        source = Serialized(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        self._source, self._options = source, sess_options or SessionOptions()
        self._enable_fallback = bool(int(more.get("enable_fallback", 1)))
        self._typical = more.get("typical")
        self._precision = more.get("precision", HIGHEST)
        settings = read_options(self._options)
        if settings.enable_profiling:
            self._trace = Trace(settings.profile_file_prefix)
        with self._trace.event("session_initialization") if self._trace else nullcontext():
            self._compile(chosen_target(providers, provider_options, self._enable_fallback))
        for setting in settings.unhonoured():
            warn_once(f"nnopt ignores {setting} in a session's options")
        if settings.optimized_model_filepath:
            self._write_optimized_model()

    def _compile(self, target: str) -> None:
        settings = read_options(self._options)
        options = Options.checked(
            settings.level,
            None,
            target,
            settings.threads,
            Fixed.checked(),
            precision=self._precision,
        )
        name = "a model" if isinstance(self._source, Serialized) else Path(self._source).name[-32:]
        with progress_display(f"nnopt is compiling {ascii(name)[1:-1]}") as progress:
            progress("load")
            source = resolve(self._source, options.threads)
            if may_hide_calls(self._options):
                probe = ModelCache(source, options).remember("probe", lambda: _make_probe(source))
                if probe:
                    record_hidden_calls(self._options, bytes.fromhex(probe))
                    settings = read_options(self._options)
            given, source = source, _with_weights(source, settings)
            header = ModelCache(source, options).remember("header", lambda: _read_header(source))
            dims = dict(settings.dims)
            if header:  # An override may name a dimension that the model lacks.
                known = {size for _, shape, _ in header["inputs"] for size in shape}
                dims = {name: size for name, size in dims.items() if name in known}
            options = replace(options, fixed=Fixed.checked(dims=dims, typical=self._typical))
            self._model = compile_model(source, options)
        can_share = header and source is given and target == "cpu"
        self._sharing = SharingModels(source, options) if can_share else None
        self._header, self._dims, self._target = header, dims, target
        self._describe()

    def _describe(self) -> None:
        self._signature = Signature(self._header, self._dims, self._model)
        self._output_names = [arg.name for arg in self._signature.outputs()]
        self._output_set = frozenset(self._output_names)
        # Libraries read these private attributes of onnxruntime's sessions.
        source = self._source
        self._model_path = None if isinstance(source, Serialized) else os.fspath(source)
        self._model_bytes = source.data if isinstance(source, Serialized) else None
        self._sess_options, self._model_meta = self._options, self._signature.metadata()
        self._inputs_meta, self._outputs_meta = self._signature.inputs(), self._signature.outputs()
        self._provider_options = provider_options_of(self._target)
        self._providers = list(self._provider_options)

    def _write_optimized_model(self) -> None:
        warn_once("nnopt ignores optimized_model_filepath, and writes no file; see `nnopt build`")

    def __getstate__(self) -> dict[str, Any]:
        options = read_options(self._options)  # onnxruntime's own cannot be pickled.
        return vars(self) | {"_options": options, "_sess_options": options, "_sharing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._describe()

    # Running.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[Any]:
        names = self._chosen(output_names)
        results = self._observed(input_feed, NO_BUFFERS, run_options)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        names = self._chosen(output_names)
        results = self._observed(input_dict_ort_values, NO_BUFFERS, run_options)
        return [OrtValue(results[name]) for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`. No error is an empty text."""
        names, inputs = self._chosen(output_names), self.get_inputs()
        required = [arg.name for arg in inputs if not arg.type.startswith("optional")]
        known = [arg.name for arg in (*inputs, *self.get_overridable_initializers())]
        feed = dict(checked_names(input_feed, required, known))

        def run_and_report() -> None:
            try:
                found = self._observed(feed, NO_BUFFERS, run_options)
                results, failure = [found[name] for name in names], ""
            except Exception as error:
                results, failure = [], str(error) or repr(error)
            try:
                callback(results, user_data, failure)
            except Exception:
                traceback.print_exc()  # Nobody waits for this thread, who could be told instead.

        _background_threads(os.getpid()).submit(run_and_report)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        binding = getattr(iobinding, DELEGATE, iobinding)
        owner = getattr(binding, "session", None)
        if getattr(owner, DELEGATE, owner) is not self:
            raise UsageError("an IOBinding must be used with the session that it was made for")
        binding.run_with(partial(self._observed, run_options=run_options))

    def _chosen(self, output_names: Sequence[str] | None) -> Sequence[str]:
        names = self._output_names
        if output_names is None or not len(output_names):
            return names
        try:
            if self._output_set.issuperset(output_names):
                return output_names
        except TypeError:
            pass  # A name that cannot be hashed is reported below.
        if unknown := [name for name in output_names if spelled(name, names) not in names]:
            raise InputError(f"the model has no output '{unknown[0]}'; it has {', '.join(names)}")
        return output_names

    def _observed(
        self, feed: Mapping[str, object], buffers: Buffers, run_options: object
    ) -> Mapping[str, Any]:
        """Run once, under the profiler and the `terminate` flag if there are such."""
        if run_options is None and self._trace is None:
            return self._infer(feed, buffers, None)
        run = partial(self._infer, feed, buffers, run_options)
        if run_options is not None:
            run = partial(stop_when, lambda: getattr(run_options, "terminate", False), run)
        if (trace := self._trace) is None:
            return run()
        with trace.event("model_run"):
            return run()

    def _infer(
        self, feed: Mapping[str, object], buffers: Buffers, run_options: object
    ) -> Mapping[str, Any]:
        only_arrays = type(feed) is dict and _ARRAY_TYPES.issuperset(map(type, feed.values()))
        if not only_arrays and isinstance(feed, Mapping) and any(map(is_ort_value, feed.values())):
            feed = {name: array_of(x) if is_ort_value(x) else x for name, x in feed.items()}
        if buffers is NO_BUFFERS:
            results = self._model.run(feed)
        elif buffers.on_device and self._target != "cpu":
            return self._model.run_reusing(feed, buffers.on_device)
        elif buffers.shared and self._sharing and (found := self._sharing.run(feed, buffers)):
            results = found
        else:
            results = self._model.run_reusing(feed, buffers.unshared())
        if self._target == "cpu":
            return results
        return Outputs((name, _on_host(result)) for name, result in results.items())

    # Describing the model.

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._signature.overridable()

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    # Providers and options.

    def get_providers(self) -> list[str]:
        return list(provider_options_of(self._target))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return provider_options_of(self._target)

    @api_call()
    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        target = chosen_target(providers, provider_options, self._enable_fallback)
        if target != self._target:
            self._compile(target)

    def disable_fallback(self) -> None:
        """From now on, asking for a GPU that is not there is an error."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def get_session_options(self) -> Any:
        return self._options

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.started if self._trace else 0

    def end_profiling(self) -> str:
        """Write the trace and return the file's name, which is empty if profiling is off."""
        trace, self._trace = self._trace, None
        return trace.save() if trace else ""


@cache
def _background_threads(process: int) -> Executor:
    """A forked child has none of its parent's threads, so each process gets its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="nnopt run_async")


def _on_host(result: object) -> object:
    return np.asarray(result) if hasattr(result, "__cuda_array_interface__") else result


def _read_header(source: ResolvedSource) -> Mapping[str, Any]:
    with making_long_lived():
        from nnopt.compilation import readers

    return readers.read_header(source)


def _make_probe(source: ResolvedSource) -> str:
    with making_long_lived():
        from nnopt.compilation import readers

    return readers.read_probe(source, SIZE_PREFIX).hex()


def _with_weights(source: ResolvedSource, settings: SessionOptions) -> ResolvedSource:
    """Put into the model any weights that the options hold, or say where to find."""
    folder = None if source.path else settings.entries.get(WEIGHTS_FOLDER)
    if not settings.initializers and not folder:
        return source

    from nnopt.compilation import readers

    path = Path(folder, "model.onnx") if folder else source.path
    return resolve(readers.read_with_weights(source, settings.initializers, path), source.threads)
