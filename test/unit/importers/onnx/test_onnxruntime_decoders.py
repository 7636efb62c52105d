"""The operators of onnxruntime-genai's language models, against onnxruntime."""

import numpy as np
import pytest
from contrib_nodes import RNG, case, codes, i32, normal, one_node, scales
from engines import ENGINES
from oracles import assert_same, run_onnxruntime

import nnopt

HEADS, GROUPS, SIZE = 4, 2, 16
ANGLES = normal(40, SIZE // 2)
TABLES = np.cos(ANGLES), np.sin(ANGLES)


def grouped(ends, new, stored=None, *rest, size=SIZE, packed=False, total=None, **attributes):
    """A step that adds `new` tokens, after which the texts have the lengths `ends`."""
    batch = len(ends)
    inputs = [normal(batch, new, count * size) for count in (HEADS, GROUPS, GROUPS)]
    inputs = [np.concatenate(inputs, -1), None, None] if packed else inputs
    caches = [None] * 2 if stored is None else normal(2, batch, GROUPS, stored, size)
    return case(
        "GroupQueryAttention",
        *(*inputs, *caches, i32(ends) - 1, i32(total or max(ends)), *rest),
        **{"outputs": "ykv", "num_heads": HEADS, "kv_num_heads": GROUPS} | attributes,
    )


def rotary(x, positions, tables=TABLES, **attributes):
    return case("RotaryEmbedding", x, np.int64(positions), *tables, **attributes)


def sliding(end, new, capacity, *rest, **attributes):
    return grouped(
        [end], new, capacity, *rest, local_window_size=3, sliding_window_cache=1, **attributes
    )


def recurrent(rule, queries, keys, decays, **attributes):
    """Four heads of values, and so many of queries and of keys."""
    q, k, v = (normal(2, 3, heads * 4) / 2 for heads in (queries, keys, 4))
    rest = normal(2, 4, 4, 4), -abs(normal(2, 3, decays)), abs(normal(2, 3, 4)) / 2
    settings = {"q_num_heads": queries, "kv_num_heads": 4, "update_rule": rule}
    return case("LinearAttention", q, k, v, *rest, outputs="ys", **settings, **attributes)


def experts(kind, *weights, **attributes):
    return case(kind, normal(1, 5, 32), normal(5, 6), *weights, k=2, **attributes)


def float_experts(rows, **attributes):
    weights = normal(6, rows, 32) / 6, normal(6, rows), normal(6, 32, 16) / 4, normal(6, 32)
    return experts("MoE", *weights, **attributes)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
SWIGLU |= {"activation_alpha": 1.7, "activation_beta": 1.0}
PLAIN = None, None, None
CASES = {
    "prompt": grouped([5, 5], 5),
    "empty cache": grouped([5], 5, 0, *TABLES, do_rotary=1, packed=True, scale=0.3),
    "next token": grouped([7, 4], 1, 6, *TABLES, do_rotary=1, rotary_interleaved=1),
    "next prompt": grouped([9], 3, 6, *TABLES, do_rotary=1, softcap=0.7),
    "shared buffer": grouped([4, 6], 1, 11),
    "partly rotary": grouped([7], 1, 6, *TABLES, size=2 * SIZE, do_rotary=1),
    "positions": grouped([7, 7], 1, 6, *TABLES, np.int64([[9], [2]]), do_rotary=1),
    "positions of a prompt": grouped([3], 3, 0, *TABLES, np.int64([[9, 2, 5]]), do_rotary=1),
    "window": grouped([9], 5, 4, local_window_size=3),
    "bias": grouped([6], 2, 4, *PLAIN, normal(1, HEADS, 2, 6), softcap=2.0),
    "sink": grouped([6, 5], 1, 5, *PLAIN, None, normal(HEADS), softcap=2.0),
    "smooth": grouped([4], 4, smooth_softmax=1),
    "both ways": grouped([4, 4], 4, causal=0),
    "scores": grouped([6], 2, 4, outputs="ykvs", qk_output=1),
    "weights": grouped([6], 2, 4, outputs="ykvs", qk_output=2),
    "right padding": grouped([3, 5], 5, 0, *TABLES, do_rotary=1),
    "right padding in a window": grouped([1, 5], 5, 0, local_window_size=2),
    "rotary": rotary(normal(2, 3, 2 * SIZE), RNG.integers(0, 40, (2, 3))),
    "rotary from a start": rotary(normal(2, 2, 3, SIZE), [7], interleaved=1, scale=2.0),
    "rotary in part": rotary(normal(1, 3, 48), [[4, 0, 9]], num_heads=2, rotary_embedding_dim=SIZE),
    **{
        f"multimodal rotary {layout}": case(
            "MRotaryEmbedding",
            *(normal(2, 3, 2 * SIZE), RNG.integers(0, 40, (3, 2, 3)), *TABLES),
            mrope_section=[4, 2, 2],
            mrope_layout=layout,
            num_heads=2,
            scale=0.5,
        )
        for layout in (0, 1)
    },
    "causal conv": case(
        "CausalConvWithState",
        *(normal(2, 3, 5), normal(3, 1, 4), normal(3), normal(2, 3, 3)),
        outputs="ys",
        activation="silu",
        ndim=1,
    ),
    "gated sum": case("GatedAdd", *normal(2, 3, 4), normal(3, 1)),
    "gated norm": case("GatedRMSNorm", normal(2, 3, 8), normal(4), normal(2, 3, 8)),
    "gates": case(
        "LinearAttentionGate", normal(1, 3, 4), *normal(2, 4), normal(1, 3, 4), outputs="db"
    ),
    "delta rule": recurrent("gated_delta", 2, 2, 4),
    "decay by key": recurrent("gated", 8, 4, 16, scale=0.3),
    "experts": float_experts(32, normalize_routing_weights=1, **SWIGLU),
    "plain experts": float_experts(16, activation_type="gelu"),
    "quantized experts": experts(
        "QMoE",
        *(codes(6, 32, 16), scales(6, 32, 2) * 9, normal(6, 32), codes(6, 32, 8), scales(6, 32, 1)),
        block_size=16,
        **SWIGLU,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    model, feeds = one_node(*CASES[name])
    assert_same(nnopt.evaluate(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["next token", "experts", "delta rule"])
def test_compiled_matches_onnxruntime(name):
    model, feeds = one_node(*CASES[name])
    assert_same(ENGINES["O3"](model)(feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize(("end", "new"), [(2, 2), (7, 7), (5, 1), (6, 1), (13, 4)])
def test_sliding_cache_keeps_what_onnxruntime_keeps(end, new, capacity):
    bias = normal(1, 1, new, end)
    model, feeds = one_node(*sliding(end, new, capacity, *TABLES, None, bias, do_rotary=1))
    stride = capacity - 2
    kept = end - max(end - 3, 0) // stride * stride
    got, expected = (
        {name: x if name == "y" else x[:, :, :kept] for name, x in results.items()}
        for results in (nnopt.evaluate(model, feeds), run_onnxruntime(model, feeds))
    )
    assert_same(got, expected)


def test_padded_chunks_match_in_their_valid_rows():
    counts = [1, 3]
    step = grouped([5, 6], 3, 9, *TABLES, *[None] * 7, i32(counts), total=9, do_rotary=1)
    model, feeds = one_node(*step)
    got, expected = nnopt.evaluate(model, feeds), run_onnxruntime(model, feeds)
    for text, (count, end) in enumerate(zip(counts, [5, 6], strict=True)):
        for name, rows in ("y", count), ("k", end), ("v", end):
            pair = (results[name][text, ..., :rows, :] for results in (got, expected))
            np.testing.assert_allclose(*pair, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "step",
    [
        grouped([9], 1, 4),
        grouped([9], 1, 8, total=5),
        grouped([45], 1, 44, *TABLES, do_rotary=1),
        rotary(normal(1, 1, SIZE), [[-1]]),
    ],
    ids=["short cache", "short total", "short table", "negative position"],
)
def test_lengths_beyond_the_buffers_are_errors(step):
    with pytest.raises(nnopt.InputError):
        nnopt.evaluate(*one_node(*step))


def test_quantized_cache_is_refused_by_name():
    with pytest.raises(nnopt.UnsupportedError, match="quantized cache"):
        nnopt.load(one_node(*grouped([2], 1, 1, k_quant_type="PER_TENSOR"))[0])


def test_experts_whose_last_block_is_short_are_refused():
    kind, inputs, outputs, attributes = CASES["quantized experts"]
    with pytest.raises(nnopt.ModelError, match="not 2 blocks of 24"):
        nnopt.load(one_node(kind, inputs, outputs, attributes | {"block_size": 24})[0])
