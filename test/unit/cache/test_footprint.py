"""The weights are in memory once, after a compilation and after a hit."""

import sys

import numpy as np
import onnx
import pytest
from onnx_graph import Graph, describe
from processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LAYERS, WIDTH = 32, 1024
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4

MEASURE = """
import sys, nnopt
model = nnopt.compile(sys.argv[1])
model([[1.0] * model.inputs[0].shape[1]])
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(*(int(status[field].split()[0]) * 1024 for field in ("VmHWM", "VmRSS")))
"""


def peak_and_resident(path):
    done = run_python("-c", MEASURE, path)
    assert done.returncode == 0, done.stderr
    return np.array(done.stdout.split(), int)


def save_stack(path, width, external):
    """Its initializers are inputs too, which must not keep the source in memory."""
    g = Graph()
    x = g.input("x", g.normal(1, width))
    weights = g.normal(width, width) / width
    for layer in range(LAYERS):
        g.inputs.append(describe(f"w{layer}", weights))
        x = g.op("MatMul", x, g.constant(weights, f"w{layer}"))
    g.output("y", "Relu", x)
    onnx.save(g.model(), path, save_as_external_data=external, location=f"{path.name}.data")
    return path


@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_memory_grows_by_one_copy_of_the_weights(tmp_path, external):
    small, large = (save_stack(tmp_path / f"{n}.onnx", n, external) for n in (128, WIDTH))
    for _ in ("cold", "warm"):
        peak, resident = (peak_and_resident(large) - peak_and_resident(small)) / WEIGHT_BYTES
        assert 0.9 < resident < 1.2
        assert peak < 1.2
