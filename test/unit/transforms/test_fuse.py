"""Fused groups compute what NumPy does, in as many kernels as the rules of fusion allow."""

import random
from unittest import mock

import numpy as np
import pytest
from ir_text import (
    assert_close,
    max_pool,
    normal,
    numpy_max_pool,
    numpy_softmax,
    optimized,
    relu,
    traced,
)

import nnopt
from nnopt.dialects import loop, nn
from nnopt.dialects.nn.builder import build, constant, exp
from nnopt.support.memo import Memo
from nnopt.transforms.fuse import MAX_GROUP
from nnopt.transforms.fusion_probes import ProbedKernel

X = normal(6, 6)
PICKS = np.array([5, -1, 0, 2])

CASES = {
    "diamond": (1, lambda x: (y := exp(x)) * -y, lambda x: -np.exp(2 * x)),
    "epilogue": (1, lambda x: relu(x @ x - x), lambda x: np.maximum(x @ x - x, 0)),
    "transposed epilogue": (1, lambda x: (x @ x).transpose([1, 0]) + x, lambda x: (x @ x).T + x),
    "product read twice": (
        2,
        lambda x: (y := x @ x) - y.transpose([1, 0]),
        lambda x: x @ x - (x @ x).T,
    ),
    "two products": (2, lambda x: x @ x @ x, lambda x: x @ x @ x),
    "view into a product": (1, lambda x: x @ x.transpose([1, 0]), lambda x: x @ x.T),
    "arithmetic into a product": (2, lambda x: exp(x) @ x, lambda x: np.exp(x) @ x),
    "producer of a sum": (
        1,
        lambda x: (x * x).reduce("sum", [1]),
        lambda x: (x * x).sum(1)[:, None],
    ),
    "broadcast sum": (2, lambda x: x - x.reduce("sum", [0]), lambda x: x - x.sum(0)),
    "around a softmax": (
        1,
        lambda x: -build(nn.SoftmaxOp, x * 2.0, axis=0),
        lambda x: -numpy_softmax(2 * x, 0),
    ),
    "uneven steps": (
        2,
        lambda x: -x.transpose([1, 0]).reshape([4, 9]),
        lambda x: -x.T.reshape(4, 9),
    ),
    "before padding": (
        2,
        lambda x: build(nn.PadOp, exp(x), pads=(1, 1, 1, 1)),
        lambda x: np.pad(np.exp(x), 1),
    ),
    "after padding": (
        1,
        lambda x: exp(build(nn.PadOp, x, pads=(1, 1, 1, 1))),
        lambda x: np.exp(np.pad(x, 1)),
    ),
    "before a padded pool": (
        2,
        lambda x: max_pool(-x.reshape([1, 6, 6]), 3, 1),
        lambda x: numpy_max_pool(-x[None], 3, 1),
    ),
    "before a gather": (
        2,
        lambda x: build(nn.GatherOp, -x, constant(PICKS), axis=1),
        lambda x: -x[:, PICKS],
    ),
    "after a gather": (
        1,
        lambda x: -build(nn.GatherOp, x, constant(PICKS), axis=1),
        lambda x: -x[:, PICKS],
    ),
    "before a concat": (
        1,
        lambda x: build(nn.ConcatOp, -x, exp(x), axis=1),
        lambda x: np.hstack([-x, np.exp(x)]),
    ),
    "after a concat": (
        2,
        lambda x: -build(nn.ConcatOp, x, x, axis=0),
        lambda x: -np.vstack([x, x]),
    ),
}


def kernel_calls(module):
    return len(loop.ProgramOp.within(optimized(module, "fuse,nn-to-loop")).calls)


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    calls, function, reference = CASES[name]
    module = traced(function, X)
    for passes in ("fuse", "fuse,schedule"):
        assert_close(nnopt.compile(module, passes=passes)(X), reference(X))
    assert kernel_calls(module) == calls


def test_a_long_chain_is_cut():
    def function(x):
        for _ in range(MAX_GROUP + 1):
            x = 1.0 - x
        return x

    module = traced(function, X)
    assert kernel_calls(module) == 2
    assert_close(nnopt.compile(module, passes="fuse")(X), function(X))


def random_step(rng, values):
    """One more op on earlier values, each of which is a pair of a tensor and its NumPy twin."""
    x, a = rng.choice(values[-2:])
    axis, order = rng.randrange(a.ndim), rng.sample(range(a.ndim), a.ndim)
    y, b = rng.choice([pair for pair in values if pair[1].shape == a.shape])
    shape, size = [a.shape[n] for n in order], a.shape[axis]
    edge = [int(n == axis) for n in range(a.ndim)]
    w = normal(a.shape[-1], rng.choice([1, 3, 18])) / 2
    steps = [
        lambda: (x - y, a - b),
        lambda: (build(nn.TanhOp, x), np.tanh(a)),
        lambda: (x.transpose(order), a.transpose(order)),
        lambda: (x.reshape(shape), a.reshape(shape)),
        lambda: (x.narrow(axis, size // 2, size - size // 2), a.take(range(size // 2, size), axis)),
        lambda: (build(nn.PadOp, x, pads=(*edge, *edge)), np.pad(a, [(n, n) for n in edge])),
        lambda: (build(nn.ConcatOp, x, y, axis=axis), np.concatenate([a, b], axis)),
        lambda: (x.reduce("max", [axis]), a.max(axis, keepdims=True)),
        lambda: (x + y.reduce("mean", [axis]), a + b.mean(axis, keepdims=True)),
        lambda: (build(nn.SoftmaxOp, x, axis=axis), numpy_softmax(a, axis)),
        lambda: (x @ constant(w), a @ w),
    ]
    return rng.choice(steps)()


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_compile_at_every_level(seed):
    rng = random.Random(seed)
    data, values = normal(*(rng.choice([1, 2, 5, 6, 17]) for _ in range(3))), []

    def function(x):
        values.append((x, data.astype(float)))
        for _ in range(9):
            values.append(random_step(rng, values))
        return values[-1][0]

    module = traced(function, data)
    for level in (1, 2):
        y = nnopt.compile(module, level, threads=2)(data)
        np.testing.assert_allclose(y, values[-1][1], rtol=1e-4, atol=1e-5)
        assert y.shape == values[-1][1].shape


def test_a_repeated_block_is_probed_once(monkeypatch):
    def probes(blocks):
        monkeypatch.setattr("nnopt.transforms.fuse._verdicts", Memo())

        def model(x):
            for _ in range(blocks):
                x = relu(x @ x - x)
            return x

        module, real = traced(model, X), ProbedKernel.joined
        with mock.patch.object(ProbedKernel, "joined", autospec=True, side_effect=real) as joined:
            nnopt.optimize(module, "fuse")
        assert sum(isinstance(op, nn.FusedOp) for op in module.walk()) == blocks
        return joined.call_count

    assert probes(2) == probes(8) > 0
