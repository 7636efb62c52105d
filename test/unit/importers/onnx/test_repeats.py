"""Equal arithmetic on shapes is converted once, and arithmetic that differs is not merged."""

import numpy as np
import onnx.parser
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.dialects import nn

MODEL = """<ir_version: 9, opset_import: ["" : 18]>
g (float[n, 3] x, float[n, 3] y, float[m, 3] z, int64[1] i, int64[1] j)
    => (int64[1] a, int64[1] b, int64[1] c, int64[1] d, int64[1] e, int64[1] f, int64[1] g) {
  zero = Constant <value = int64[1] {0}> ()
  again = Constant <value = int64[1] {0}> ()
  one = Constant <value = int64[1] {1}> ()
  of_x = Shape(x)
  of_y = Shape(y)
  of_z = Shape(z)
  tail = Shape <start = 1> (x)
  a = Gather(of_x, zero)
  b = Gather(of_y, again)
  c = Gather(of_z, zero)
  d = Gather(of_x, one)
  e = Gather(tail, zero)
  f = Gather(of_x, i)
  g = Gather(of_x, j)
}"""


def test_only_equal_nodes_share_their_ops(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), path := tmp_path / "model.onnx")
    outputs = nn.Graph.of(module := nnopt.load(path)).outputs
    assert outputs["a"] is outputs["b"]
    assert len(set(outputs.values())) == len(outputs) - 1
    rows = {name: np.zeros((n, 3), np.float32) for name, n in zip("xyz", (2, 2, 5), strict=True)}
    feeds = {**rows, "i": np.array([0]), "j": np.array([1])}
    assert_same(nnopt.evaluate(module, feeds), run_onnxruntime(path, feeds))
