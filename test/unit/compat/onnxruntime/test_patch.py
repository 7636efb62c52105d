"""`patch_onnxruntime` cannot be undone, so each script of `scripts/` runs in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph


@pytest.fixture
def run(tmp_path):
    g = Graph()
    x = g.input("x", g.normal(2, 3), ["n", 3])
    g.output("y", "Add", x, g.constant(np.ones(3, np.float32), "w"))
    onnx.save(model := g.model(), tmp_path / "add.onnx")
    text = helper.make_tensor_value_info("text", TensorProto.STRING, [1])
    node = helper.make_node("RegexFullMatch", ["text"], ["y"], pattern="a+")
    graph = helper.make_graph([node], "g", [text], [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 20)]
    refused = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    onnx.save(refused, tmp_path / "refused.onnx")

    def run(script):
        cache = {"NNOPT_CACHE_SIZE": "1G", "NNOPT_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, Path(__file__).parent / "scripts" / script]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | cache, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_with_onnxruntime_installed(run):
    assert run("installed.py") == "done\n"


def test_without_onnxruntime_and_then_from_the_cache(run):
    assert run("not_installed.py") == "compiler loaded: True\n"
    assert run("not_installed.py") == "compiler loaded: False\n"
