"""Large tensors are cut out of a file's encoding, and must come back as protobuf gives them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnopt
from nnopt.importers.onnx.reading import read_onnx
from nnopt.sources import Serialized

VALUES = np.random.default_rng(0).standard_normal((96, 128), np.float32)
CODES = (3 * VALUES.repeat(4, 0)).clip(-8, 7).astype(ml_dtypes.int4)


def returning(nodes, initializers=(), name="y"):
    output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    return helper.make_graph(nodes, name, [], [output], initializers)


def stored(tensor, name="y"):
    cast = helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
    return returning([cast], [tensor], name)


def raw(values=VALUES, name="w"):
    return numpy_helper.from_array(values, name)


def in_a_branch():
    arms = {"then_branch": stored(raw(), "a"), "else_branch": stored(raw(-VALUES, "v"), "b")}
    flag = numpy_helper.from_array(np.array(True), "flag")
    return returning([helper.make_node("If", ["flag"], ["y"], **arms)], [flag])


def listed(kind, values):
    return stored(helper.make_tensor("w", kind, values.shape, values.ravel().tolist()))


def encoded(graph):
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


WHOLE = (1000 * np.abs(VALUES)).astype(np.int32) + 128
CASES = {
    "initializer": (1, VALUES, lambda: stored(raw())),
    "constant": (
        1,
        VALUES,
        lambda: returning([helper.make_node("Constant", [], ["y"], value=raw())]),
    ),
    "branch": (2, VALUES, in_a_branch),
    "four bits": (1, CODES, lambda: stored(raw(CODES))),
    "listed floats": (1, VALUES, lambda: listed(TensorProto.FLOAT, VALUES)),
    "listed integers": (0, WHOLE, lambda: listed(TensorProto.INT32, WHOLE)),
    "small": (0, VALUES[:2], lambda: stored(raw(VALUES[:2]))),
}


@pytest.mark.parametrize("case", CASES)
def test_tensors_keep_their_values(tmp_path, case):
    cut, expected, make = CASES[case]
    (path := tmp_path / "model.onnx").write_bytes(data := encoded(make()))
    assert len(read_onnx(path).held) == len(read_onnx(data).held) == cut
    for source in (path, Serialized(data)):
        np.testing.assert_array_equal(nnopt.evaluate(source, {})["y"], expected.astype(np.float32))


def test_the_last_of_two_contents_counts():
    """Protobuf merges a message that is given in parts, and the later field wins."""
    tensor = (
        raw().SerializeToString() + TensorProto(raw_data=(-VALUES).tobytes()).SerializeToString()
    )
    size = len(TensorProto(raw_data=tensor).SerializeToString()) - len(tensor)
    as_initializer = b"\x2a" + TensorProto(raw_data=tensor).SerializeToString()[1:size] + tensor
    as_graph = b"\x3a" + TensorProto(raw_data=as_initializer).SerializeToString()[1:]
    data = encoded(returning([helper.make_node("Identity", ["w"], ["y"])])) + as_graph
    expected = numpy_helper.to_array(onnx.load_from_string(data).graph.initializer[0])
    np.testing.assert_array_equal(nnopt.evaluate(Serialized(data), {})["y"], expected)


@pytest.mark.parametrize("rows", [95, 97])
def test_contents_of_the_wrong_size_are_refused(rows):
    (tensor := raw()).dims[0] = rows
    with pytest.raises(nnopt.ModelError, match="the tensor 'w' is damaged"):
        nnopt.load(Serialized(encoded(stored(tensor))))


def test_a_file_that_ends_inside_a_tensor_is_refused():
    with pytest.raises(nnopt.ModelError, match="truncated or damaged"):
        nnopt.load(Serialized(encoded(stored(raw()))[: VALUES.nbytes // 2]))


def test_a_module_outlasts_its_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(encoded(stored(raw())))
    module = nnopt.load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(nnopt.evaluate(module, {})["y"], VALUES)
