"""Counts a model's floating-point operations: two per multiply-add in Conv, MatMul and Gemm.

This is the textbook count. A runtime that saves multiplications, as Winograd's method does, can
therefore pass 100% of the FMA peak.
"""

import math
from collections.abc import Iterable

import onnx
import onnxruntime
from onnx import TensorProto, helper

from bench.models import Model, Shapes
from nnopt.support.real_onnxruntime import real_session


def count_flops(model: Model) -> int:
    proto = onnx.load(model.path())
    products = [node for node in proto.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    values = {name for node in products for name in (*node.input[:2], node.output[0])}
    shapes = _observe_shapes(proto, model, values)
    return sum(2 * math.prod(shapes[node.output[0]]) * _depth(node, shapes) for node in products)


def _depth(node: onnx.NodeProto, shapes: Shapes) -> int:
    """The number of multiply-adds behind one element of the node's result."""
    if node.op_type == "Conv":
        return math.prod(shapes[node.input[1]][1:])
    transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return shapes[node.input[0]][0 if transposed else -1]


def _observe_shapes(proto: onnx.ModelProto, model: Model, values: Iterable[str]) -> Shapes:
    """Adds a Shape output for each value and runs the model.

    onnx's shape inference cannot follow the shape arithmetic in a model of an older opset.
    """
    probes = {value: f"shape of {value}" for value in values}
    for value, probe in probes.items():
        proto.graph.node.append(helper.make_node("Shape", [value], [probe]))
        proto.graph.output.append(helper.make_tensor_value_info(probe, TensorProto.INT64, None))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = real_session(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    results = session.run(list(probes.values()), model.inputs())
    return {value: tuple(shape.tolist()) for value, shape in zip(probes, results, strict=True)}
