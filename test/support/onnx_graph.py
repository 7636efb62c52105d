"""Building small ONNX models in a few lines."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper, numpy_helper

Array = npt.NDArray[Any]
Tensors = dict[str, Array]
Shape = Sequence[int | str | None]

INT64_MAX = 2**63 - 1
INT64_MIN = -(2**63)


def f32(values: npt.ArrayLike) -> Array:
    return np.asarray(values, np.float32)


def i64(values: npt.ArrayLike) -> Array:
    return np.asarray(values, np.int64)


def describe(name: str, value: Array, shape: Shape | None = None) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape if shape is None else shape)


class Graph:
    """One model under construction, with the inputs it is to be run on."""

    def __init__(self, name: str = "net", opset: int = 17, prefix: str = "") -> None:
        self.name, self.opset, self.prefix = name, opset, prefix
        self.functions: list[onnx.FunctionProto] = []
        self.ir_version: int | None = None
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[str] = []
        self.feeds: Tensors = {}
        self.from_spec: Tensors = {}

    def normal(self, *shape: int) -> Array:
        return f32(self.rng.standard_normal(shape))

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return f32(self.rng.uniform(low, high, shape))

    def integers(self, low: int, high: int, dtype: npt.DTypeLike, *shape: int) -> Array:
        """Random integers from low to high, both included."""
        return self.rng.integers(low, high + 1, shape).astype(dtype)

    def input(self, name: str, value: Array, shape: Shape | None = None) -> str:
        """`shape` is the declared one, which may name its dimensions."""
        self.inputs.append(describe(name, value, shape))
        self.feeds[name] = value
        return name

    def constant(self, value: Array | np.generic, name: str | None = None) -> str:
        name = name or f"{self.prefix}c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(
        self, kind: str, *args: str | Array | np.generic, name: str | None = None, **attrs: Any
    ) -> str:
        """Add a node with one result, named as that is; array arguments become initializers."""
        name = name or f"{self.prefix}t{len(self.nodes)}"
        names = [arg if isinstance(arg, str) else self.constant(arg) for arg in args]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attrs))
        return name

    def output(self, name: str, kind: str, *args: str | Array | np.generic, **attrs: Any) -> str:
        """Add a node whose result is a graph output."""
        self.outputs.append(name)
        return self.op(kind, *args, name=name, **attrs)

    def ops(
        self, results: str, kind: str, *args: str | Array | np.generic, **attrs: Any
    ) -> list[str]:
        """Add a node with several results, named as the first is; spaces separate the names."""
        outputs = results.split()
        self.op(kind, *args, name=outputs[0], **attrs)
        self.nodes[-1].output.extend(outputs[1:])
        return outputs

    def inner(self, name: str, **inputs: tuple[npt.DTypeLike, Shape | None]) -> Graph:
        """A branch or a loop's body. The names that it makes up do not hide this graph's."""
        inner = Graph(name, self.opset, f"{name}_")
        for key, (dtype, shape) in inputs.items():
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            inner.inputs.append(helper.make_tensor_value_info(key, element, shape))
        return inner

    def giving(self, *outputs: str) -> onnx.GraphProto:
        """This graph as an attribute. onnxruntime wants each output to be made inside it."""
        self.outputs = [self.op("Identity", output) for output in outputs]
        return self.model().graph

    def norm_parameters(self, channels: int) -> list[Array]:
        """Scale (of both signs), bias, mean and variance for BatchNormalization."""
        scale = self.uniform(0.5, 2.0, channels) * f32(np.resize([1, -1], channels))
        return [scale, self.normal(channels), self.normal(channels), self.uniform(0.2, 2, channels)]

    def model(self) -> onnx.ModelProto:
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, self.name, self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = self.ir_version or max(4, helper.find_min_ir_version_for(opsets))
        opsets += [helper.make_opsetid(name, 1) for name in {f.domain for f in self.functions}]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, functions=self.functions
        )

    def save(self, path: Path) -> Path:
        path.write_bytes(self.model().SerializeToString())
        return path


def small_cnn(batch: int | str = 2) -> Graph:
    """Conv, batch norm, Relu, pooling and a classifier, with inputs for a batch of two."""
    g = Graph("small_cnn")
    x = g.input("x", g.normal(2, 3, 6, 5), [batch, 3, 6, 5])
    conv = g.op("Conv", x, g.normal(8, 3, 3, 3) / 4, pads=[1, 1, 1, 1], name="stem")
    normed = g.op("BatchNormalization", conv, *g.norm_parameters(8), name="norm")
    pooled = g.op("GlobalAveragePool", g.op("Relu", normed, name="act"), name="pool")
    g.output("y", "Gemm", g.op("Flatten", pooled, name="flat"), g.normal(4, 8), transB=1)
    return g


def lookup() -> Graph:
    """Rows of a table of ten, chosen by any number of indices."""
    g = Graph("lookup")
    rows = g.op("Gather", g.normal(10, 4), g.input("ids", i64([3, -1, 0]), ["n"]), name="embed")
    g.output("y", "Neg", rows)
    return g
