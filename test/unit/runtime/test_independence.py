"""The runtime stands without the compiler."""

import pytest
from processes import run_python


@pytest.mark.parametrize("module", ["nnopt", "nnopt.runtime.cpu.model"])
def test_import_loads_neither_xdsl_nor_onnx(module):
    heavy = {"xdsl", "onnx", "onnxruntime"}
    done = run_python("-c", f"import sys, {module}; print(sorted({heavy} & sys.modules.keys()))")
    assert done.stdout == "[]\n", done.stderr
