"""Object code is kept by kernel, so a model generates only the kernels that are new."""

import numpy as np
import pytest
from onnx_graph import Graph, f32
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.targets.workers import CodeQueue


@pytest.fixture
def generated(monkeypatch):
    """Gives the number of objects that compiling a graph generates, and checks its results."""
    jobs, submit = [], CodeQueue.submit
    monkeypatch.setattr(CodeQueue, "submit", lambda *args: jobs.append(1) or submit(*args))

    def count(g, **options):
        jobs.clear()
        got = nnopt.compile(g.model(), **options).run(g.feeds)
        assert_same(got, run_onnxruntime(g.model(), g.feeds), atol=1e-3)
        return len(jobs)

    return count


def convolutions(seed="a", classes=8, size=(28, 28), names=None):
    g = Graph(seed)
    x = g.input("x", g.normal(1, 32, *size), [1, 32, *(names or size)])
    for _ in range(2):
        x = g.op("Relu", g.op("Conv", x, g.normal(32, 32, 3, 3) / 17, g.normal(32), pads=[1] * 4))
    g.output("y", "Conv", x, g.normal(classes, 32, 1, 1), g.normal(classes))
    return g


def test_other_weights_generate_no_code(generated):
    assert generated(convolutions("a")) > 3
    assert generated(convolutions("b")) == 0


def test_an_edited_model_generates_only_what_is_new(generated):
    whole = generated(convolutions(classes=8))
    assert 0 < generated(convolutions(classes=16)) <= 3 < whole


def test_kernels_do_not_depend_on_the_names_of_dimensions(generated):
    generated(convolutions(names=["height", "width"]))
    assert generated(convolutions(names=["h", "w"], size=(9, 31))) == 0


def test_a_constant_that_is_compiled_in_is_in_the_key(generated):
    for factor in (0.0, -0.0, 2.0, 2.0000002):
        g = Graph()
        g.output(
            "y",
            "Div",
            g.constant(g.normal(9)),
            g.op("Mul", g.input("x", g.normal(9)), g.constant(f32(factor))),
        )
        assert generated(g, opt_level=0) > 0


def test_the_sign_of_a_nan_is_in_the_key():
    for fill in (np.nan, -np.nan):
        g = Graph()
        g.output("y", "Pad", g.input("x", g.normal(9)), np.array([0, 1]), f32(fill))
        y = nnopt.compile(g.model()).run(g.feeds)["y"]
        assert y[-1].tobytes() == f32(fill).tobytes()


def test_each_processor_has_its_own_objects(cli, tmp_path, folder):
    path, counts = convolutions().save(tmp_path / "m.onnx"), []
    for target in ("x86-64-v3", "x86-64-v3-vnni"):
        cli("build", path, "-O0", "--target", target, "-o", "m.nnx")
        counts.append(len(list(folder.glob("*.object"))))
    assert counts[1] == 2 * counts[0] > 0


def test_a_damaged_object_is_made_again(generated, folder):
    generated(convolutions("a"))
    for entry in sorted(folder.glob("*.object"))[:2]:
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(range(9)))
    assert generated(convolutions("b")) == 2


def test_layers_at_several_scales_share_their_code(generated):
    def pyramid(levels):
        g = Graph()
        x = g.input("x", g.normal(1, 4, 99), [1, 4, "t"])
        for _ in range(levels):
            x = g.op("MaxPool", x, kernel_shape=[3], strides=[2], pads=[1, 1])
        g.output("y", "Identity", x)
        return g

    generated(pyramid(2), opt_level=0)
    assert generated(pyramid(5), opt_level=0) == 1  # This is the program.
