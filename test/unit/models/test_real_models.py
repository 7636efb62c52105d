"""The benchmark models, with their real weights, and the demo model, against onnxruntime."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_near_in_norm, read_npz, run_onnxruntime

import nnopt
from bench.models import MODELS

EXAMPLES = Path(__file__).parents[3] / "examples"
LARGER = [pytest.param(name, marks=pytest.mark.slow) for name in ("resnet50", "mobilenetv2")]


@cache
def expected(name):
    return run_onnxruntime(MODELS[name].path(), MODELS[name].inputs())


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
@pytest.mark.parametrize("name", ["resnet18", "minilm", *LARGER])
def test_matches_onnxruntime(name, level):
    model = MODELS[name]
    compiled = nnopt.compile(model.path(), opt_level=level, shapes=model.shapes)
    assert_near_in_norm(compiled.run(model.inputs()), expected(name))


def test_minilm_compiled_once_runs_at_several_lengths():
    model = MODELS["minilm"]
    compiled = nnopt.compile(model.path())
    for shape in [(1, 128), (2, 37)]:
        feeds = model.draw_inputs(dict.fromkeys(model.shapes, shape), np.random.default_rng(1))
        assert_near_in_norm(compiled.run(feeds), run_onnxruntime(model.path(), feeds))


def test_resnet18_fused_and_folded_is_readable_and_runs(cli, tmp_path):
    cli(MODELS["resnet18"].path(), "-p", "fuse,fold", "-o", "out.mlir")
    text = (tmp_path / "out.mlir").read_text()
    assert len(text.encode()) < 500_000
    assert text.count("nn.conv") == 20
    assert "nn.batch_norm" not in text
    assert (tmp_path / "out.safetensors").stat().st_size > 40_000_000

    np.savez("in.npz", **MODELS["resnet18"].inputs())
    cli("run", "out.mlir", "-i", "in.npz", "-o", "out.npz")
    assert_near_in_norm(read_npz("out.npz"), expected("resnet18"))


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
def test_demo_model_recognises_held_out_digits(level):
    data, path = read_npz(EXAMPLES / "digits_test.npz"), EXAMPLES / "digits.onnx"
    feeds = {"image": data["image"]}
    got = nnopt.compile(path, opt_level=level).run(feeds)
    assert_near_in_norm(got, run_onnxruntime(path, feeds))
    (scores,) = got.values()
    assert np.mean(scores.argmax(axis=1) == data["label"]) >= 0.97
