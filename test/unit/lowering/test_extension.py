"""`nn.extend` and `nn.repeat` give what NumPy gives, when compiled and when exported."""

import numpy as np
import pytest
from engines import ENGINES
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.exporters.onnx import export_model

PADS = [(0, 0), (2, 0), (1, 7)]
SHAPES = [(3, 1, 1), (2, 5, 3), (9, 30, 45)]


def module(line, result):
    given, kind = "!nn.tensor<f32[@c, @h, @w]>", f"!nn.tensor<{result}>"
    return f"""
    func.func @main(%x: {given} {{nn.name = "x"}}) -> ({kind} {{nn.name = "y"}}) {{
      %y = {line} : {result}
      func.return %y : {kind}
    }}"""


def check_everywhere(path, text, expected):
    path.write_text(text)
    exported = export_model(nnopt.load(path))
    runs = [ENGINES[name](path) for name in ("evaluate", "O3")]
    runs.append(lambda feeds: run_onnxruntime(exported, feeds))
    for shape in SHAPES:
        x = np.arange(np.prod(shape), dtype="f4").reshape(shape)
        for run in runs:
            assert_same(run({"x": x}), {"y": expected(x)})


@pytest.mark.parametrize("border", ["edge", "wrap", "reflect", "symmetric"])
def test_extend(border, tmp_path):
    line = f"nn.extend %x {{pads = [0, 2, 1, 0, 0, 7], border = {border}}}"
    text = module(line, "f32[@c, @h + 2, @w + 8]")
    check_everywhere(tmp_path / "extend.mlir", text, lambda x: np.pad(x, PADS, border))
    with pytest.raises(nnopt.InputError, match="nothing to repeat"):
        ENGINES["O3"](tmp_path / "extend.mlir")({"x": np.zeros((1, 1, 0), "f4")})


def test_repeat(tmp_path):
    text = module("nn.repeat %x {counts = [1, 3, 2]}", "f32[@c, 3 * @h, 2 * @w]")
    check_everywhere(tmp_path / "repeat.mlir", text, lambda x: x.repeat(3, 1).repeat(2, 2))
