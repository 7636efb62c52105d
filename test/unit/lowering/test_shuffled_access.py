"""Lanes at a small constant stride are loaded as whole vectors, and shuffled."""

import numpy as np
import pytest
from ir_text import normal, one_kernel, tensor, traced

import nnopt
from nnopt.compilation.codegen import make_text
from nnopt.costs.lanes import LanePattern
from nnopt.dialects import index
from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import NAMED_CPUS

LANE = index.variable("lane")


def llvm_ir(module, cpu="x86-64-v4"):
    Pipeline.of(2, NAMED_CPUS[cpu]).run(module, Stage.LLVM)
    return make_text(module, NAMED_CPUS[cpu], "llvm-ir")


@pytest.mark.parametrize("across", [2 * LANE, 3 * LANE, 4 * LANE, -LANE, LANE // 2, LANE % 3])
def test_the_runs_cover_the_lanes_and_nothing_beyond(across):
    pattern = LanePattern.of(across, "lane", 8)
    covered = {offset for run in pattern.runs for offset in run}
    assert covered == set(range(min(pattern.offsets), max(pattern.offsets) + 1))


@pytest.mark.parametrize(
    "across", [5 * LANE, LANE * index.symbol("n"), (LANE + index.variable("i")) // 2]
)
def test_distant_or_varying_lanes_have_no_pattern(across):
    assert LanePattern.of(across, "lane", 8) is None


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
@pytest.mark.parametrize("step", [2, 3, -1, -2])
def test_strided_slices_of_any_length(step, dtype):
    model = nnopt.compile(traced(lambda x: x[:, ::step], tensor(3, index.symbol("n"), dtype=dtype)))
    for length in (1, 2, 15, 16, 33, 200, 257):
        x = np.random.default_rng(length).integers(0, 250, (3, length)).astype(dtype)
        np.testing.assert_array_equal(model(x), x[:, ::step])


@pytest.mark.parametrize("step, gathers", [(2, False), (-1, False), (9, True)])
def test_only_a_long_stride_is_gathered(step, gathers):
    x = np.zeros((1, 9 * 128), np.float32)
    assert ("gather" in llvm_ir(traced(lambda x: x[:, ::step], x))) == gathers


def test_a_transpose_of_any_size():
    """The squares at the edges are short in one direction or in both."""
    model = nnopt.compile(traced(lambda x: x.transpose([0, 2, 1]), tensor(2, "m", "n")), threads=2)
    for sizes in (1, 1), (3, 40), (40, 3), (14, 16), (17, 31), (100, 70), (0, 20), (20, 0):
        x = normal(2, *sizes)
        np.testing.assert_array_equal(model(x), x.transpose(0, 2, 1))


def test_a_short_last_vector_has_no_mask_for_llvm_to_shuffle():
    """On AVX2, LLVM 22 turned idle lanes of such a mask on, and so went past the buffer's end."""
    body = """loop.for [i < 63] {
      %0 = loop.load %x[i]
      loop.store %0, %out[i]
    }"""
    steps = "split(i, 3, a, b), unroll(b), split(a, 16, c, d), vectorize(d, 16)"
    module = one_kernel(["%x: f32[63]", "%out: f32[63]"], body, steps)
    x = normal(63)
    np.testing.assert_array_equal(nnopt.compile(module.clone(), passes=[])(x), x)
    Pipeline.of(0, NAMED_CPUS["x86-64-v3"]).run(module, Stage.LLVM)
    text = make_text(module, NAMED_CPUS["x86-64-v3"], "llvm-ir")
    assert "masked.store" in text and "shufflevector <16 x i1>" not in text
