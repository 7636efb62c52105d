"""Rewrites that look harmless, and special and extreme values."""

import numpy as np
from onnx import TensorProto
from onnx_graph import Graph, f32

from hard_cases.registry import case, exact

# Rewrites that look harmless


@exact
def cast_chains_that_truncate(g: Graph) -> None:
    """A cast through int32 drops fractions, so it can be neither cancelled nor skipped."""
    x = g.input("x", f32([-2.75, -0.625, 0.0, 0.375, 0.875, 1.5, 7.25]))
    whole = g.op("Cast", g.op("Cast", x, to=TensorProto.INT32), to=TensorProto.FLOAT)
    g.output("fraction", "Sub", x, whole)
    g.output("nonzero", "Cast", g.op("Cast", x, to=TensorProto.INT32), to=TensorProto.BOOL)


@exact
def neutral_constant_broadcasts(g: Graph) -> None:
    """Adding zeros or multiplying by ones cannot be removed when it enlarges the shape."""
    x = g.input("x", g.normal(1, 4))
    g.output("added", "Neg", g.op("Add", x, np.zeros((3, 4), np.float32)))
    g.output("scaled", "Neg", g.op("Mul", x, np.ones((1, 1, 1), np.float32)))


@case()
def lookalike_nodes_differ(g: Graph) -> None:
    """Nodes with the same inputs are not duplicates if attributes or operand order differ."""
    x, y = g.input("x", g.normal(4, 4)), g.input("y", g.normal(4, 4))
    g.output("axes", "Sub", g.op("Softmax", x, axis=0), g.op("Softmax", x, axis=1))
    g.output("slopes", "Sub", g.op("LeakyRelu", x, alpha=0.1), g.op("LeakyRelu", x, alpha=0.3))
    g.output("order", "Sub", g.op("MatMul", x, y), g.op("MatMul", y, x))


@exact
def relu_then_clip_float64(g: Graph) -> None:
    """Merging Relu into Clip must raise the lower bound to zero and keep float64 precision."""
    x = g.input("x", np.linspace(-2.1, 2.1, 12))
    g.output("y", "Clip", g.op("Relu", x), np.float64(-0.7), np.float64(1.3))


# Special and extreme values


@exact
def nan_through_relu_max_clip(g: Graph) -> None:
    """NaN should pass through Relu, Clip, Max and Min, whichever operand holds it."""
    a = g.input("a", f32([np.nan, 1.5, -2.0, np.inf, -np.inf, 3.0, np.nan, -1.0, np.nan]))
    b = g.input("b", f32([0.5, np.nan, -3.0, 1.0, 1.0, np.nan, -4.0, 2.0, 1.0]))
    g.output("relu", "Relu", a)
    g.output("clip", "Clip", a, f32(0), f32(6))
    g.output("max", "Max", a, b)
    g.output("min", "Min", a, b)


@exact
def infinity_defeats_algebra(g: Graph) -> None:
    """x * 0, x - x and x / x are not constants when x may be infinite, NaN or zero."""
    x = g.input("x", f32([2.0, np.inf, -np.inf, np.nan, 0.0, -4.0]))
    g.output("times_zero", "Mul", x, f32(0))
    g.output("minus_self", "Sub", x, x)
    g.output("over_self", "Div", x, x)


@case()
def attention_minus_infinity_mask(g: Graph) -> None:
    """Masked scores, even at the start of a row, must get weight zero and not produce NaN."""
    q, k, v = (g.input(name, g.normal(2, 5, 4)) for name in "qkv")
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 1])), f32(0.5))
    mask = f32(np.where(np.tri(5, k=-1, dtype=bool), -np.inf, 0))
    weights = g.op("Softmax", g.op("Add", scores, g.input("mask", mask)), axis=-1)
    g.output("y", "MatMul", weights, v)


@case()
def activations_far_from_zero(g: Graph) -> None:
    """Textbook formulas overflow in exp for large inputs whose true results are finite."""
    values = f32([[-1000, -200, -95, -20, -0.5], [0.5, 20, 95, 200, 1000]])
    x = g.input("x", values)
    for kind in ("Sigmoid", "Tanh", "Softplus", "Softmax", "LogSoftmax"):
        g.output(kind.lower(), kind, x)
    shifted = values.astype(np.float64) - values.max(1, keepdims=True)
    g.from_spec["softplus"] = f32(np.logaddexp(0, values.astype(np.float64)))
    g.from_spec["logsoftmax"] = f32(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


@case(rtol=1e-2, atol=2e-2)
def layernorm_large_mean(g: Graph) -> None:
    """Variance as mean of squares minus squared mean cancels away when the mean is large."""
    x = g.input("x", f32(8192 + g.integers(-8, 8, np.int32, 3, 16) / 4))
    g.output("y", "LayerNormalization", x, g.uniform(0.5, 1.5, 16), g.normal(16))


@exact
def round_ties_to_even(g: Graph) -> None:
    """Round sends halves to the even neighbour, which neither C round nor floor(x + 0.5) does."""
    values = [-3.5, -2.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 8388609.0, -1.25]
    g.output("y", "Round", g.input("x", f32(values)))
