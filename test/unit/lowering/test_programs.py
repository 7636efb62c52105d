"""Whole programs: shared kernels, outputs, conditions on symbols and the plan of memory."""

import itertools
import random

import numpy as np
import pytest
from ir_text import assert_close, kernels, normal, optimized, tensor, traced

import nnopt
from nnopt.abi import ALIGNMENT
from nnopt.dialects import index, loop, nn
from nnopt.dialects.nn.builder import build, constant

both_levels = pytest.mark.parametrize("level", [0, 2])


@both_levels
def test_layers_that_share_a_kernel_keep_their_own_weights(level):
    def function(x):
        reused = constant(first)
        return x @ reused @ constant(second) @ reused + reused

    x, first, second = (normal(9, 9, seed=seed) for seed in range(3))
    module = traced(function, x)
    assert len(kernels(optimized(module, "nn-to-loop"))) == 2
    assert_close(nnopt.compile(module, level)(x), x @ first @ second @ first + first)


@both_levels
def test_one_constant_as_both_operands_of_a_shared_kernel(level):
    def function(x):
        shared = constant(w)
        return x @ shared, shared @ x, shared @ shared

    x, w = normal(9, 9), normal(9, 9, seed=1)
    model = nnopt.compile(traced(function, x), passes="schedule" if level else "")
    assert_close(np.stack(model(x)), np.stack([x @ w, w @ x, w @ w]))


@both_levels
def test_outputs_that_borrow_get_memory_of_their_own(level):
    def function(x):
        y = -x
        return x, constant(w), y, y, y.reshape([6]), x.reshape([3, 2]), y * 2.0

    x, w = normal(2, 3), normal(20)
    results = nnopt.compile(traced(function, x), level)(x)
    expected = [x, w, -x, -x, -x.ravel(), x.reshape(3, 2), -2 * x]
    for y, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(y, wanted, strict=True)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, w, *results], 2))


@both_levels
def test_symbols_broadcast_or_are_refused_at_run_time(level):
    model = nnopt.compile(traced(lambda a, b: a - b, tensor("n"), tensor("m")), level)
    for n, m in [(37, 37), (1, 37), (37, 1), (1, 1), (0, 0)]:
        a, b = normal(n), normal(m, seed=1)
        np.testing.assert_array_equal(model(a, b), a - b, strict=True)
    with pytest.raises(nnopt.Error, match="do not broadcast"):
        model(normal(3), normal(4))


@both_levels
def test_a_gather_checks_every_lane(level):
    x, positions = normal(11), np.arange(-11, 10)
    model = nnopt.compile(
        traced(lambda x, i: build(nn.GatherOp, x, i, axis=0), x, positions), level
    )
    for place, bad in [(0, 11), (20, -12), (7, 2**62), (9, -(2**63))]:
        with pytest.raises(nnopt.Error, match=str(bad)):
            model(x, np.where(np.arange(21) == place, bad, positions))
    np.testing.assert_array_equal(model(x, positions), x[positions])


def tangle(seed, x, concatenate):
    """Values of many sizes and lifetimes, some of them reached through views."""
    rng, values = random.Random(seed), [x]
    for _ in range(14):
        a, b = rng.choice(values[-2:]), rng.choice(values)
        if a.shape[0] == b.shape[0]:
            values.append((a.reshape([a.size]) * 0.5).reshape(a.shape) - b)
        else:
            values.append(-a)
        if rng.random() < 0.3:
            values.append(concatenate(values[-1], b))
    return values[-2:]


@pytest.mark.parametrize("seed", range(8))
def test_live_buffers_never_overlap(seed):
    def function(x):
        return tangle(seed, x, lambda a, b: build(nn.ConcatOp, a, b, axis=0))

    module = optimized(traced(function, tensor("n", 3)), "nn-to-loop,plan-memory")
    uses = {}
    for time, call in enumerate(loop.ProgramOp.within(module).calls):
        for owner in (loop.underlying(arg).owner for arg in call.args):
            if isinstance(owner, loop.AllocOp):
                uses.setdefault(owner, []).append(time)
    assert len({alloc.offset.data for alloc in uses}) < len(uses)

    model = nnopt.compile(module, 0)
    for n in (1, 7, 1000):
        start = {a: index.bind_symbols(a.offset.data, {"n": n}) for a in uses}
        end = {a: start[a] + index.bind_symbols(a.result.type.bytes, {"n": n}) for a in uses}
        assert all(offset % ALIGNMENT == 0 for offset in start.values())
        for a, b in itertools.combinations(uses, 2):
            if uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]:
                takes_over = uses[a][-1] == uses[b][0] and start[a] == start[b]
                assert takes_over or end[a] <= start[b] or end[b] <= start[a]
        x = normal(n, 3)
        for y, wanted in zip(model(x), tangle(seed, x, lambda *ab: np.vstack(ab)), strict=True):
            assert_close(y, wanted)
