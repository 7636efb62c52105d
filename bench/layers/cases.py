"""The registry of cases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from bench.comparison import TOLERANCE
from bench.layers.graph import Dims, Graph, Operand
from bench.models import Arrays

Builder = Callable[..., str | list[str]]
"""Adds nodes to the graph that it is given first, and returns the graph's output or outputs."""


@dataclass(frozen=True)
class Case:
    """`tolerance` bounds the relative L2 error against onnxruntime."""

    builder: Builder
    dtype: DTypeLike
    opset: int
    tolerance: float

    def build(self, dynamic: bool) -> tuple[onnx.ModelProto, Arrays]:
        """Return the model and its inputs."""
        graph = Graph(dynamic, self.dtype)
        outputs = self.builder(graph)
        model = graph.model([outputs] if isinstance(outputs, str) else outputs, self.opset)
        return model, graph.feeds


CASES: dict[str, Case] = {}


def add(
    name: str,
    builder: Builder,
    *arguments: Any,
    dtype: DTypeLike = np.float32,
    opset: int = 21,
    tolerance: float = TOLERANCE,
    **keywords: Any,
) -> None:
    """Register the case that `builder(graph, *arguments, **keywords)` builds."""
    CASES[name] = Case(lambda g: builder(g, *arguments, **keywords), dtype, opset, tolerance)


def case(builder: Builder) -> Builder:
    """Register a builder that takes only the graph, under its own name."""
    add(builder.__name__, builder)
    return builder


def single(
    g: Graph, op: str, dims: Dims, *operands: Operand, results: int = 1, **attributes: Any
) -> list[str]:
    """Build one node on one input."""
    return g.results(results, op, g.input(*dims), *operands, **attributes)
