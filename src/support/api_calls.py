"""Guards around every call from a user's program into the compiler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnopt.errors import Error, OutOfMemoryError
from nnopt.support.forks import delaying_forks


@contextmanager
def api_call() -> Iterator[None]:
    """Another thread may fork safely, and running out of memory raises one of our errors."""
    with delaying_forks(), reporting_memory():
        yield


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"out of memory: {error}".removesuffix(": ")) from error
