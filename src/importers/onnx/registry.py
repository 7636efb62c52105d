"""ONNX's table of converters. An operator that has none is inlined from its function body.

Outside the standard domain, an operator is named as in "com.microsoft.QGemm".
"""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache, partial

from nnopt.importers.nodes import Node, Takes
from nnopt.importers.onnx.labels import Vocabulary
from nnopt.importers.onnx.values import Value
from nnopt.importers.registry import ConverterTable
from nnopt.support.quick_imports import importing_quickly

CONVERTERS = ConverterTable[Value]()
converts = CONVERTERS.register
converts_fused = partial(converts, takes=Takes.FLOATS)


@cache
def load_converters(all_domains: bool) -> None:
    """The modules in `ops` register their converters. Its packages hold the other domains'."""
    ops = importlib.import_module(f"{__package__}.ops")
    find = pkgutil.walk_packages if all_domains else pkgutil.iter_modules
    with importing_quickly():
        for module in find(ops.__path__, f"{ops.__name__}."):
            if all_domains or not module.ispkg:
                importlib.import_module(module.name)


@dataclass(frozen=True)
class OnnxNode(Node):
    opset: int
    outputs: tuple[str, ...]
    precedes_layer: bool
    """Whether a convolution or a matrix product may depend on its results."""
    vocabulary: Vocabulary
    block_size: int
    """The channels in a block, for the domain com.microsoft.nchwc."""
