"""Errors that both nnopt's classes and onnxruntime's catch, for code that names either."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

from nnopt.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    UnsupportedError,
    UsageError,
)

COUNTERPARTS: dict[type[Error], tuple[str, ...]] = {
    UnsupportedError: ("NotImplemented", "InvalidGraph", "Fail"),
    ModelError: ("InvalidProtobuf", "InvalidGraph", "NoSuchFile", "Fail"),
    InputError: ("InvalidArgument", "RuntimeException", "Fail"),
    UsageError: ("InvalidArgument",),
    DeviceError: ("EPFail", "Fail"),
    Error: ("Fail",),
}
"""onnxruntime divides each of our kinds among several classes. The first row that fits applies."""


def translated(error: Error, native: ModuleType, *more: type[Exception]) -> Error:
    """Return a copy that is also of the classes in onnxruntime's `native` module, and of `more`."""
    kinds: Any = (type(error), *more)
    copy = _joint_class(native, *kinds)(*error.args)
    copy.__cause__ = error.__cause__
    return copy.with_traceback(error.__traceback__)


@cache
def _joint_class(native: ModuleType, kind: type[Error], *more: type) -> type[Error]:
    names = next(names for ours, names in COUNTERPARTS.items() if issubclass(kind, ours))
    theirs = [getattr(native, name) for name in names]
    bases = (kind, *(base for base in (*theirs, *more) if not issubclass(kind, base)))

    def reduce(error: Error) -> tuple[Any, ...]:
        return kind, error.args  # The joint class has no name that another process could import.

    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce__": reduce})
