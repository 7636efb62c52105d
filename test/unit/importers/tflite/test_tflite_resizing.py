"""Inputs of other sizes than a file's own, as LiteRT takes after `resize_tensor_input`."""

import numpy as np
import pytest
from tflite_models import Graph, Op, fixed, given, litert, model_of, options, packed, result
from toolchains import require_tools

import nnopt
from nnopt.compilation.variants import VariantModel

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def classifier():
    x, logits = given(normal(1, 5), name="x"), result(shape=(1, 2))
    dense = Op(
        "FULLY_CONNECTED", [x, fixed(normal(2, 5)), None], [logits], options("FullyConnected")
    )
    scores = Op("SOFTMAX", [logits], [result(shape=(1, 2), name="y")], options("Softmax", beta=1.0))
    return [dense, scores]


def convolution():
    x, window = given(normal(1, 6, 6, 3), name="x"), options("Conv2D", strideW=2, strideH=2)
    weights = [fixed(normal(4, 3, 3, 3)), fixed(normal(4))]
    return [Op("CONV_2D", [x, *weights], [result(shape=(1, 3, 3, 4), name="y")], window)]


@pytest.fixture
def saved(tmp_path):
    def save(ops):
        (path := tmp_path / "model.tflite").write_bytes(packed(model_of(Graph(ops))))
        return path

    return save


def assert_as_in_litert(got, path, x):
    (expected,) = litert(path.read_bytes(), [x])
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("level", range(4))
def test_a_batch_of_one_is_given_three(saved, level):
    model = nnopt.compile(path := saved(classifier()), level)
    assert model.inputs[0].shape == (1, 5)
    for x in (normal(3, 5), normal(1, 5)):
        assert_as_in_litert(model(x), path, x)


def test_sizes_that_keep_changing_share_one_program(saved, monkeypatch):
    compilations, add = [], VariantModel._add
    monkeypatch.setattr(VariantModel, "_add", lambda *x: compilations.append(x) or add(*x))
    model = nnopt.compile(path := saved(convolution()), 1)
    for x in (normal(1, size, size + 3, 3) for size in (7, 8, 9, 12, 5)):
        assert_as_in_litert(model(x), path, x)
    assert len(compilations) == 2


def test_given_shapes_resize_the_model_and_then_hold(saved):
    model, x = nnopt.compile(path := saved(classifier()), 1, shapes={"x": (4, 5)}), normal(4, 5)
    assert_as_in_litert(model(x), path, x)
    with pytest.raises(
        nnopt.InputError, match=r"takes the shape \[4, 5\], but was given \[2, 5\]$"
    ):
        model(x[:2])


def test_the_command_line_resizes_for_its_inputs(saved, cli):
    path, x = saved(classifier()), normal(3, 5)
    np.savez("in.npz", x=x)
    cli("run", path, "-i", "in.npz", "-o", "out.npz")
    assert_as_in_litert(np.load("out.npz")["y"], path, x)
    cli("verify", path, "-i", "in.npz", "--against", "litert")


def test_sizes_that_the_layers_cannot_take_are_an_error(saved):
    model = nnopt.compile(saved(convolution()), 1)
    with pytest.raises(nnopt.InputError, match=r"given \[1, 6, 6, 2\]; with those shapes.*CONV_2D"):
        model(normal(1, 6, 6, 2))


def test_transposed_data_is_not_taken_for_a_resized_input(saved):
    with pytest.raises(nnopt.InputError, match="looks like NCHW data"):
        nnopt.compile(saved(convolution()), 1)(normal(1, 3, 6, 6))


def open_batch():
    x = given(normal(2, 5), name="x", shapeSignature=[-1, 5])
    y = result(shape=(2, 3), name="y", shapeSignature=[-1, 3])
    return [Op("FULLY_CONNECTED", [x, fixed(normal(3, 5)), None], [y], options("FullyConnected"))]


def test_a_board_takes_the_stated_batch_until_it_is_given_another(saved):
    require_tools("cortex-m3")
    model = nnopt.compile(path := saved(open_batch()), 1, "cortex-m3")
    assert model.inputs[0].shape == (2, 5)
    for x in (normal(2, 5), normal(3, 5)):
        assert_as_in_litert(model(x), path, x)
    assert nnopt.compile(path, 1, "cortex-m3", dims={"x_0": 4}).inputs[0].shape == (4, 5)
    assert nnopt.compile(path, 1).inputs[0].shape == ("x_0", 5)


@pytest.mark.parametrize(
    "command", ["run", "verify", "profile --dynamic", "inspect", "build -o m.nnx", "--emit asm"]
)
def test_every_command_takes_the_stated_batch_on_a_board(cli, saved, monkeypatch, command):
    require_tools("cortex-m3")
    monkeypatch.chdir((path := saved(open_batch())).parent)
    done = cli(*command.split(), path, "--target", "cortex-m3")
    assert command != "run" or "float32[2, 3]" in done.out
