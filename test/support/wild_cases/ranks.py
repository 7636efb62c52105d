"""Ranks that depend on data or on dynamic sizes, and branches that cannot run."""

from onnx_graph import Graph, f32, i64

from wild_cases.registry import branch, case


@case(programs=2)
def squeeze_after_nonzero(g: Graph):
    """Squeeze without axes turns the column of found positions into a vector, or a scalar."""
    x = g.input("x", f32([0.5, -1, 2, 3, -4, 0.25]))
    found = g.op("Transpose", g.op("NonZero", g.op("Greater", x, f32(0))))
    g.output("y", "Gather", x, g.op("Squeeze", found))
    return [{"x": f32([-1, -1, 2, -1, -1, -1])}, {"x": f32([-1] * 6)}]


@case(programs=2)
def gemm_after_squeeze_of_one_image(g: Graph):
    """Squeeze without axes also drops a batch of one, and Gemm takes the vector as one row."""
    x = g.input("x", g.normal(1, 4, 3, 3), ["batch", 4, 3, 3])
    features = g.op("Squeeze", g.op("GlobalAveragePool", x))
    g.output("y", "Gemm", features, g.normal(2, 4), g.normal(2), transB=1)
    return [{"x": g.normal(batch, 4, 3, 3)} for batch in (2, 5)]


@case(programs=2)
def if_gives_matrix_or_empty_vector(g: Graph):
    """One branch gives the results, and the other an empty vector for when nothing was found."""
    x = g.input("x", g.normal(60, 5))
    found = g.op("Greater", g.op("ReduceMax", x, keepdims=0), f32(0.5))
    arms = branch(g, "Sigmoid", x), branch(g, "Identity", f32([]))
    g.output("y", "If", found, then_branch=arms[0], else_branch=arms[1])
    return [{"x": -abs(g.normal(60, 5))}, {"x": g.normal(60, 5)}]


@case()
def if_untaken_branch_cannot_run(g: Graph):
    """The branch that is not taken reshapes to a size left over from another input shape."""
    x = g.input("x", g.normal(20, 20))
    usual = g.op("Greater", g.op("ReduceMax", x, keepdims=0), f32(0))
    stale = branch(g, "Reshape", x, g.op("Abs", i64([16, 16])))
    g.output("y", "If", usual, then_branch=branch(g, "Relu", x), else_branch=stale)
