"""Indexing, shapes and integers."""

import numpy as np
from onnx_graph import INT64_MAX, INT64_MIN, Array, Graph, f32, i64

from hard_cases.registry import case, exact


def softmax(x: Array, axes: tuple[int, ...]) -> Array:
    powers = np.exp(x.astype(np.float64) - x.max(axes, keepdims=True))
    return np.asarray(powers / powers.sum(axes, keepdims=True))


@case(opset=11)
def softmax_opset11_default_axis(g: Graph) -> None:
    """Before opset 13, Softmax defaults to axis 1 and normalises over all later axes too."""
    x = g.normal(2, 3, 5)
    g.output("y", "Softmax", g.input("x", x))
    g.from_spec["y"] = f32(softmax(x, (1, 2)))


@exact
def slice_negative_steps(g: Graph) -> None:
    """Backward slices exclude their end, and extreme 64-bit bounds clamp without overflow."""
    x = g.input("x", g.normal(5, 8))
    g.output("reversed", "Slice", x, i64([-1]), i64([INT64_MIN]), i64([1]), i64([-1]))
    g.output("stepped", "Slice", x, i64([INT64_MAX, 6]), i64([0, 0]), i64([0, -1]), i64([-2, -3]))
    g.output("tail", "Slice", x, i64([-5]), i64([INT64_MAX]), i64([1]), i64([2]))


@exact
def gather_negative_indices(g: Graph) -> None:
    """Negative indices count from the end even at run time, and a scalar index drops the axis."""
    x = g.input("x", g.normal(3, 6, 2))
    g.output("picked", "Gather", x, g.input("index", i64([[-1, 0], [2, -6]])), axis=1)
    g.output("last", "Gather", x, i64(-1), axis=-2)


@exact
def integer_div_mod_signs(g: Graph) -> None:
    """Integer Div truncates, Mod follows the divisor's sign, and fmod follows the dividend's."""
    a = g.input("a", np.array([11, -11, 11, -11, 12, -12, 0, -1], np.int32))
    b = g.input("b", np.array([4, 4, -4, -4, -3, 3, -5, 8], np.int32))
    g.output("quotient", "Div", a, b)
    g.output("by_four", "Div", a, np.int32(4))
    g.output("mod", "Mod", a, b)
    g.output("fmod", "Mod", a, b, fmod=1)


@exact
def integer_div_mod_folded(g: Graph) -> None:
    """Folded integer Div and Mod must follow the same sign rules as they do at run time."""
    x = g.input("x", i64([100, 200, 300, 400]))
    a, b = g.constant(i64([13, -13, 13, -13])), g.constant(i64([5, 5, -5, -5]))
    g.output("quotient", "Add", x, g.op("Div", a, b))
    g.output("mod", "Add", x, g.op("Mod", a, b))
    g.output("fmod", "Add", x, g.op("Mod", a, b, fmod=1))


@exact
def reshape_zero_in_chain(g: Graph) -> None:
    """A 0 copies a size from the Reshape's own input, so merging two must resolve it first."""
    first = g.op("Reshape", g.input("x", g.normal(2, 3, 4)), i64([4, 0, -1]))
    g.output("y", "Reshape", first, i64([0, -1]))


@case()
def zero_size_tensors(g: Graph) -> None:
    """An empty tensor adds nothing to Concat, sums to zero, and can be a graph output."""
    empty, x = g.input("empty", g.normal(2, 0, 3)), g.input("x", g.normal(2, 2, 3))
    g.output("joined", "Concat", empty, x, axis=1)
    g.output("total", "ReduceSum", empty, i64([1]), keepdims=0)
    g.output("still_empty", "Relu", empty)


@case()
def rank_zero_tensors(g: Graph) -> None:
    """Scalars can be inputs, outputs and reduced, and must not turn into one-element vectors."""
    total = g.op("ReduceSum", g.input("x", g.normal(3, 4)), keepdims=0)
    scaled = g.op("Mul", total, g.input("s", f32(-1.75)))
    g.output("scalar", "ReduceMax", scaled, keepdims=0)
    g.output("vector", "Unsqueeze", scaled, i64([0]))


@case()
def symbolic_batch_flatten(g: Graph) -> None:
    """A shape computed from a named batch size must use the real size, not assume 1."""
    x = g.input("x", g.normal(3, 2, 4))
    g.inputs[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    batch = g.op("Unsqueeze", g.op("Gather", g.op("Shape", x), i64(0)), i64([0]))
    flat = g.op("Reshape", x, g.op("Concat", batch, i64([-1]), axis=0))
    g.output("y", "MatMul", flat, g.normal(8, 5))
