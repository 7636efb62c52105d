"""Models as their exporters wrote them, against onnxruntime."""

from unittest import mock

import numpy as np
import pytest
from oracles import assert_near_in_norm, ort, run_onnxruntime

import nnopt
import nnopt.compilation.steps
from bench.models import MODELS
from examples.generate import generate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["vit", "whisper-encoder", "distilgpt2", "distilgpt2-traced"])
def test_matches_onnxruntime(name):
    path, feeds = MODELS[name].path(), MODELS[name].inputs()
    assert_near_in_norm(nnopt.compile(path).run(feeds), run_onnxruntime(path, feeds))


def counting_compilations():
    return mock.patch(
        "nnopt.compilation.steps.make_program", wraps=nnopt.compilation.steps.make_program
    )


def test_piper_speaks_sentences_of_several_lengths_from_one_compilation():
    model = MODELS["piper"]
    with counting_compilations() as compilations:
        compiled = nnopt.compile(model.path())
        for length in (60, 23):
            shapes = {**model.shapes, "input": (1, length)}
            feeds = model.draw_inputs(shapes, np.random.default_rng(length))
            # The vocoder magnifies rounding, so a sample near a zero crossing has few sure digits.
            # onnxruntime's own results, with and without its rewrites, show how few.
            expected = run_onnxruntime(model.path(), feeds)
            (rewritten,) = ort.InferenceSession(model.path()).run(None, feeds)
            spread = np.abs(rewritten - expected["output"]).max()
            assert_near_in_norm(compiled.run(feeds), expected, noise=4 * spread)
    assert compilations.call_count == 1


def test_generates_the_same_tokens_from_one_compilation():
    path, prompt = MODELS["distilgpt2-cache"].path(), [464, 17050, 2925, 284, 262]
    with counting_compilations() as compilations:
        ours = list(generate(nnopt.InferenceSession(path), prompt, 40))
    assert ours == list(generate(ort.InferenceSession(path), prompt, 40))
    assert compilations.call_count == 1
