"""ONNX's table of converters. An operator that has none is inlined from its function body.

Outside the standard domain, an operator is named as in "com.microsoft.QGemm".
"""

from __future__ import annotations

import importlib
import pkgutil
import threading
from dataclasses import dataclass
from functools import cache, partial

from nnopt.importers.nodes import Node, Takes
from nnopt.importers.onnx.labels import Vocabulary
from nnopt.importers.onnx.values import Value
from nnopt.importers.registry import ConverterTable

CONVERTERS = ConverterTable[Value]()
converts = CONVERTERS.register
converts_fused = partial(converts, takes=Takes.FLOATS)


FIRST_MODERN_OPSET = 9
"""Converters for operators as they were before this opset may be in a module of their own."""

_OPS = f"{__package__}.ops"
_COMMON_FIRST = (
    *("arithmetic", "movement", "reshape", "casts", "linear_algebra", "reductions", "norms"),
    *("indexing", "convolutions", "pools", "padding", "resize", "quantized"),
)
_loading = threading.RLock()
_complete: set[str] = set()
"""The operators whose modules have run to their end. Ctrl-C can leave others half registered."""


@cache
def load_converters() -> None:
    """The modules in `ops` register their converters. Its packages hold the other domains'."""
    with _loading:
        while _modules_to_load():
            _load_next_module()
        for module in pkgutil.walk_packages(importlib.import_module(_OPS).__path__, f"{_OPS}."):
            importlib.import_module(module.name)


def load_standard_converter(op_type: str) -> None:
    """Import modules only until one has this operator, as it is in the modern opsets."""
    with _loading:
        while op_type not in _complete and _modules_to_load():
            _load_next_module()


@cache
def _modules_to_load() -> list[str]:
    """Give the one list of the standard domain's modules, which shrinks as they are imported."""
    found = pkgutil.iter_modules(importlib.import_module(_OPS).__path__)
    return list(dict.fromkeys([*_COMMON_FIRST, *(x.name for x in found if not x.ispkg)]))


def _load_next_module() -> None:
    importlib.import_module(f"{_OPS}.{_modules_to_load()[0]}")
    _complete.update(CONVERTERS.versions)
    del _modules_to_load()[0]


@dataclass(frozen=True)
class OnnxNode(Node):
    opset: int
    outputs: tuple[str, ...]
    precedes_layer: bool
    """Whether a convolution or a matrix product may depend on its results."""
    vocabulary: Vocabulary
    block_size: int
    """The channels in a block, for the domain com.microsoft.nchwc."""
    inputs: tuple[Value | None, ...]
    """These have their own types, where the converter may be given wider ones."""
