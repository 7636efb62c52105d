"""A small file cannot make the compiler read other files, or take much time or memory."""

import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from bad_files import with_weights_at
from onnx import TensorProto, helper, numpy_helper
from onnx_graph import Graph, f32, i64

import nnopt


@contextmanager
def quickly_refused(cause):
    started = time.process_time()
    with pytest.raises(nnopt.Error, match=cause) as caught:
        yield
    assert time.process_time() - started < 20
    assert len(str(caught.value)) < 1500


def peak_megabytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def nested_loops(g, depth, innermost, count, stops):
    """`innermost` is given the deepest body and the name of its carried value."""

    def loop(outer, level, value):
        names = {f"i{level}": (np.int64, []), f"go{level}": (bool, []), f"v{level}": ("f4", None)}
        body, (_, go, carried) = outer.inner(f"body{level}", **names), names
        result = innermost(body, carried) if level == depth else loop(body, level + 1, carried)
        graph = body.giving(stops or go, result)
        return outer.op("Loop", count, stops, value, body=graph)

    g.output("y", "Identity", loop(g, 1, g.input("x", f32([1]))))


def test_rank():
    g = Graph()
    g.output("y", "Unsqueeze", g.input("x", f32(1)), np.arange(33))
    with quickly_refused("rank.*32|32.*(axes|dimensions)"):
        nnopt.compile(g.model())


@pytest.mark.parametrize("shape", [[2**40, 2**40], [2**62], [2**36]], ids=str)
def test_size(shape):
    g = Graph()
    g.output("y", "Add", g.op("ConstantOfShape", i64(shape)), g.input("x", f32(1)))
    with quickly_refused("elements|memory"):
        nnopt.compile(g.model()).run(g.feeds)


def test_loops_nest_as_deep_as_real_models_need():
    g = Graph()
    nested_loops(g, 12, lambda body, x: body.op("Add", x, f32(1)), g.input("count", i64(2)), "")
    assert nnopt.compile(g.model())(**g.feeds) == 1 + 2**12


def test_nested_loops_that_grow_a_tensor_stay_rolled():
    g = Graph()
    nested_loops(g, 3, lambda body, x: body.op("Concat", x, f32([1]), axis=0), i64(4000), "")
    assert sum(1 for _ in nnopt.load(g.model()).walk()) < 100


def test_loops_that_are_each_converted_several_times():
    g = Graph()
    stops = g.input("again", np.array(False))
    nested_loops(g, 25, lambda body, x: body.op("Concat", x, x, axis=0), i64(2), stops)
    with quickly_refused("too many copies"):
        nnopt.load(g.model())


def test_length_of_a_sequence():
    g = Graph()
    g.output("y", "SplitToSequence", g.input("x", f32([1]), [10**9]), i64(3))
    with quickly_refused("cannot be cut"):
        nnopt.load(g.model())


def test_sparse_tensors_count_together():
    g = Graph()
    model = g.model()
    for name in "abc":
        values, at = numpy_helper.from_array(f32([1]), name), numpy_helper.from_array(i64([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2**27]))
        model.graph.output.add(name=name)
    with quickly_refused("sparse"):
        nnopt.load(model)


def folded(g):
    nnopt.optimize(nnopt.load(g.model()), "fold")


def test_folding_leaves_a_large_fill_alone():
    g = Graph()
    g.output("y", "Exp", g.op("ConstantOfShape", i64([2**15, 2**15])))
    assert peak_megabytes(lambda: folded(g)) < 20


def test_folding_stops_doubling():
    g = Graph()
    x = g.constant(f32([1, 2]))
    for _ in range(34):
        x = g.op("Concat", x, x, axis=0)
    g.output("y", "Neg", x)
    assert peak_megabytes(lambda: folded(g)) < 20


def test_folding_has_a_budget_for_many_small_results():
    g = Graph()
    ramp = g.op("Range", i64(0), i64(2**16), i64(1))
    for n in range(2000):
        g.output(f"y{n}", "Add", ramp, i64(n))
    assert peak_megabytes(lambda: folded(g)) < 300


def test_looking_for_an_axis_has_a_budget_too():
    g = Graph()
    x = g.op("Range", i64(0), i64(2**16), i64(1))
    for _ in range(2000):
        x = g.op("Neg", x)
    g.output("y", "Unsqueeze", g.input("x", f32(1)), g.op("Gather", x, i64([0])))

    def load():
        with quickly_refused("compile time"):
            nnopt.load(g.model())

    assert peak_megabytes(load) < 300


class TestExternalData:
    @pytest.fixture
    def load(self, tmp_path):
        """The real weights lie in `outside`, beside the model's folder."""
        for folder in ("model", "outside"):
            (tmp_path / folder).mkdir()
        (tmp_path / "outside/weights.bin").write_bytes(with_weights_at("")[1])

        def load(location):
            (tmp_path / "model/net.onnx").write_bytes(with_weights_at(str(location))[0])
            return nnopt.load(tmp_path / "model/net.onnx")

        return load

    def test_outside_the_folder(self, load, tmp_path):
        (tmp_path / "model/file").symlink_to("../outside/weights.bin")
        (tmp_path / "model/folder").symlink_to("../outside")
        absolute = tmp_path / "outside/weights.bin"
        for location in (absolute, "../outside/weights.bin", "file", "folder/weights.bin"):
            with pytest.raises(nnopt.ModelError, match="outside the model's folder"):
                load(location)

    def test_in_a_folder_below(self, load, tmp_path):
        (tmp_path / "outside").rename(tmp_path / "model/data")
        assert "nn.conv" in {op.name for op in load("data/weights.bin").walk()}

    @pytest.mark.parametrize(
        "location", ["", ".", "circle", "a\0b", "x" * 300], ids=lambda x: repr(x[:6])
    )
    def test_not_a_file(self, load, location, tmp_path):
        (tmp_path / "model/circle").symlink_to("circle")
        with pytest.raises(nnopt.ModelError, match=r"weights|tensor 'w'"):
            load(location)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
def test_a_model_above_two_gigabytes(tmp_path, level):
    """The table's last rows, and the weights after it, lie past every 32-bit offset."""
    g, rows, width = Graph(), 2**20 + 2**16, 512
    ids, weights = i64([0, 2**20, rows - 1]), g.normal(width, 5)
    picked, table_bytes = g.normal(len(ids), width), 4 * rows * width
    with open(tmp_path / "weights.bin", "wb") as file:  # Most of it is a hole, and takes no disk.
        for offset, data in (*zip(4 * width * ids, picked, strict=True), (table_bytes, weights)):
            file.seek(offset)
            file.write(data.tobytes())
    for name, dims, offset in (("table", [rows, width], 0), ("w", [width, 5], table_bytes)):
        tensor = TensorProto(name=name, dims=dims, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(offset))
        g.constants.append(tensor)
    g.output("y", "MatMul", g.op("Gather", "table", g.input("ids", ids)), "w")
    model = nnopt.compile(g.save(tmp_path / "net.onnx"), level)
    np.testing.assert_allclose(model(ids), picked @ weights, 1e-4, 1e-4)
