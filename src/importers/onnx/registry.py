"""ONNX's table of converters. An operator that has none is inlined from its function body.

Outside the standard domain, an operator is named as in "com.microsoft.QGemm".
"""

from __future__ import annotations

import importlib
import itertools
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


@cache
def load_converters() -> None:
    """The modules in `ops` register their converters. Its packages hold the other domains'."""
    with _loading:
        for module in pkgutil.walk_packages(importlib.import_module(_OPS).__path__, f"{_OPS}."):
            importlib.import_module(module.name)


def load_standard_converter(op_type: str) -> None:
    """Import modules only until one has this operator, as it is in the modern opsets."""
    with _loading:
        if op_type in CONVERTERS:
            return
        found = pkgutil.iter_modules(importlib.import_module(_OPS).__path__)
        for name in itertools.chain(_COMMON_FIRST, (x.name for x in found if not x.ispkg)):
            importlib.import_module(f"{_OPS}.{name}")
            if op_type in CONVERTERS:
                break


@dataclass(frozen=True)
class OnnxNode(Node):
    opset: int
    outputs: tuple[str, ...]
    precedes_layer: bool
    """Whether a convolution or a matrix product may depend on its results."""
    vocabulary: Vocabulary
    block_size: int
    """The channels in a block, for the domain com.microsoft.nchwc."""
