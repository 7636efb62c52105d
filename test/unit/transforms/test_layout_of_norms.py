"""An instance norm between two convolutions of a signal, which stays channels-last."""

from engines import ENGINES, check
from onnx_graph import Graph


def test_values_match_onnxruntime():
    g = Graph("instance_norm")
    x = g.input("x", g.normal(2, 8, 50), [2, 8, "time"])
    x = g.op("Conv", x, g.normal(9, 8, 3), 5 * g.normal(9))
    x = g.op("InstanceNormalization", x, g.normal(9), g.normal(9))
    g.output("y", "Conv", x, g.normal(4, 9, 1) / 3)
    check(ENGINES["O3"], g, {"x": g.normal(2, 8, 7)})
