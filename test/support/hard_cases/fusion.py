"""Fusion, layout, buffer reuse and matrix products."""

from onnx_graph import Graph, i64

from hard_cases.registry import case, exact

# Fusion, layout and buffer reuse


@case()
def reduce_with_many_producers(g: Graph) -> None:
    """One reduction is fed by broadcast, transposed, concatenated and reduced producers."""
    a, b = g.input("a", g.normal(4, 6)), g.input("b", g.normal(6, 4))
    halves = g.op("Concat", g.input("c", g.normal(4, 2)), g.input("d", g.normal(4, 4)), axis=1)
    centred = g.op("Sub", a, g.op("ReduceMax", a, axes=[0]))
    product = g.op("Mul", g.op("Exp", centred), g.op("Transpose", b))
    g.output("y", "ReduceSum", g.op("Add", product, halves), i64([1]), keepdims=0)


@case()
def reduce_feeds_reduce(g: Graph) -> None:
    """Chained reductions of different kinds do not merge, and axes renumber after each one."""
    x = g.input("x", g.uniform(-6, -1, 3, 4, 5, 2))
    peak = g.op("ReduceMax", x, axes=[1], keepdims=0)
    total = g.op("ReduceSum", g.op("Mul", peak, peak), i64([1]), keepdims=0)
    g.output("y", "ReduceMin", total, axes=[0], keepdims=0)


@exact
def transposes_that_do_not_cancel(g: Graph) -> None:
    """On a cube the shape hides it when two permutations are cancelled or composed backwards."""
    x = g.input("x", g.normal(3, 3, 3))
    g.output("twice", "Transpose", g.op("Transpose", x, perm=[1, 2, 0]), perm=[1, 2, 0])
    g.output("mixed", "Transpose", g.op("Transpose", x, perm=[1, 0, 2]), perm=[0, 2, 1])


@case()
def identity_transpose_into_gemm(g: Graph) -> None:
    """A Transpose with the identity permutation must not be absorbed as transA."""
    same_order = g.op("Transpose", g.input("x", g.normal(5, 5)), perm=[0, 1])
    g.output("y", "Gemm", same_order, g.normal(5, 3), g.normal(3))


@case()
def conv_flatten_dense(g: Graph) -> None:
    """Flatten must see channel-first order whatever layout the convolution ran in."""
    conv = g.op("Conv", g.input("x", g.normal(2, 3, 5, 5)), g.normal(3, 3, 3, 3) / 4)
    g.output("y", "Gemm", g.op("Flatten", g.op("Relu", conv)), g.normal(4, 27), transB=1)


@case()
def buffer_still_needed(g: Graph) -> None:
    """A buffer cannot be overwritten while a reshaped or transposed view is still to be read."""
    base = g.op("MatMul", g.input("x", g.normal(6, 6)), g.normal(6, 6) / 2)
    view = g.op("Reshape", base, i64([4, 9]))
    mixed = g.op("Add", g.op("Relu", base), g.op("Transpose", base))
    later = g.op("MatMul", g.op("Softmax", mixed), g.normal(6, 6))
    g.output("y", "Add", g.op("Reshape", later, i64([4, 9])), view)


# Matrix products


@case()
def gemm_alpha_beta_transposes(g: Graph) -> None:
    """alpha scales only the product, beta only the addend, and the addend here is a column."""
    a, b = g.input("a", g.normal(4, 4)), g.normal(4, 4)
    g.output("y", "Gemm", a, b, g.normal(4, 1), alpha=0.5, beta=-2.0, transA=1, transB=1)


@case()
def matmul_broadcast_and_vectors(g: Graph) -> None:
    """Batch axes broadcast on both sides, and a 1-D operand loses its axis in the result."""
    a, v = g.input("a", g.normal(2, 1, 3, 4)), g.input("v", g.normal(4))
    b = g.constant(g.normal(3, 4, 5))
    g.output("batched", "MatMul", a, b)
    g.output("matrix_vector", "MatMul", a, v)
    g.output("vector_matrix", "MatMul", v, b)
    g.output("dot", "MatMul", v, v)


@case(atol=1e-4)
def matmul_prime_sizes(g: Graph) -> None:
    """Prime sizes leave a remainder after every tile and vector, and it needs bias and Relu too."""
    product = g.op("MatMul", g.input("x", g.normal(13, 67)), g.normal(67, 37))
    g.output("y", "Relu", g.op("Add", product, g.normal(37)))
