"""Attention, for one new token and for a whole prompt."""

import numpy as np

from bench.layers.cases import add, case
from bench.layers.graph import Graph


def attend(g: Graph, query: str, key: str, value: str, mask: str | None = None) -> str:
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), g.floats(0.125))
    return g.MatMul(g.Softmax(scores if mask is None else g.Add(scores, mask)), value)


@case
def attention_decode(g: Graph) -> str:
    key, value = (g.input("batch=1", 12, "past=2000", 64) for _ in range(2))
    return attend(g, g.input("batch=1", 12, 1, 64), key, value)


@case
def attention_decode_append(g: Graph) -> list[str]:
    query, *new = (g.input("batch=1", 12, "length=1", 64) for _ in range(3))
    cache = [g.Concat(g.input("batch=1", 12, "past=2000", 64), row, axis=2) for row in new]
    return [attend(g, query, *cache), *cache]


def attention_decode_grouped(g: Graph) -> str:
    key, value = (g.input("batch=1", 4, "past=2000", 64) for _ in range(2))
    return g.Attention(g.input("batch=1", 32, 1, 64), key, value)


def attention_causal_op(g: Graph) -> str:
    return g.Attention(*[g.input("batch=1", 2, "length=2048", 64) for _ in range(3)], is_causal=1)


add("attention_decode_grouped", attention_decode_grouped, opset=23)
add("attention_causal_op", attention_causal_op, opset=23)


@case
def attention_causal_mask(g: Graph) -> str:
    mask = g.input(
        "length=2048", "length=2048", draw=lambda shape: np.triu(np.full(shape, -1e9), 1)
    )
    query, key, value = (g.input("batch=1", 2, "length=2048", 64) for _ in range(3))
    return attend(g, query, key, value, mask)
