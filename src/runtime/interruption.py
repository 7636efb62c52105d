"""Stopping a run that is under way, by Ctrl-C or at the request of another thread."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar

from nnopt.errors import TerminatedError

T = TypeVar("T")

_should_stop: ContextVar[Callable[[], object] | None] = ContextVar("should_stop", default=None)


def stop_when(should_stop: Callable[[], object], run: Callable[[], T]) -> T:
    """Call `run`, whose inferences ask `should_stop` now and then and raise once it answers yes.

    A context manager would add half to the time of a small model's call.
    """
    token = _should_stop.set(should_stop)
    try:
        check_stop()
        return run()
    finally:
        _should_stop.reset(token)


def check_stop() -> None:
    if (should_stop := _should_stop.get()) is not None and should_stop():
        raise TerminatedError("the run was stopped, because the terminate flag is set")


def may_be_stopped() -> bool:
    """Signals reach only the main thread. A run that nothing can stop need not take the GIL."""
    return threading.get_ident() == threading.main_thread().ident or _should_stop.get() is not None


class Callback:
    """A function for generated code to call. It gives 0, or 1 after putting an error in `errors`.

    Once it has given 1, it must not be called again.

    Python runs pending signal handlers as it enters a function, where no `try` could catch their
    exception: ctypes would drop it and return garbage. A generator resumes inside its `try`.
    """

    def __init__(
        self, function: Callable[[Any], object], argument: type, errors: list[BaseException]
    ) -> None:
        calls = _guarded_calls(function, errors)
        next(calls)
        self._native = ctypes.CFUNCTYPE(ctypes.c_int64, argument)(calls.send)
        self.address = ctypes.cast(self._native, ctypes.c_void_p).value or 0


def _guarded_calls(
    function: Callable[[Any], object], errors: list[BaseException]
) -> Generator[int, Any, None]:
    try:
        while True:
            function((yield 0))
    except GeneratorExit:
        raise
    except BaseException as error:
        errors += (error,)  # A call or a loop here would let a second signal's handler raise.
    yield 1
