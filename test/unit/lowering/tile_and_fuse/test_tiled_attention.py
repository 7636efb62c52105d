"""Attention on a CPU: padded tiles, few rows, groups of heads, and skipping masked keys."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ir_text import normal, numpy_softmax, on_machine, tensor, traced

import nnopt
from nnopt.dialects import loop, nn
from nnopt.dialects.nn.builder import build, equal, where
from nnopt.targets.cpu import AVX2
from nnopt.verification.loop_evaluation import evaluate_program

LOWEST = np.finfo(np.float32).min


def attention(q, k, v, mask, selects=False, zeroes_nan=False):
    scores = q @ k.transpose([0, 1, 3, 2]) * 0.25
    scores = where(equal(mask, 0), scores, mask) if selects else scores + mask
    weights = build(nn.SoftmaxOp, scores, axis=3)
    return (where(equal(weights, weights) ^ True, 0, weights) if zeroes_nan else weights) @ v


@np.errstate(all="ignore")
def expected(q, k, v, mask, selects=False, zeroes_nan=False):
    products = (q[..., None, :].astype(np.float64) * k[..., None, :, :]).sum(-1)
    scores = products.astype(np.float32) * np.float32(0.25)
    scores = np.where(mask == 0, scores, mask) if selects else scores + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = powers / powers.sum(-1, keepdims=True)
    weights = np.nan_to_num(weights) if zeroes_nan else weights
    return (weights[..., None] * v[..., None, :, :]).sum(-2, dtype=np.float64)


def inputs(queries, keys, fill=-np.inf, group=2):
    """Two heads of keys, under a causal mask whose last query sees every key."""
    k, v = normal(2, 1, keys, 10, seed=1), normal(2, 1, keys, 21, seed=2)
    mask = np.triu(np.full((queries, keys), fill, np.float32), max(keys - queries, 0) + 1)
    return [normal(2, group, queries, 10), k, v, mask]


@cache
def dynamic_model(**form):
    types = tensor(2, 2, "q", 10), tensor(2, 1, "k", 10), tensor(2, 1, "k", 21), tensor("q", "k")
    model = nnopt.compile(traced(lambda *x: attention(*x, **form), *types), threads=2)
    assert [kernel.name for kernel in model.kernels][-1] == "attention"
    return model


def check(given, **form):
    got = dynamic_model(**form)(*given)
    np.testing.assert_allclose(got, expected(*given, **form), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "sizes", [(1, 1), (2, 300), (3, 64), (25, 17), (0, 5), (4, 0), (150, 333), (257, 257)], ids=str
)
def test_any_lengths(sizes):
    check(inputs(*sizes))


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -np.inf, -3.0, 200.0])
@pytest.mark.parametrize("selects", [False, True])
def test_any_number_may_stand_for_masked(fill, selects):
    given = inputs(100, 200, fill)
    given[0] = np.round(given[0])  # Sums are then exact, which a large fill would magnify.
    given[1] = np.round(given[1])
    check(given, selects=selects)


def _poison(operand, *at, value):
    def change(given):
        given[operand][at] = value

    return change


SURPRISES = {
    "NaN in a masked key": _poison(1, 0, 0, 199, 3, value=np.nan),
    "infinity in a masked key": _poison(1, 1, 0, 199, 3, value=np.inf),
    "NaN in a masked value": _poison(2, 0, 0, 199, 20, value=np.nan),
    "infinity in a masked value": _poison(2, 1, 0, 190, 0, value=-np.inf),
    "NaN in a query": _poison(0, 0, 1, 5, 9, value=np.nan),
    "NaN in the mask": _poison(3, 3, 198, value=np.nan),
    "a key that outweighs its mask": _poison(1, 0, 0, 199, value=1e12),
    "a row that is all masked": _poison(3, 7, value=-1e9),
    "a row that is all minus infinity": _poison(3, 7, value=-np.inf),
    "a hole in the mask": _poison(3, 23, 199, value=0),
}


@pytest.mark.parametrize("surprise", SURPRISES)
@pytest.mark.parametrize("form", [{}, {"selects": True}, {"zeroes_nan": True}], ids=str)
def test_masked_keys_keep_their_effect(surprise, form):
    given = inputs(100, 200, -1e9)
    SURPRISES[surprise](given)
    check(given, **form)


@pytest.mark.parametrize("sizes", [(1, 300), (100, 200), (31, 37)], ids=str)
@pytest.mark.parametrize("form", [{}, {"zeroes_nan": True}], ids=str)
def test_huge_values_do_not_overflow_before_the_division(sizes, form):
    given = inputs(*sizes)
    given[0] /= 16
    given[2][0, ..., 3] = 3e38
    given[2][1, ..., 20] = np.where(np.arange(sizes[1]) < 128, -1e38, 1e37)
    check(given, **form)


def test_an_overflow_leaves_other_rows_alone():
    given = inputs(40, 40)
    before = dynamic_model()(*given)
    given[2][..., 20:, 0] = 3e38
    np.testing.assert_array_equal(dynamic_model()(*given)[:, :, :20], before[:, :, :20])


@pytest.mark.parametrize(("queries", "keys", "group"), [(49, 200, 1), (16, 256, 2), (70, 197, 5)])
def test_fixed_sizes_in_narrow_vectors(queries, keys, group):
    given = inputs(queries, keys, group=group)
    machine = replace(AVX2, l2_bytes=32 << 10, threads=3)
    model = nnopt.compile(on_machine(traced(attention, *given), machine), threads=2)
    assert model.kernels[-1].name == "attention"
    np.testing.assert_allclose(model(*given), expected(*given), rtol=1e-4, atol=1e-5)


def test_the_loops_mean_the_same_in_numpy():
    given = inputs(50, 200)
    module = on_machine(traced(attention, *given), replace(AVX2, l2_bytes=32 << 10))
    nnopt.optimize(module, "fuse,chain")
    assert loop.has_let(module)
    (got,) = evaluate_program(module, given, {}).values()
    np.testing.assert_allclose(got, expected(*given), rtol=1e-4, atol=1e-5)


def test_wide_values_and_keys_that_lie_along_the_sequence():
    def layers(q, k, v):
        return build(nn.SoftmaxOp, q @ k, axis=1) @ v

    model = nnopt.compile(traced(layers, tensor("q", 7), tensor(7, "k"), tensor("k", 150)))
    assert [kernel.name for kernel in model.kernels] == ["attention"]
    for queries, keys in [(1, 70), (53, 131)]:
        q, k, v = normal(queries, 7), normal(7, keys, seed=1), normal(keys, 150, seed=2)
        np.testing.assert_allclose(model(q, k, v), numpy_softmax(q @ k) @ v, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("surprise", SURPRISES)
@pytest.mark.parametrize("form", [{}, {"zeroes_nan": True}], ids=str)
def test_a_few_queries_split_the_keys_to_the_same_effect(surprise, form):
    """The second chunk of keys is all masked for these queries."""
    q, k, v, mask = given = inputs(100, 200, -np.inf)
    SURPRISES[surprise](given)
    for rows in [3, 5], [7, 23]:
        check([q[:, :, rows], k, v, mask[rows]], **form)


@pytest.mark.parametrize(("group", "dtype"), [(3, np.float32), (7, np.float16), (18, np.float32)])
def test_one_query_over_a_cache_of_any_length(group, dtype):
    def decode(q, k, v, mask):
        return attention(q, k.cast(q.dtype), v.cast(q.dtype), mask)

    caches = (tensor(2, 1, "k", size, dtype=np.dtype(dtype)) for size in (10, 21))
    model = nnopt.compile(traced(decode, tensor(2, group, 1, 10), *caches, tensor(1, "k")))
    assert model.kernels[-1].name == "attention"
    for keys in 0, 1, 128, 300:
        q, k, v, mask = inputs(1, keys, group=group)
        k, v = k.astype(dtype), (v * min(float(np.finfo(dtype).max) / 8, 1e37)).astype(dtype)
        wanted = expected(q, k, v, mask)
        np.testing.assert_allclose(model(q, k, v, mask), wanted, atol=1e-5 * abs(v).max(initial=0))
