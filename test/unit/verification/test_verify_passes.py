"""`verify` raises no false alarm: not on hard cases, NaN, ties, random numbers or real models."""

import numpy as np
import pytest
from hard_cases import CASES
from onnx_graph import Graph, f32, i64, small_cnn
from oracles import assert_same

import nnopt
from bench.models import BENCHMARKED, MODELS
from nnopt.dialects.stages import Stage
from nnopt.options import choose_target
from nnopt.passes.manager import Pipeline
from nnopt.runtime.inputs import bind_inputs
from nnopt.targets.signatures import input_specs
from nnopt.verification.api import verify
from nnopt.verification.loop_evaluation import evaluate_program

against_both = pytest.mark.parametrize("against", ["reference", "onnxruntime"])


def assert_passes(g, against="reference", **options):
    result = verify(g.model(), g.feeds, against, **options)
    assert result["ok"], result
    return result


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name):
    result = assert_passes(CASES[name].graph())
    assert not any(output["unchecked"] for output in result["outputs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in CASES if not CASES[x].graph().from_spec])
def test_hard_case_against_onnxruntime(name):
    assert_passes(CASES[name].graph(), "onnxruntime")


@pytest.mark.parametrize("name", CASES)
def test_scheduled_loops_evaluate_to_the_expected_values(name):
    case, graph = CASES[name], CASES[name].graph()
    module = nnopt.load(graph.model())
    passes = "fold,layout,winograd,fuse,chain,schedule,apply-schedules,expand-math,plan-memory"
    Pipeline.of(passes, choose_target("cpu", 2)).run(module, Stage.LOOP)
    got = evaluate_program(module, *bind_inputs(input_specs(module), graph.feeds))
    assert_same(got, case.expected(), case.rtol, case.atol)


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKED)
def test_benchmark_model(name):
    model = MODELS[name]
    result = verify(model.path(), model.inputs(), shapes=model.shapes)
    assert result["ok"], result
    if any(output["unchecked"] for output in result["outputs"]):
        assert model.original and "every kernel is right" in " ".join(result["notes"]), result


@against_both
def test_result_of_a_match(against):
    result = assert_passes(small_cnn("batch"), against)
    (output,) = result.pop("outputs")
    assert output.pop("error") < 1e-5
    assert output == {
        "name": "y",
        "ok": True,
        "elements": 8,
        "wrong": 0,
        "unchecked": 0,
        "problem": None,
    }
    assert result.pop("against") == against
    assert [key for key, value in result.items() if value] == ["ok"]


@against_both
def test_winograd_spreads_a_large_value_and_a_nan(against):
    g = Graph()
    image = g.normal(1, 32, 28, 28)
    image[0, 3, 5, 5], image[0, 7, 20, 20] = 1e6, np.nan
    conv = g.op("Conv", g.input("x", image), g.normal(32, 32, 3, 3), pads=[1] * 4)
    g.output("y", "Neg", conv)
    assert_passes(g, against)


@against_both
def test_ties_that_rounding_decides(against):
    g = Graph()
    column = g.normal(300, 1)
    weights = np.hstack([column, column[::-1], np.roll(column, 7)])
    x = g.input("x", np.repeat(g.normal(64, 1), 300, axis=1))
    scores = g.op("MatMul", x, weights)  # The three columns are equal, but for the order of sums.
    best = g.output("best", "ArgMax", scores, axis=1)
    g.output("row", "Gather", g.normal(3, 5), best)
    assert_passes(g, against)


@against_both
def test_cancellation_and_masks(against):
    g = Graph()
    x, mask = g.input("x", g.normal(4, 64) + 1000), g.input("mask", f32(np.arange(64) < 50))
    normed = g.op("LayerNormalization", x, np.ones(64, np.float32))
    masked = g.op("Add", normed, g.op("Mul", g.op("Sub", f32(1), mask), f32(-3.4028235e38)))
    g.output("y", "Softmax", g.op("Mul", masked, f32(1)))
    assert_passes(g, against)


@against_both
def test_random_numbers(against):
    g = Graph()
    x = g.input("x", g.normal(100))
    g.output("noisy", "Add", x, g.op("RandomNormalLike", x))
    g.output("plain", "Exp", x)
    notes = assert_passes(g, against)["notes"]
    assert [note.split()[0] for note in notes] == ["'noisy'"] * (against != "reference")


@against_both
def test_a_structure_that_depends_on_an_input(against):
    g = Graph()
    x = g.input("x", g.normal(2, 3, 4))
    g.output("y", "ReduceSum", x, g.input("axes", i64([1])), keepdims=0)
    g.output("parts", "SplitToSequence", x)
    outputs = assert_passes(g, against)["outputs"]
    assert [output["name"] for output in outputs] == ["y", "parts[0]", "parts[1]"]


@against_both
def test_half_precision(against):
    g = Graph()
    x = g.input("x", g.normal(8, 32).astype(np.float16))
    hidden = g.op("Tanh", g.op("MatMul", x, g.normal(32, 16).astype(np.float16)))
    g.output("y", "Add", g.op("Mul", hidden, hidden), np.float16(-0.5))
    assert_passes(g, against)


def test_tensorflow():
    tf = pytest.importorskip("tensorflow", reason="pip install nnopt[tensorflow]")
    weights = Graph().normal(16, 8)
    function = tf.function(lambda x: tf.nn.softmax(tf.tanh(x @ weights)))
    assert verify(function.get_concrete_function(tf.TensorSpec([4, 16])), None, "tensorflow")["ok"]
