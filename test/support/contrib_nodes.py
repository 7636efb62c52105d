"""Models of one node from onnxruntime's own domain."""

import numpy as np
from onnx import helper
from onnx_graph import Graph

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def i32(values):
    return np.asarray(values, np.int32)


def f32(values):
    return np.asarray(values, np.float32)


def codes(*shape):
    return np.asarray(RNG.integers(0, 256, shape), np.uint8)


def scales(*shape):
    return f32(RNG.uniform(0.002, 0.01, shape))


def one_node(kind, inputs, outputs, attributes, opset=17):
    """Every array is an input of the model. `outputs` has a letter for each, or _ to omit one."""
    g = Graph(opset=opset)
    names = ["" if x is None else g.input(f"x{n}", x) for n, x in enumerate(inputs)]
    domain, _, kind = kind.rpartition(".")
    results = [letter.strip("_") for letter in outputs]
    g.nodes.append(helper.make_node(kind, names, results, "node", domain=domain, **attributes))
    g.outputs = list(filter(None, results))
    model = g.model()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, g.feeds


def case(kind, *inputs, outputs="y", **attributes):
    is_standard = kind == "SimplifiedLayerNormalization"
    return kind if is_standard else f"com.microsoft.{kind}", inputs, outputs, attributes
