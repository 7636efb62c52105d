"""The exceptions that nnopt raises on purpose. Anything else that escapes is a bug."""

from __future__ import annotations


class Error(Exception):
    """The base of every fault of a model, of data or of a request."""


class ModelError(Error):
    """The model is missing, damaged or inconsistent."""


class UnsupportedError(ModelError):
    """The model may be valid, but it needs something that nnopt does not implement."""


class InputError(Error):
    """The data given to a model does not fit it."""


class UsageError(Error):
    """An option or argument is wrong, such as the name of a pass."""


class OutputError(Error):
    """A result could not be written."""
