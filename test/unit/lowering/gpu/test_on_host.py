"""The LLVM IR that NVPTX is given, run on the host with the runtime's own launches."""

from pathlib import Path

import gpu_tile_cases as tiles
import hard_cases
import pytest
from gpu_host import lowered, on_host, standing_in
from gpu_schedule_cases import CASES
from ir_text import assert_close, normal, one_kernel
from oracles import assert_near_in_norm, assert_same, read_npz, run_onnxruntime
from xdsl.dialects import gpu
from xdsl.rewriter import Rewriter

import nnopt
from bench.models import MODELS
from nnopt.dialects import gpux, index
from nnopt.dialects.stages import Stage
from nnopt.lowering.gpu import accesses
from nnopt.runtime.gpu import execution


def check(case, module, backwards=False):
    model, inputs = case.graph()
    compiled = on_host(module, backwards=backwards)
    for feeds in inputs:
        expected = run_onnxruntime(model, feeds)["y"]
        case.assert_close(compiled.run(feeds)["y"], expected)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_schedule_matches_onnxruntime(case):
    check(case, case.scheduled())


@pytest.mark.parametrize(
    ("build", "slices"),
    [(tiles.product, 1), pytest.param(tiles.convolution, 2, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", tiles.TILES)
def test_every_tile_matches_onnxruntime(name, build, slices):
    with tiles.case_with(name, build, slices) as case:
        module = case.scheduled()
    assert all(step in str(module) for step in case.steps)
    check(case, module)


@pytest.mark.parametrize("name", ["matmul_modest_device", "softmax_one_row", "transpose"])
def test_each_barrier_is_needed_and_its_loss_is_caught(name):
    case = CASES[name]
    whole = lowered(case.scheduled(), stage=Stage.GPU)
    check(case, whole, backwards=True)
    assert barriers(whole)
    for number in range(len(barriers(whole))):
        module = whole.clone()
        Rewriter.erase_op(barriers(module)[number])
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            for backwards in (False, True):
                check(case, module, backwards)


def barriers(module):
    return [op for op in module.walk() if isinstance(op, gpu.BarrierOp)]


def test_a_barrier_that_some_threads_skip_is_caught():
    module = lowered(CASES["transpose"].scheduled(), stage=Stage.GPU)
    (barrier,) = barriers(module)
    Rewriter.replace_op(barrier, gpux.GuardOp.of(index.variable("thread"), 5, [gpu.BarrierOp()]))
    with pytest.raises(AssertionError, match="wait for others"):
        check(CASES["transpose"], module)


def test_a_misaligned_vector_is_caught(monkeypatch):
    body = """loop.for [t < 8 thread, lane < 4 vector 4] {
      %v = loop.load %x[4 * t + lane + 1] loop.store %v, %out[4 * t + lane]
    }"""
    module, x = one_kernel(["%x: f32[33]", "%out: f32[32]"], body), normal(33)
    assert_close(on_host(module)(x), x[1:])
    monkeypatch.setattr(accesses, "vector_width", lambda op, axis: axis.lanes)
    with pytest.raises(AssertionError, match="misaligned"):
        on_host(module)(x)


@pytest.mark.parametrize("name", ["softmax_symbolic", "transpose_symbolic", "joined_symbolic"])
def test_a_grid_past_the_limit_takes_several_launches(name, monkeypatch):
    monkeypatch.setattr(execution, "MAX_BLOCKS", 1)
    check(CASES[name], CASES[name].scheduled())


def test_a_fixed_grid_past_the_limit():
    body = "loop.for [i < 2097200 block] { %v = loop.load %x[i] loop.store %v, %out[i] }"
    module, x = one_kernel(["%x: f32[2097200]", "%out: f32[2097200]"], body), normal(2097200)
    assert_close(on_host(module)(x), x)


@pytest.mark.parametrize("level", [0, 1, pytest.param(3, marks=pytest.mark.slow)], ids="O{}".format)
def test_the_demo_model(level):
    path = Path(__file__).parents[4] / "examples/digits.onnx"
    feeds = {"image": read_npz(path.with_name("digits_test.npz"))["image"][:3]}
    assert_near_in_norm(on_host(nnopt.load(path), level).run(feeds), run_onnxruntime(path, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
@pytest.mark.parametrize("case", hard_cases.CASES.values(), ids=hard_cases.CASES)
def test_hard_cases(case, level):
    graph = case.graph()
    with standing_in():
        got = nnopt.compile(graph.model(), level, "cuda:sm_80").run(graph.feeds)
    assert_same(got, case.expected(), case.rtol, case.atol)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_real_models(name):
    model = MODELS[name]
    compiled = on_host(nnopt.load(model.path(), shapes=model.shapes), 3)
    assert_near_in_norm(compiled.run(model.inputs()), run_onnxruntime(model.path(), model.inputs()))
