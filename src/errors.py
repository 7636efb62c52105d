"""The exceptions that nnopt raises on purpose. Anything else that escapes is a bug."""

from __future__ import annotations


class Error(Exception):
    """The base of every fault of a model, of data or of a request."""


class ModelError(Error):
    """The model is missing, damaged or inconsistent."""


class UnsupportedError(ModelError):
    """The model may be valid, but it needs something that nnopt does not implement."""


class UndeterminedError(UnsupportedError):
    """The graph's structure depends on more than the types of its inputs.

    Importing can go on once the values of `inputs`, or else all the shapes, are fixed.
    """

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.inputs = inputs


class InputError(Error, ValueError):
    """The data given to a model does not fit it."""


class UsageError(Error, ValueError):
    """An option or argument is wrong, such as the name of a pass."""


class OutputError(Error):
    """A result could not be written."""


class TerminatedError(Error):
    """A run was stopped through `RunOptions.terminate`."""


class OutOfMemoryError(Error, MemoryError):
    """The process could not get the memory that a step needed."""


class DeviceError(Error):
    """A GPU or its driver is missing, or has failed."""
