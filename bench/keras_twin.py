"""Writes a Keras image classifier as the ONNX graph of the same architecture and weights.

The twin is spelled as PyTorch's exporter would spell it: channels first, with padding as an
attribute and batch normalisation as one node.
"""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import onnx
from keras import layers

from bench.graph_builder import BATCH_NORM_PARAMETERS, INPUT, GraphBuilder


@dataclass(frozen=True)
class Value:
    """`pads` is padding that the next window has still to apply: top, left, bottom and right."""

    name: str
    pads: tuple[int, ...] = (0, 0, 0, 0)


def build_twin(model: Any) -> onnx.ModelProto:
    graph = GraphBuilder()
    first, *middle, last = model.layers
    values = {first.output.name: Value(INPUT)}
    for layer in middle:
        operands = [values[x.name] for x in keras.tree.flatten(layer.input)]
        values[layer.output.name] = _convert(graph, layer, *operands)
    kernel, bias = last.get_weights()
    graph.logits(last.name, values[last.input.name].name, kernel.T, bias)
    return graph.model(model.name)


def _convert(graph: GraphBuilder, layer: Any, x: Value, *others: Value) -> Value:
    def node(op: str, *inputs: Value, **attributes: Any) -> Value:
        return Value(graph.node(op, layer.name, [value.name for value in inputs], **attributes))

    def parameter(role: str, array: Any) -> Value:
        return Value(graph.parameter(f"{layer.name}.{role}", np.asarray(array, np.float32)))

    def per_channel(role: str, array: Any) -> Value:
        return parameter(role, np.reshape(array, (-1, 1, 1)))

    def activated(y: Value) -> Value:
        if (name := layer.activation.__name__) == "linear":
            return y
        if name == "silu":
            return node("Mul", y, node("Sigmoid", y))
        return node({"relu": "Relu", "sigmoid": "Sigmoid"}[name], y)

    match layer:
        case layers.ZeroPadding2D(padding=((top, bottom), (left, right))):
            # For a max pool too: it follows a ReLU, so the zeros never win.
            return replace(x, pads=(top, left, bottom, right))
        case layers.Conv2D() | layers.DepthwiseConv2D():
            kernel, *bias = layer.get_weights()
            depthwise = isinstance(layer, layers.DepthwiseConv2D)
            filters = kernel.transpose((2, 3, 0, 1) if depthwise else (3, 2, 0, 1))
            operands = [x, parameter("weight", filters), *(parameter("bias", b) for b in bias)]
            window = _window(layer, layer.kernel_size, x)
            return activated(
                node("Conv", *operands, group=len(filters) if depthwise else 1, **window)
            )
        case layers.MaxPooling2D():
            return node("MaxPool", x, **_window(layer, layer.pool_size, x))
        case layers.BatchNormalization():
            statistics = map(parameter, BATCH_NORM_PARAMETERS, layer.get_weights())
            return node("BatchNormalization", x, *statistics, epsilon=layer.epsilon)
        case layers.Activation():
            return activated(x)
        case layers.ReLU():
            return node("Clip", x, parameter("min", 0), parameter("max", layer.max_value))
        case layers.Add():
            return node("Add", x, *others)
        case layers.Multiply():
            return node("Mul", x, *others)
        case layers.GlobalAveragePooling2D():
            return node("GlobalAveragePool", x)
        case layers.Reshape(target_shape=(1, 1, _)) | layers.Dropout():
            return x
        case layers.Rescaling(offset=0.0):
            return node("Mul", x, per_channel("scale", layer.scale))
        case layers.Normalization():
            centred = node("Sub", x, per_channel("mean", layer.mean))
            return node("Div", centred, per_channel("deviation", np.sqrt(layer.variance)))
    raise NotImplementedError(f"the layer '{layer.name}' has no twin")


def _window(layer: Any, kernel: tuple[int, int], x: Value) -> dict[str, Any]:
    pads = x.pads
    if layer.padding == "same":
        sizes = zip(
            layer.input.shape[1:3], layer.output.shape[1:3], layer.strides, kernel, strict=True
        )
        totals = [max((out - 1) * stride + extent - size, 0) for size, out, stride, extent in sizes]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    return {"kernel_shape": kernel, "strides": layer.strides, "pads": pads}
