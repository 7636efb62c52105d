"""The fallback schedule's choice of a vector axis, its slices and its threads."""

import numpy as np
import pytest
from ir_text import tensor, traced

import nnopt
from nnopt.compilation.codegen import make_text
from nnopt.dialects import loop, nn
from nnopt.dialects.nn.builder import build
from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import NAMED_CPUS


def softmax(axis):
    return lambda x: build(nn.SoftmaxOp, x, axis=axis)


def total(*axes):
    return lambda x: build(nn.ReduceOp, x, kind="sum", axes=axes)


def cumsum(axis):
    return lambda x: build(nn.CumulativeOp, x, combine="add", axis=axis)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def primitives(function, *shape):
    module = traced(function, tensor(*shape))
    Pipeline.of(2, NAMED_CPUS["x86-64-v3"].with_threads(2)).run(module, Stage.LOOP)
    kernels = [op for op in module.ops if isinstance(op, loop.KernelOp)]
    return {step.primitive for x in kernels for step in (x.scheduled or x.schedule).data}


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: x * x, ("batch", "length", 1024)),
        (lambda x: x * x, ("batch", 3, "height", "width")),
        (lambda x: x * x, ("batch", "length", 24)),
        (softmax(0), ("length", 512)),
        (softmax(1), ("batch", 21, "height", "width")),
        (total(0), ("batch", "height", 256)),
        (total(0, 2), ("batch", "height", "width")),
    ],
)
def test_nothing_is_gathered(function, shape):
    module, cpu = traced(function, tensor(*shape)), NAMED_CPUS["x86-64-v3"]
    Pipeline.of(2, cpu).run(module, Stage.LLVM)
    text = make_text(module, cpu, "llvm-ir")
    assert "x float>" in text and "gather" not in text and "scatter" not in text


def test_scratch_is_private_only_where_the_lanes_run_across_results():
    assert "privatize" in primitives(softmax(0), 100, 512)
    assert "privatize" not in primitives(softmax(1), 100, 512)


def test_only_a_long_reduction_with_few_results_is_sliced():
    assert {"partial", "parallel"} <= primitives(total(0, 1), 512, 512)
    assert {"partial", "parallel"} <= primitives(total(1), 2, 100_000)
    assert "partial" not in primitives(total(1), 64, 100_000)
    assert "partial" not in primitives(total(0, 1), 64, 64)


def test_scans_share_the_threads():
    assert "parallel" in primitives(cumsum(1), 64, 4096)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("declared", [("a", "b", "c"), (37, "b", 3), ("a", 5, 70)], ids=str)
def test_softmax_along_any_axis(declared, axis):
    model = nnopt.compile(traced(softmax(axis), tensor(*declared)), threads=2)
    for sizes in ((1, 1, 1), (3, 130, 17), (66, 7, 129)):
        x = normal(*(n if isinstance(d, str) else d for d, n in zip(declared, sizes, strict=True)))
        powers = np.exp(x.astype(np.float64))
        np.testing.assert_allclose(model(x), powers / powers.sum(axis, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (0, 2)], ids=str)
def test_sliced_sums_are_exact_on_whole_numbers(axes):
    model = nnopt.compile(traced(total(*axes), tensor(2, "rows", 70_001)), threads=2)
    for rows in (0, 1, 3):
        x = np.rint(normal(2, rows, 70_001))
        np.testing.assert_array_equal(model(x), x.sum(axes, keepdims=True))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_scans_along_any_axis(axis):
    model = nnopt.compile(traced(cumsum(axis), tensor("a", "b", "c")), threads=2)
    for shape in ((1, 1, 1), (5, 67, 301)):
        x = np.rint(normal(*shape))
        np.testing.assert_array_equal(model(x), x.cumsum(axis))
