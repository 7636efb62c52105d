"""ONNX's table of converters. An operator that has none is inlined from its function body.

Outside the standard domain, an operator is named as in "com.microsoft.QGemm".
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from nnopt.importers.nodes import Node, Takes
from nnopt.importers.onnx.labels import Vocabulary
from nnopt.importers.onnx.values import Value
from nnopt.importers.registry import ConverterTable

CONVERTERS = ConverterTable[Value]()
converts = CONVERTERS.register
converts_fused = partial(converts, takes=Takes.FLOATS)


@dataclass(frozen=True)
class OnnxNode(Node):
    opset: int
    outputs: tuple[str, ...]
    precedes_layer: bool
    """Whether a convolution or a matrix product may depend on its results."""
    vocabulary: Vocabulary
