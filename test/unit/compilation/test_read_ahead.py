"""A process's first compilation reads the weights while it imports the compiler."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from processes import run_python

from nnopt.importers.onnx.reading import reading_onnx
from nnopt.support.chunks import CHUNK_BYTES, working_on_chunks

WEIGHTS = np.random.default_rng(0).standard_normal((2, 1200, 1024), np.float32)

SCRIPT = """
import sys, numpy, nnopt
interval = sys.getswitchinterval()
try:
    numpy.save(sys.argv[2], nnopt.compile(sys.argv[1], threads=2)(numpy.array([0, 1199])))
except nnopt.ModelError as error:
    print(error)
assert sys.getswitchinterval() == interval
"""


def saved(folder, is_external):
    nodes = [helper.make_node("Gather", [name, "rows"], [name.upper()]) for name in "ab"]
    graph = helper.make_graph(
        [*nodes, helper.make_node("Sub", ["A", "B"], ["y"])],
        "tables",
        [helper.make_tensor_value_info("rows", TensorProto.INT64, [2])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        list(map(numpy_helper.from_array, WEIGHTS, "ab")),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, folder / "model.onnx", save_as_external_data=is_external, location="weights")
    return folder / "model.onnx"


@pytest.mark.parametrize("is_external", [False, True])
def test_the_weights_arrive_whole(tmp_path, is_external):
    done = run_python("-c", SCRIPT, saved(tmp_path, is_external), tmp_path / "y.npy")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    expected = WEIGHTS[0, [0, 1199]] - WEIGHTS[1, [0, 1199]]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_a_short_file_is_left_for_the_importer_to_report(tmp_path):
    path, watched = saved(tmp_path, is_external=True), []
    with reading_onnx(path, 2, watched.append) as file:
        assert watched == ["weights"]
    assert [x.tobytes() for x in file.ahead.values()] == [x.tobytes() for x in WEIGHTS]
    (tmp_path / "weights").write_bytes(WEIGHTS.tobytes()[:-1])
    done = run_python("-c", SCRIPT, path, tmp_path / "y.npy")
    assert "weights is truncated: it ends inside the tensor 'b'" in done.stdout, done.stderr


def test_an_error_on_another_thread_reaches_the_caller():
    def work(start, end):
        if start == 0:
            raise OSError("no such chunk")

    with pytest.raises(OSError, match="no such chunk"), working_on_chunks(work, 9 * CHUNK_BYTES, 3):
        pass
