"""`inspect` names the kernels that are expected to run far from their bound."""

import pytest
from ir_text import tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build
from nnopt.lowering.analysis.slowdowns import GATHERS, ONE_THREAD, SCALAR


def cumsum(x):
    return build(nn.CumulativeOp, x, combine="add", axis=0)


def causes(function, shape, **options):
    module = traced(function, tensor(*shape))
    (kernel,) = nnopt.inspect(module, target="x86-64-v3", threads=2, **options)["kernels"]
    return kernel["slow"]


@pytest.mark.parametrize("shape", [(1024, 1024), (4, 4), ("batch", "length", 512)], ids=str)
def test_a_kernel_in_full_vectors_has_no_cause(shape):
    assert causes(lambda x: x * x, shape) == []


def test_one_long_scan_is_scalar_and_on_one_thread():
    assert causes(cumsum, (1 << 22,)) == [SCALAR, ONE_THREAD]


def test_a_small_kernel_is_not_worth_a_remark():
    assert causes(cumsum, (64,)) == []


def test_a_long_stride_is_gathered():
    assert causes(lambda x: x[::9], (9 << 20,)) == [GATHERS]


def test_dynamic_sizes_count_as_their_hints():
    assert causes(lambda x: x[::9], ("n",), typical={"n": 100}) == []
    assert causes(lambda x: x[::9], ("n",), typical={"n": 1 << 22}) == [GATHERS]
