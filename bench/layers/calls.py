"""Models so small that the cost of the call is most of their time."""

from bench.layers.cases import case
from bench.layers.graph import Graph


@case
def tiny_mlp(g: Graph) -> str:
    x = g.input("batch=1", 16)
    for depth, columns in ((16, 32), (32, 32), (32, 4)):
        x = g.Relu(g.Gemm(x, g.weight(depth, columns), g.weight(columns)))
    return x


@case
def many_inputs(g: Graph) -> list[str]:
    return [g.Relu(g.input("batch=1", 16)) for _ in range(48)]
