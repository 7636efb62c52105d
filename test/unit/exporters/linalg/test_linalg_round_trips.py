"""Models that go out as linalg run right under upstream's runner, and when they come back."""

from pathlib import Path

import pytest
from hard_cases import CASES
from linalg_trips import FUSED, GENERALIZED, exported, run_exported, through_upstream
from oracles import assert_near_in_norm, assert_same, run_onnxruntime
from processes import run_python

import nnopt
from bench.linalg_round_trip import round_trip
from bench.models import MODELS

FUZZ = Path(__file__).parents[3] / "fuzz" / "round_trips.py"


@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_survives_upstreams_fusion(name, tmp_path):
    case, graph = CASES[name], CASES[name].graph()
    path = through_upstream(exported(nnopt.load(graph.model())), tmp_path)
    assert_same(nnopt.evaluate(path, graph.feeds), case.expected(), case.rtol, case.atol)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_hard_case_runs_upstream_and_compiles_without_its_names(name, tmp_path):
    case, graph = CASES[name], CASES[name].graph()
    module, expected = nnopt.load(graph.model()), case.expected()
    text = exported(module)
    assert_same(run_exported(module, text, graph.feeds), expected, case.rtol, case.atol)
    model = nnopt.compile(through_upstream(text, tmp_path, GENERALIZED))
    assert_same(model.run(graph.feeds), expected, case.rtol, case.atol)


@pytest.mark.parametrize("count", [4, pytest.param(150, marks=pytest.mark.slow)])
def test_random_graphs(count):
    result = run_python(FUZZ, 1, count, timeout=20 * count)
    assert f"{count} passed, 0 failed" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("passes", [FUSED, GENERALIZED], ids=["fused", "generalized"])
@pytest.mark.parametrize("name", ["resnet18", "minilm", "mobilenetv2"])
def test_a_real_model_comes_back_with_its_values_and_its_layers(name, passes, tmp_path):
    """The speed follows from the kernels. `python -m bench.linalg_round_trip` measures it."""
    model = MODELS[name]
    inputs, path = model.inputs(), round_trip(model, tmp_path, passes)
    assert_near_in_norm(nnopt.compile(path).run(inputs), run_onnxruntime(model.path(), inputs))

    def layers(source):
        nnopt.optimize(
            module := nnopt.load(source, shapes=model.shapes),
            "fold,canonicalize,recognize,layout,winograd",
        )
        kinds = ("conv", "matmul", "softmax", "layer_norm", "gelu", "transpose", "generic")
        return sorted(op.name for op in module.walk() if op.name.removeprefix("nn.") in kinds)

    assert layers(path) == layers(model.path())
