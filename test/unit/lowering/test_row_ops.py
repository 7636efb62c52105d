"""The ops that finish a row in one kernel, on the CPU and the GPU targets."""

import numpy as np
import pytest
from gpu_engines import GPU_ENGINES
from ir_text import numpy_softmax, optimized, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, sqrt

ENGINES = {"cpu": nnopt.compile, **GPU_ENGINES}
every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def rows(width):
    x = np.random.default_rng(0).normal(0, 3, (8, width)).astype(np.float32)
    x[0, 0], x[1, -1], x[2, 0], x[3], x[4] = np.nan, np.inf, -np.inf, 0, -np.inf
    x[5, 0] = 60  # A near certainty.
    x[6, [0, -1]] = 20  # A tie.
    return x


@every_engine
def test_log_softmax(engine):
    model = engine(traced(lambda x: build(nn.LogSoftmaxOp, x), tensor(8, "n")))
    for x in map(rows, (1, 5, 150)):
        with np.errstate(all="ignore"):
            shifted = x - x.astype(float).max(1, keepdims=True)
            lesser = np.exp(np.sort(shifted)[:, :-1]).sum(1, keepdims=True)
            expected = shifted - np.log1p(lesser + 0 * shifted.max(1, keepdims=True))
        np.testing.assert_allclose(model(x), expected, rtol=1e-5)


@every_engine
def test_rms_norm(engine):
    model = engine(traced(lambda x: build(nn.RmsNormOp, x, epsilon=0.25), tensor(8, "n")))
    for x in map(rows, (1, 5, 150)):
        with np.errstate(all="ignore"):
            expected = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 0.25)
        np.testing.assert_allclose(model(x), expected, rtol=1e-5)


@every_engine
@pytest.mark.parametrize("axis", [0, 1])
def test_extremes(engine, axis):
    model = engine(traced(lambda x: build(nn.ExtremesOp, x, axis=axis), tensor(8, "n")))
    for x in map(rows, (1, 150)):
        np.testing.assert_array_equal(model(x), np.stack([x.min(axis), x.max(axis)], axis))


@pytest.mark.parametrize("inverts", [False, True])
def test_a_spelled_out_rms_norm_is_recognized(inverts):
    def function(x):
        root = sqrt(build(nn.PowOp, x, 2).reduce("mean", [1]) + 0.25)
        return (1 / root) * x if inverts else x / root

    x = rows(70)[5:]
    module = optimized(traced(function, tensor("n", 70)), "canonicalize,recognize")
    assert any(isinstance(op, nn.RmsNormOp) for op in module.walk())
    expected = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 0.25)
    np.testing.assert_allclose(nnopt.compile(module)(x), expected, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_rows_that_are_long_enough_to_prefetch(count):
    x = rows(1001)[-count:]
    model = nnopt.compile(traced(lambda x: build(nn.SoftmaxOp, x, axis=1), tensor(count, 1001)))
    np.testing.assert_allclose(model(x), numpy_softmax(x), rtol=1e-5)
