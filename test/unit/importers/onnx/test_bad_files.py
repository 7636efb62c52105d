"""Broken files and graphs get a short error that names the cause."""

import pytest
from bad_files import BAD_FILES
from onnx import TensorProto
from onnx_graph import Graph, f32, i64, small_cnn

import nnopt


@pytest.mark.parametrize("name", BAD_FILES)
def test_error_names_the_cause(name, tmp_path):
    with pytest.raises(nnopt.ModelError) as caught:
        nnopt.load(BAD_FILES[name].write(tmp_path))
    message = str(caught.value).replace(str(tmp_path), "").lower()
    assert any(mention in message for mention in BAD_FILES[name].mentions), message
    assert len(message) < 200
    assert "\n" not in message


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data, path = small_cnn().model().SerializeToString(), tmp_path / "cut.onnx"
    for length in [*range(0, len(data), 37), *range(len(data) - 8, len(data))]:
        path.write_bytes(data[:length])
        with pytest.raises(nnopt.ModelError):
            nnopt.load(path)


MATRIX = f32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("kind", "others", "attributes", "cause"),
    [
        ("Add", [f32([1, 2])], {}, "broadcast"),
        ("Add", [i64([1, 2, 3])], {}, "type"),
        ("Add", [], {}, "missing"),
        ("MatMul", [MATRIX], {}, "3"),
        ("Reshape", [i64([4, 2])], {}, "reshape"),
        ("Reshape", [i64([-1, -1])], {}, "reshape"),
        ("Reshape", [i64([4, -1])], {}, "reshape"),
        ("Softmax", [], {"axis": 2}, "axis"),
        ("Transpose", [], {"perm": [0, 0]}, "order of the axes"),
        ("Squeeze", [i64([0])], {}, r"\[2, 3\]"),
        ("Concat", [f32([[1, 2]])], {"axis": 0}, "shape"),
        ("Slice", [i64([0]), i64([1]), i64([0]), i64([0])], {}, "step"),
        ("Relu", [], {"alpha": 0.1}, "alpha"),
        ("LeakyRelu", [], {"alpha": "small"}, "alpha"),
        ("Pad", [i64([0, 1, 0, 1])], {"mode": "mirror"}, "mirror"),
        ("Cast", [], {"to": TensorProto.STRING}, "string"),
    ],
)
def test_a_wrong_node_is_named(kind, others, attributes, cause):
    g = Graph()
    g.output("culprit", kind, g.input("x", MATRIX), *others, **attributes)
    with pytest.raises(nnopt.ModelError, match=rf"node 'culprit' \({kind}\): .*{cause}"):
        nnopt.load(g.model())


def test_a_rank_that_depends_on_data_is_unsupported():
    g = Graph()
    axis = g.op("Cast", g.op("ReduceMax", g.input("x", g.normal(1000))), to=TensorProto.INT64)
    g.output("y", "Unsqueeze", "x", axis)
    for read in (nnopt.load, nnopt.compile):
        with pytest.raises(nnopt.UnsupportedError, match=r"compile time, but .* the data in 'x'"):
            read(g.model())


def test_every_unsupported_operator_is_listed_at_once():
    g = Graph()
    g.output("y", "Blur", g.op("Sharpen", g.input("x", MATRIX), name="first"))
    with pytest.raises(nnopt.UnsupportedError, match=r"Sharpen \(node 'first'\); Blur \(node 'y'"):
        nnopt.load(g.model())


def test_a_tensor_that_nothing_makes_is_named():
    g = Graph()
    g.output("y", "Add", g.input("x", MATRIX), "ghost")
    with pytest.raises(nnopt.ModelError, match="node 'y' reads 'ghost'"):
        nnopt.load(g.model())


def test_a_node_that_no_converter_foresees_is_refused_by_name():
    g = Graph()
    g.output("y", "LpNormalization", g.input("x", i64([[1, 2]])))
    with pytest.raises(nnopt.ModelError, match=r"node 'y' \(LpNormalization\)"):
        nnopt.load(g.model())
