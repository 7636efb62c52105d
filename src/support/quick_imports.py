"""Importing the compiler quickly, which is a third of a small model's first compilation.

xDSL and nnopt define some five hundred dataclasses. Before Python 3.13, each of their generated
methods is compiled from text on its own, and that is two fifths of the imports. Few of those
methods are ever called, so all but `__init__` are left to be compiled at their first call.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from nnopt.support.garbage_collection import collector_paused, skip_young_generations

_OUR_PACKAGES = ("nnopt.", "xdsl.")
_MAKER = "_create_fn"
"""This function of `dataclasses` compiles one method. Python 3.13 has none, and needs no help."""

_replacing = threading.Lock()


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Surround imports. What they make all stays, so the garbage collector need not look at it."""
    imported = len(sys.modules)
    with collector_paused(), deferring_dataclass_methods():
        yield
        if len(sys.modules) > imported:  # The caller's young garbage ages too.
            skip_young_generations()


@contextmanager
def deferring_dataclass_methods() -> Iterator[None]:
    """Other packages' dataclasses are made as usual, and ours behave as usual."""
    make = getattr(dataclasses, _MAKER, None)
    if make is None or not _replacing.acquire(blocking=False):
        yield
        return
    try:
        setattr(dataclasses, _MAKER, partial(_make_method, make))
        yield
    finally:
        setattr(dataclasses, _MAKER, make)
        _replacing.release()


def _make_method(make: Callable[..., Any], name: str, *text: Any, **scope: Any) -> Any:
    module = (scope.get("globals") or {}).get("__name__", "")
    if name == "__init__" or not module.startswith(_OUR_PACKAGES):
        return make(name, *text, **scope)
    method = None

    def stand_in(self: object, *arguments: Any) -> Any:
        nonlocal method
        method = method or make(name, *text, **scope)
        for kind in type(self).__mro__:
            if vars(kind).get(name) is stand_in:
                method.__qualname__ = stand_in.__qualname__
                setattr(kind, name, method)
        return method(self, *arguments)

    stand_in.__name__ = name
    return stand_in
