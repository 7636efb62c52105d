"""Sizes from data need one compilation. Only a rank or an axis from data needs one per value."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines import check, every_engine, one_program
from onnx import TensorProto, helper
from onnx_graph import Graph, describe, f32, i64
from oracles import assert_same, read_npz, run_onnxruntime
from processes import run_python

import nnopt
from nnopt.compilation import variants

SIZES_FROM_DATA = {
    "Reshape": ("x", [[3, -1]], [[0, 6]], [[-1, 1]]),
    "Expand": ("x", [[2, 1, 6]], [[0, 1, 1]], [[3, 4, 6]]),
    "Tile": ("x", [[2, 1]], [[0, 3]]),
    "Slice": ("x", [[1, -4], [3, 99]], [[-9, 5], [-1, 2]]),
    "Pad": ("x", [[1, 0, 2, 3]], [[-1, 2, 0, -3]]),
    "ConstantOfShape": (None, [[2, 3]], [[0, 5]], [[300, 400]]),
    "Range": (None, [0, 5, 2], [9, -3, -4], [4, 4, 1]),
}
"""An operator's first input, and several sets of values for its others."""


@every_engine
@pytest.mark.parametrize("kind", SIZES_FROM_DATA)
def test_sizes_from_data(engine, kind):
    g, (data, first, *others) = Graph(), SIZES_FROM_DATA[kind]
    inputs = [g.input("x", g.normal(4, 6), ["n", 6])] if data else []
    inputs += [g.input(f"v{n}", i64(value)) for n, value in enumerate(first)]
    sized = g.op("Cast", g.output("y", kind, *inputs), to=TensorProto.FLOAT)
    g.output("sum", "ReduceSum", g.op("Sigmoid", sized))
    g.output("shape", "Shape", sized)
    changes = ({f"v{n}": i64(value) for n, value in enumerate(values)} for values in others)
    check(one_program(engine), g, *changes)


@every_engine
@pytest.mark.parametrize(
    "shape", [[5, 5], [-1, -1], [-2, -12], [2**62, 4], [2**33, 2**33]], ids=str
)
def test_an_impossible_size_is_an_error_and_no_harm(engine, shape):
    g = Graph()
    g.output("y", "Reshape", g.input("x", g.normal(4, 6)), g.input("shape", i64([3, 8])))
    run = engine(g.model())
    with pytest.raises(nnopt.InputError, match=r"'y'|memory"):
        run(g.feeds | {"shape": i64(shape)})
    assert_same(run(g.feeds), {"y": g.feeds["x"].reshape(3, 8)})


def sum_along_given_axes():
    g = Graph()
    x, axes = g.input("x", g.normal(2, 3, 4), ["n", 3, 4]), g.input("axes", i64([1]))
    g.output("y", "Mul", g.op("ReduceSum", x, axes, keepdims=0), g.input("scale", f32(2)))
    return g


def test_an_axis_is_compiled_in_but_data_and_sizes_are_not(compilations):
    g = sum_along_given_axes()
    changes = {"scale": f32(3)}, {"x": g.normal(9, 3, 4)}, {"axes": i64([-1])}, {}
    check(lambda model: nnopt.compile(model).run, g, *changes)
    assert len(compilations) == 2


def test_changing_an_axis_in_place_is_noticed():
    g = sum_along_given_axes()
    model = nnopt.compile(g.model())
    for axis in (0, 2):
        g.feeds["axes"][0] = axis
        assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_a_wrong_axis_is_an_error_and_no_harm():
    g = sum_along_given_axes()
    model = nnopt.compile(g.model())
    with pytest.raises(nnopt.Error, match="axis 7"):
        model.run(g.feeds | {"axes": i64([7])})
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_the_case_unused_for_longest_is_dropped(compilations, monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    g, counts = sum_along_given_axes(), []
    model = nnopt.compile(g.model())
    for axis in (0, 1, 0, 2, 0, 1):
        model.run(g.feeds | {"axes": i64([axis])})
        counts.append(len(compilations))
    assert counts == [1, 2, 2, 3, 3, 4]


@every_engine
def test_a_rank_that_depends_on_sizes(engine):
    g = Graph()
    g.output("y", "Squeeze", g.input("x", g.normal(1, 3), ["n", "m"]))
    check(engine, g, {"x": g.normal(2, 3)}, {"x": g.normal(1, 1)})


@every_engine
def test_an_input_of_any_rank(engine):
    g = Graph()
    g.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    g.feeds["x"] = g.normal(3)
    g.output("y", "Transpose", "x")
    check(engine, g, {"x": g.normal(2, 3, 4)}, {"x": f32(1)})


def test_many_callers_compile_each_case_once(compilations):
    g = sum_along_given_axes()
    model = nnopt.compile(g.model(), threads=2)
    feeds = [g.feeds | {"x": g.normal(n, 3, 4), "axes": i64([n % 3])} for n in range(1, 7)]
    expected = [run_onnxruntime(g.model(), given) for given in feeds]
    with ThreadPoolExecutor(8) as callers:
        for got, want in zip(callers.map(model.run, feeds * 20), expected * 20, strict=True):
            assert_same(got, want)
    assert len(compilations) == 3


def test_many_callers_with_sizes_from_data():
    g = Graph()
    g.output("y", "Neg", g.op("Range", i64(0), g.input("count", i64(1)), i64(1)))
    model, counts = nnopt.compile(g.model(), threads=2), [3, 100_000, 0, 700, 40_000] * 40
    with ThreadPoolExecutor(8) as callers:
        for got, count in zip(callers.map(model, counts), counts, strict=True):
            assert np.array_equal(got, -np.arange(count))


FORK_WHILE_COMPILING = """
import os, signal, sys, threading
import numpy as np
import nnopt
from nnopt.compilation import steps

model, x = nnopt.compile(sys.argv[1]), np.ones((2, 3, 4))
parent, load = os.getpid(), steps.make_program
inside, forked = threading.Event(), threading.Event()

def slow_load(*args):
    if os.getpid() == parent:
        inside.set()
        forked.wait()
    return load(*args)

steps.make_program = slow_load
threading.Thread(target=model, args=(x, [1], 1)).start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(int(not (model(x, [2], 1) == 4).all()))
forked.set()
print(os.waitpid(child, 0)[1])
"""


def test_a_child_forked_during_a_compilation_can_compile(tmp_path):
    done = run_python("-c", FORK_WHILE_COMPILING, sum_along_given_axes().save(tmp_path / "m.onnx"))
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr


def with_defaults():
    """The weights, and a shape, are initializers that are also inputs."""
    g = Graph()
    for name, value in {"w": g.normal(3, 4), "shape": i64([-1, 2])}.items():
        g.inputs.append(describe(g.constant(value, name), value))
    product = g.op("MatMul", g.input("x", g.normal(2, 3), ["n", 3]), "w")
    g.output("y", "Reshape", product, "shape")
    return g


def through_session(path, cli):
    session = nnopt.InferenceSession(path)
    return lambda feeds: {"y": session.run(None, feeds)[0]}


def through_call(path, cli):
    model = nnopt.compile(path)
    return lambda feeds: {"y": model(feeds["x"], **{k: v for k, v in feeds.items() if k != "x"})}


def through_command(path, cli):
    def run(feeds):
        np.savez("in.npz", **feeds)
        cli("run", path, "-i", "in.npz", "-o", "out.npz")
        return read_npz("out.npz")

    return run


WAYS_IN = {
    "run": lambda path, cli: nnopt.compile(path).run,
    "call": through_call,
    "evaluate": lambda path, cli: lambda feeds: nnopt.evaluate(path, feeds),
    "session": through_session,
    "command": through_command,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_initializer_that_is_an_input_can_be_overridden(way, cli, tmp_path):
    g = with_defaults()
    run = WAYS_IN[way](g.save(tmp_path / "net.onnx"), cli)
    changes = {"w": g.normal(3, 4)}, {}, {"w": g.normal(3, 4), "shape": i64([1, 8])}, {}
    check(lambda model: run, g, *changes)


def test_an_override_is_data_and_the_default_is_a_constant(compilations):
    g = with_defaults()
    model = nnopt.compile(g.model())
    assert [spec.name for spec in model.inputs] == ["x"]
    check(lambda _: model.run, g, *({"w": g.normal(3, 4)} for _ in range(3)))
    assert len(compilations) == 2


def test_an_override_must_fit():
    g = with_defaults()
    with pytest.raises(nnopt.InputError, match=r"'w' takes the shape \[3, 4\]"):
        nnopt.compile(g.model()).run(g.feeds | {"w": g.normal(4, 3)})


def test_a_plain_initializer_cannot_be_overridden():
    g = with_defaults()
    del g.inputs[0]
    with pytest.raises(nnopt.InputError, match="no input 'w'"):
        nnopt.compile(g.model()).run(g.feeds | {"w": g.normal(3, 4)})


class TestCommands:
    @pytest.fixture(autouse=True)
    def g(self, cli, tmp_path):
        g = sum_along_given_axes()
        g.save(tmp_path / "net.onnx")
        np.savez("in.npz", **g.feeds)
        return g

    def test_run(self, cli, g):
        cli("run", "net.onnx", "-i", "in.npz", "-o", "out.npz")
        assert_same(read_npz("out.npz"), run_onnxruntime(g.model(), g.feeds))
        assert "seeded" in cli("run", "net.onnx", "--dim", "n=5").err

    def test_bench(self, cli):
        report = cli("bench", "net.onnx", "-i", "in.npz", "--against", "onnxruntime").out
        assert "kernels: 0" not in report
        assert float(report.partition("against onnxruntime: ")[2].split()[0]) < 1e-5

    def test_printing_says_what_is_not_known(self, cli):
        assert "depends on the value of 'axes'" in cli("net.onnx", status=1).err

    def test_sequences_are_numbered_arrays(self, cli, tmp_path):
        g = Graph()
        g.inputs.append(helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, None))
        g.output("t", "SequenceErase", "s", i64(0))
        items = [g.normal(2), g.normal(1, 3), g.normal(4)]
        np.savez("in.npz", **{f"s[{n}]": item for n, item in enumerate(items)})
        cli("run", g.save(tmp_path / "net.onnx"), "-i", "in.npz", "-o", "out.npz")
        assert_same(read_npz("out.npz"), {"t[0]": items[1], "t[1]": items[2]})

    def test_an_input_of_unknown_rank_needs_data_or_a_shape(self, cli, tmp_path):
        g = Graph()
        g.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
        g.output("y", "Transpose", "x")
        path = g.save(tmp_path / "net.onnx")
        np.save("x.npy", g.normal(2, 3))
        assert "float32[3, 2]" in cli("run", path, "-i", "x.npy").out
        assert "float32[5, 4]" in cli("run", path, "--shape", "x=4x5").out
