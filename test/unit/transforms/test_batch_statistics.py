"""`nn.batch_norm` with statistics that are computed when the model runs."""

import numpy as np
import pytest
from ir_text import assert_close, normal, op_names, optimized, relu, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant

EMPTY = np.zeros(0, np.float32)
SCALE, BIAS, MEAN, VARIANCE = normal(5), normal(5, seed=1), normal(5, seed=2), normal(5) ** 2


def batch_norm(x, axis, *statistics):
    vectors = map(constant, (SCALE, BIAS, *statistics))
    return build(nn.BatchNormOp, x, *vectors, axis=axis, epsilon=1e-3)


def expected(x, axis, mean=EMPTY, variance=EMPTY):
    rows = np.moveaxis(x.astype(np.float64), axis, -1)
    mean = mean if mean.size else rows.reshape(-1, 5).mean(0)
    variance = variance if variance.size else rows.reshape(-1, 5).var(0)
    return np.moveaxis((rows - mean) / np.sqrt(variance + 1e-3) * SCALE + BIAS, -1, axis)


def results(module, x):
    yield nnopt.evaluate(module, {"x0": x})["y0"]
    for level in (0, 1, 3):
        yield nnopt.compile(module, level, threads=2).run({"x0": x})["y0"]


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 5, 9, 20), 1), ((3, 9, 20, 5), 3), ((40, 5), 1), ((5,), 0)]
)
def test_a_large_mean_costs_no_accuracy(shape, axis):
    x = normal(*shape) + np.float32(30_000)
    for result in results(traced(lambda x: batch_norm(x, axis), x), x):
        assert_close(result, expected(x, axis))


@pytest.mark.parametrize("statistics", [(EMPTY, EMPTY), (MEAN,), (MEAN, EMPTY), (EMPTY, VARIANCE)])
def test_only_what_is_absent_or_empty_is_computed(statistics):
    x = normal(4, 5, 3)
    for result in results(traced(lambda x: batch_norm(x, 1, *statistics), x), x):
        assert_close(result, expected(x, 1, *statistics))


@pytest.mark.parametrize(
    "passes",
    ["fold", "fuse,fold", "layout,fuse", "fuse,canonicalize,layout", "layout,canonicalize,fold"],
)
@pytest.mark.parametrize("schedule", ["", ",schedule,apply-schedules"])
def test_any_order_of_passes_and_any_batch(passes, schedule):
    def network(x):
        return relu(batch_norm(-x.move_axis(-1, 1), 1, EMPTY, EMPTY))

    module = traced(network, tensor("n", 6, 7, 5))
    model = nnopt.compile(optimized(module, passes + schedule), 0, threads=2)
    for batch in (1, 3):
        x = normal(batch, 6, 7, 5)
        want = np.maximum(expected(-np.moveaxis(x, -1, 1), 1), 0)
        assert_close(model.run({"x0": x})["y0"], want)


def test_fold_expands_only_given_statistics():
    def folded(*statistics):
        module = traced(lambda x: batch_norm(x, 1, *statistics), tensor(2, 5))
        return op_names(optimized(module, "fold"))

    assert folded() == folded(EMPTY, EMPTY) == folded(MEAN, EMPTY) == ["batch_norm"]
    assert folded(MEAN, VARIANCE) == ["sub", "mul", "add"]
