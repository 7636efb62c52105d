"""Selection, running sums, gathers and scatters."""

from bench.layers.cases import add, case, single
from bench.layers.graph import Graph, image

add("topk_vocabulary", single, "TopK", ["batch=1", 50257], [50], results=2)
add("topk_rows", single, "TopK", ["batch=256", 1000], [5], results=2)
add("topk_experts", single, "TopK", ["length=2048", 64], [2], results=2)
add("topk_300", single, "TopK", ["batch=1", "length=24000"], [300], results=2)
add("topk_full_sort", single, "TopK", ["batch=1", 32000], [32000], results=2)
add("argmax_last", single, "ArgMax", ["batch=32", 32000], axis=1)
add("argmax_channels", single, "ArgMax", image(21, 256), axis=1)
add("cumsum_last", single, "CumSum", ["batch=64", "length=4096"], 1)
add("cumsum_first", single, "CumSum", ["length=1024", 512], 0)


@case
def gather_embedding(g: Graph) -> str:
    return g.Gather(g.weight(30000, 256), g.indices(30000, "batch=4", "length=512"))


@case
def gather_columns(g: Graph) -> str:
    return g.Gather(g.input("batch=512", 1024), g.indices(1024, 512), axis=1)


@case
def gather_elements(g: Graph) -> str:
    return g.GatherElements(
        g.input("batch=12", 128, 512), g.indices(512, "batch=12", 128, 128), axis=2
    )


@case
def gather_nd(g: Graph) -> str:
    return g.GatherND(g.input(128, 128, 64), g.indices(128, "points=8192", 2))


@case
def scatter_nd_rows(g: Graph) -> str:
    rows = g.input("rows=1024", 1, draw=lambda shape: g.rng.permutation(4096)[:1024, None])
    return g.ScatterND(g.input(4096, 256), rows, g.input("rows=1024", 256))


@case
def scatter_add(g: Graph) -> str:
    index = g.indices(2000, "edges=10000", 64)
    return g.ScatterElements(g.input(2000, 64), index, g.input("edges=10000", 64), reduction="add")


@case
def non_zero(g: Graph) -> str:
    return g.NonZero(g.Greater(g.input("height=512", "width=512"), g.floats(1)))
