"""Attention and rotary embeddings, with one compilation for every batch and length."""

import re

import numpy as np
import pytest
from engines import check, every_engine
from onnx_graph import Graph, i64
from oracles import assert_same, run_reference

import nnopt


def with_heads(g, heads=4, shared=2):
    """Query, key and value inputs for three queries and five keys."""
    return (
        g.input("q", g.normal(2, heads, 3, 8), ["b", heads, "s", 8]),
        g.input("k", g.normal(2, shared, 5, 8), ["b", shared, "t", 8]),
        g.input("v", g.normal(2, shared, 5, 6), ["b", shared, "t", 6]),
    )


@every_engine
def test_decoding_with_a_cache_that_starts_empty(engine):
    g = Graph(opset=25)

    def feeds(new, past):
        tokens = {name: g.normal(2, new, size) for name, size in (("q", 32), ("k", 16), ("v", 16))}
        return tokens | {name: g.normal(2, 2, past, 8) for name in ("past_k", "past_v")}

    for name, x in feeds(4, 0).items():
        g.input(name, x, ["b", 2, "past", 8] if x.ndim == 4 else ["b", "new", x.shape[2]])
    inputs = "q", "k", "v", "", "past_k", "past_v"
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    g.outputs += g.ops("y keys values", "Attention", *inputs, is_causal=1, **heads)
    g.output("local", "Attention", *inputs, is_causal=1, left_window_size=2, softcap=1.5, **heads)
    check(engine, g, feeds(1, 4), feeds(3, 9), oracle=run_reference)


@every_engine
@pytest.mark.parametrize("shared", [1, 2, 4])
def test_a_mask_for_each_head_that_hides_whole_rows(engine, shared):
    g = Graph(opset=23)
    visible = g.normal(4, 3, 5) > 0
    visible[1, 2] = False
    inputs = *with_heads(g, 4, shared), g.input("mask", visible, [4, "s", "t"])
    g.outputs += g.ops("y keys values weights", "Attention", *inputs, qk_matmul_output_mode=3)
    check(engine, g, oracle=run_reference)


@every_engine
def test_an_outside_cache_with_a_short_mask(engine):
    g = Graph(opset=24)
    inputs = *with_heads(g), g.input("mask", g.normal(3, 4), ["s", "used"]), "", ""
    g.output("y", "Attention", *inputs, g.input("counts", i64([4, 2]), ["b"]), is_causal=1)
    full_mask = {"mask": g.normal(3, 5), "counts": i64([0, 5])}
    run = check(engine, g, full_mask, oracle=run_reference)
    with pytest.raises(nnopt.InputError):
        run(g.feeds | {"mask": g.normal(3, 6)})


def test_a_mask_of_one_column_broadcasts_in_opset_23():
    g = Graph(opset=23)
    inputs = with_heads(g)
    g.output("y", "Attention", *inputs)
    expected = run_reference(g.model(), g.feeds)
    g.nodes[0].input.append(g.constant(np.ones((3, 1), bool)))
    assert_same(nnopt.evaluate(g.model(), g.feeds), expected)


def test_the_plain_case_is_one_unbroken_chain():
    g = Graph(opset=23)
    g.output("y", "Attention", *with_heads(g, 2, 2), scale=0.3, is_causal=1)
    ops = re.findall(r"nn\.(\w+)", str(nnopt.load(g.model())))
    chain = [op for op in ops[ops.index("matmul") :] if op != "constant"]
    assert chain[:5] == ["matmul", "mul", "add", "softmax", "matmul"]


@every_engine
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(engine, interleaved):
    g = Graph(opset=23)
    x = g.input("x", g.normal(2, 3, 16), ["b", "s", 16])
    positions = g.input("positions", i64([[0, 1, 2], [9, 4, 4]]), ["b", "s"])
    for turned in (8, 6):
        caches = g.normal(10, turned // 2), g.normal(10, turned // 2)
        attributes = {"num_heads": 2, "rotary_embedding_dim": turned, "interleaved": interleaved}
        g.output(f"y{turned}", "RotaryEmbedding", x, *caches, positions, **attributes)
    run = check(engine, g, {"x": g.normal(1, 1, 16), "positions": i64([[7]])})
    with pytest.raises(nnopt.InputError):
        run(g.feeds | {"positions": g.feeds["positions"] + 1})


@every_engine
def test_linear_attention_for_any_length(engine):
    g = Graph(opset=29)
    inputs = [g.input(name, g.normal(2, 3, 8), ["b", "s", 8]) for name in "qkv"]
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    g.outputs += g.ops("y state", "LinearAttention", *inputs, **attributes)
    check(engine, g, {name: g.normal(1, 6, 8) for name in "qkv"}, oracle=run_reference)


@pytest.mark.parametrize(
    ("shared", "more", "attributes", "message"),
    [
        (3, [], {}, "cannot share 3 key heads"),
        (2, [np.ones((3, 1, 1), bool)], {}, "does not suit scores"),
        (2, ["", "k"], {}, "go together"),
        (2, [], {"qk_matmul_output_mode": 4}, "must be 0 to 3"),
        (2, [], {"left_window_size": -2}, "-1 or more"),
    ],
)
def test_errors(shared, more, attributes, message):
    g = Graph(opset=25)
    g.output("y", "Attention", *with_heads(g, 4, shared), *more, **attributes)
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.evaluate(g.model(), g.feeds)
