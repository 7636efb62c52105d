"""A model and its inputs as files, in the folder where the `cli` fixture runs."""

import numpy as np
import pytest
from onnx_graph import small_cnn
from oracles import run_onnxruntime


@pytest.fixture(autouse=True)
def net(tmp_path):
    """Writes `net.onnx` and `in.npz`."""
    graph = small_cnn("batch")
    graph.save(tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **graph.feeds)
    return graph


@pytest.fixture
def expected(net):
    return run_onnxruntime(net.model(), net.feeds)
