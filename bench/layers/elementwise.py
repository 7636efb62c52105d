"""Elementwise functions."""

import numpy as np
import onnx

from bench.layers.cases import add, case, single
from bench.layers.graph import Graph, signal, tokens


def positive(g: Graph, op: str, *constants: float) -> str:
    return g.node(op, g.uniform(0.1, 4, *tokens(512, 1024)), *map(g.floats, constants))


for op in (
    "Exp",
    "Tanh",
    "Sigmoid",
    "Erf",
    "Gelu",
    "Elu",
    "Sin",
    "Cos",
    "Atan",
    "Softplus",
    "Mish",
):
    add(op.lower(), single, op, tokens(512, 1024))
add("log", positive, "Log")
add("sqrt", positive, "Sqrt")
add("pow_2.2", positive, "Pow", 2.2)
add("pow_3", positive, "Pow", 3)


@case
def snake(g: Graph) -> str:
    x, alpha = g.input(*signal(64, 8000)), g.weight(64, 1)
    return g.Add(x, g.Pow(g.Sin(g.Mul(x, alpha)), g.floats(2)))


@case
def normalize_bytes(g: Graph) -> str:
    dims = "batch=1", "height=640", "width=640", 3
    x = g.input(*dims, draw=lambda shape: g.rng.integers(0, 256, shape, np.uint8))
    x = g.Sub(g.Cast(x, to=onnx.TensorProto.FLOAT), g.floats([123, 117, 104]))
    return g.Div(x, g.floats([58, 57, 59]))
