"""A module named `onnxruntime` for a process in which that package is not installed."""

from __future__ import annotations

import importlib.util
import itertools
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from nnopt.compat.onnxruntime import interface
from nnopt.compat.onnxruntime.exceptions import COUNTERPARTS

VERSION = "1.32.0"
"""The interface follows this release, and libraries compare it with the least that they need."""


def install_stand_in() -> None:
    """With no native errors to tell apart, each of its error classes is the nearest of ours."""
    names: dict[str, Any] = {name: getattr(interface, name) for name in interface.__all__}
    errors = {
        theirs: _common_base([ours for ours, row in COUNTERPARTS.items() if theirs in row])
        for theirs in itertools.chain(*COUNTERPARTS.values())
    }
    _add_module("onnxruntime", names | {"__version__": VERSION, "is_stand_in": True})
    _add_module("onnxruntime.capi", {})
    _add_module("onnxruntime.capi.onnxruntime_inference_collection", names)
    _add_module("onnxruntime.capi.onnxruntime_pybind11_state", names | errors)
    _add_module("onnxruntime.capi._pybind_state", names | errors)


def _common_base(kinds: list[Any]) -> type:
    mro: tuple[type, ...] = kinds[0].__mro__
    return next(base for base in mro if all(issubclass(kind, base) for kind in kinds))


def _add_module(name: str, contents: dict[str, Any]) -> None:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(contents)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
