"""Builds a case's ONNX graph, with seeded weights and inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from bench.models import Arrays

Array = NDArray[Any]
Dim = int | str
"""A size. One that is written as "height=56" is dynamic, unless the graph has fixed shapes."""
Dims = Sequence[Dim]
Operand = str | ArrayLike
"""The name of a value, or a constant."""


def image(channels: int, size: int) -> Dims:
    return ["batch=1", channels, f"height={size}", f"width={size}"]


def signal(channels: int, length: int) -> Dims:
    return ["batch=1", channels, f"length={length}"]


def volume(channels: int, depth: int, size: int) -> Dims:
    return ["batch=1", channels, f"depth={depth}", f"height={size}", f"width={size}"]


def tokens(length: int, width: int) -> Dims:
    return ["batch=1", f"length={length}", width]


class Graph:
    """Collects nodes in order. `g.Relu(x)` adds one, and gives the name of its result."""

    def __init__(self, dynamic: bool, dtype: DTypeLike) -> None:
        self._dynamic, self._dtype = dynamic, dtype
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self.rng = np.random.default_rng(0)
        self.feeds: Arrays = {}
        self.sizes: dict[str, int] = {}
        """The size that the feeds give to each named dimension."""

    def input(self, *dims: Dim, draw: Callable[[list[int]], Array] | None = None) -> str:
        """Add an input of normal values, or of `draw(shape)`."""
        parts = [str(dim).rpartition("=") for dim in dims]
        shape = [int(size) for _, _, size in parts]
        declared = [name if name and self._dynamic else int(size) for name, _, size in parts]
        self.sizes |= {name: int(size) for name, _, size in parts if name}
        value = draw(shape) if draw else self.rng.standard_normal(shape)
        if value.dtype.kind == "f":
            value = value.astype(self._dtype)
        name = f"input{len(self._inputs)}"
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, element, declared))
        self.feeds[name] = value
        return name

    def image(self, channels: int, size: int) -> str:
        return self.input(*image(channels, size))

    def uniform(self, low: float, high: float, *dims: Dim) -> str:
        return self.input(*dims, draw=lambda shape: self.rng.uniform(low, high, shape))

    def indices(self, bound: int, *dims: Dim) -> str:
        return self.input(*dims, draw=lambda shape: self.rng.integers(0, bound, shape))

    def weight(self, *shape: int) -> Array:
        scale = math.sqrt(math.prod(shape[1:]))
        return (self.rng.standard_normal(shape) / scale).astype(self._dtype)

    def floats(self, value: ArrayLike) -> Array:
        return np.array(value, self._dtype)

    def results(self, count: int, op: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` results."""
        names = [f"{op}{len(self._nodes)}_{i}" for i in range(count)]
        inputs = [self._named(operand) for operand in operands]
        self._nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
        return names

    def node(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.results(1, op, *operands, **attributes)[0]

    def __getattr__(self, op: str) -> Callable[..., str]:
        return partial(self.node, op)

    def model(self, outputs: Sequence[str], opset: int) -> onnx.ModelProto:
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "case", self._inputs, declared, self._constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(operand), name))
        return name
