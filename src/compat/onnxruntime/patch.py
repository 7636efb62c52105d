"""`patch_onnxruntime`, which makes the libraries that use onnxruntime run on nnopt.

onnxruntime's classes are changed in place and not replaced, so that the patch also reaches names
that were imported earlier, subclasses and `isinstance`. A new session keeps one of ours in an
attribute, and its methods forward to that. A session without one runs onnxruntime's own code:
it is older than the patch, has fallen back, or belongs to `verify`.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnopt.compat.onnxruntime import interface
from nnopt.compat.onnxruntime.exceptions import translated
from nnopt.compat.onnxruntime.hidden_options import made_under_patch
from nnopt.compat.onnxruntime.hosted import HostedSession, warn_of_fallback, with_adapters
from nnopt.compat.onnxruntime.options import SessionOptions, recorded_calls
from nnopt.compat.onnxruntime.providers import CUDA_PROVIDER
from nnopt.compat.onnxruntime.session import DELEGATE
from nnopt.compat.onnxruntime.stand_in import install_stand_in
from nnopt.compat.onnxruntime.unhonoured import warn_once
from nnopt.compat.onnxruntime.values import OrtValue
from nnopt.errors import Error, UnsupportedError
from nnopt.support.api_calls import api_call
from nnopt.support.real_onnxruntime import import_onnxruntime, real_session, wants_real_session

_lock = threading.Lock()


@api_call()
def patch_onnxruntime(fallback: bool = False) -> None:
    """From now on, each new `onnxruntime.InferenceSession` in this process runs on nnopt.

    With `fallback`, a model that nnopt refuses runs on onnxruntime, with a warning. The latest
    call decides. If onnxruntime is not installed, a module with its interface takes its name.
    """
    with _lock:
        try:
            onnxruntime = import_onnxruntime()
        except ImportError:
            if not hasattr(sys.modules.get("onnxruntime"), "is_stand_in"):
                install_stand_in()
            if fallback:
                warn_once("onnxruntime is not installed, so no model can fall back to it")
            return
        if not hasattr(onnxruntime, "_nnopt_patch"):
            onnxruntime._nnopt_patch = _Patch(onnxruntime)
        onnxruntime._nnopt_patch.fallback = fallback


class _Patch:
    fallback = False

    def __init__(self, onnxruntime: Any) -> None:
        self._onnxruntime = onnxruntime
        self._native = sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"]
        self._result_class = _result_class(onnxruntime.OrtValue)
        self._patch_session(onnxruntime.InferenceSession)
        self._patch_binding(onnxruntime.IOBinding)
        self._record_options(onnxruntime.SessionOptions, onnxruntime.RunOptions)
        self._patch_functions()

    def _patch_session(self, cls: Any) -> None:
        original = cls.__init__

        @functools.wraps(original)
        def initialize(
            session: Any, path_or_bytes: Any, sess_options: Any = None, *more: Any, **named: Any
        ) -> None:
            vars(session).pop(DELEGATE, None)
            if wants_real_session():
                original(session, path_or_bytes, sess_options, *more, **named)
                return
            arguments = (path_or_bytes, sess_options or self._onnxruntime.SessionOptions(), *more)
            make_real = functools.partial(real_session, *arguments, **named)
            try:
                with self._translating():
                    ours = HostedSession(make_real, self.fallback, *arguments, **named)
            except Exception as error:
                if not self.fallback or isinstance(error, Warning):
                    raise
                original(session, *arguments, **named)
                warn_of_fallback(path_or_bytes, error)
            else:
                setattr(session, DELEGATE, ours)

        # Its own `io_binding` makes an `onnxruntime.IOBinding`, which is what callers expect.
        self._forward_methods(cls, kept=("io_binding",))
        cls.__init__ = initialize

    def _patch_binding(self, cls: Any) -> None:
        original = cls.__init__

        @functools.wraps(original)
        def initialize(binding: Any, session: Any) -> None:
            ours = getattr(session, DELEGATE, session)
            if isinstance(ours, interface.InferenceSession):
                setattr(binding, DELEGATE, ours.io_binding())
            else:
                original(binding, session)

        self._forward_methods(cls)
        cls.__init__ = initialize

    def _forward_methods(self, cls: Any, kept: tuple[str, ...] = ()) -> None:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if not name.startswith("_") and name not in kept:
                setattr(cls, name, self._forwarding(name, method))

        def attribute(instance: Any, name: str) -> Any:
            ours = vars(instance).get(DELEGATE)
            if ours is None or name.startswith("__") or not hasattr(ours, name):
                raise AttributeError(f"'{cls.__name__}' object has no attribute '{name}'")
            return getattr(ours, name)

        cls.__getattr__ = attribute

    def _forwarding(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        may_give_values = name in ("run_with_ort_values", "get_outputs")
        # onnxruntime reports what goes wrong with a binding as a plain RuntimeError.
        more = (RuntimeError,) if "bind" in name else ()

        @functools.wraps(original)
        def method(instance: Any, /, *arguments: Any, **named: Any) -> Any:
            if (ours := vars(instance).get(DELEGATE)) is None:
                return original(instance, *arguments, **named)
            try:
                if not hasattr(ours, name):
                    raise UnsupportedError(f"nnopt does not implement {original.__qualname__}")
                result = getattr(ours, name)(*arguments, **named)
            except Error as error:
                raise translated(error, self._native, *more) from error.__cause__
            return list(map(self._as_theirs, result)) if may_give_values else result

        return method

    def _as_theirs(self, value: object) -> object:
        """Give a result as onnxruntime's `OrtValue`, which sessions of both kinds accept."""
        is_tensor = isinstance(value, OrtValue) and value.is_tensor()
        return self._result_class.holding(value) if is_tensor else value

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise translated(error, self._native) from error.__cause__

    def _record_options(self, session_options: Any, run_options: Any) -> None:
        def repeat(name: str, options: object, *arguments: Any) -> None:
            getattr(recorded_calls.setdefault(options, SessionOptions()), name)(*arguments)

        _after(session_options, "__init__", made_under_patch.add)
        for name in vars(SessionOptions):
            if name.startswith(("add_", "register_")):
                _after(session_options, name, functools.partial(repeat, name))
        _after(run_options, "add_active_adapter", lambda options, _: with_adapters.add(options))

    def _patch_functions(self) -> None:
        onnxruntime = self._onnxruntime
        had_cuda = CUDA_PROVIDER in onnxruntime.get_available_providers()
        if had_cuda and interface.get_device() == "CPU":  # Libraries would move there silently.
            warn_once(f"nnopt has no {CUDA_PROVIDER} here; it needs a GPU and nnopt[cuda]")
        onnxruntime.get_available_providers = interface.get_available_providers
        onnxruntime.get_device = interface.get_device
        _after(onnxruntime, "set_seed", interface.set_seed)


def _after(owner: Any, name: str, then: Callable[..., object]) -> None:
    """Follow each call of one of onnxruntime's native functions, if this release has it."""
    if (original := getattr(owner, name, None)) is None:
        return

    def both(*arguments: Any) -> Any:
        result = original(*arguments)
        then(*arguments)
        return result

    both.__name__, both.__doc__ = name, original.__doc__
    setattr(owner, name, both)


def _result_class(base: Any) -> Any:
    class Result(base):  # type: ignore[misc]
        """onnxruntime only borrows an array's memory, so its views of it could outlive it."""

        @classmethod
        def holding(cls, ours: OrtValue) -> Any:
            array = ours.numpy()
            if array.dtype.kind in "OUST":
                return ours
            if array.dtype.isbuiltin == 1:
                value = cls.ortvalue_from_numpy(array)
            else:
                bits = array.view(np.dtype(f"u{array.itemsize}"))
                value = cls.ortvalue_from_numpy_with_onnx_type(bits, ours.element_type())
            value.numpy, value._ours = ours.numpy, ours
            return value

        def __dlpack__(self, **options: Any) -> Any:
            return self._ours.__dlpack__(**options)

    Result.__name__ = base.__name__  # onnxruntime's `run` knows its values by the class's name.
    return Result
