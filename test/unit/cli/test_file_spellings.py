"""Files as editors, other systems and people save and name them."""

import codecs
import io
import sys
from pathlib import Path

import pytest
from oracles import assert_same, read_npz

import nnopt

SAVED_AGAIN = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "mark": lambda text: codecs.BOM_UTF8 + text,
    "both": lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
    "padded": lambda text: b"\n\n  " + text.replace(b"\n", b" \t\n").rstrip(),
    "utf-16": lambda text: text.decode().replace("\n", "\r\n").encode("utf-16"),
}
"""Windows PowerShell writes UTF-16 when output is sent to a file."""


@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_text_saved_again(cli, net, expected, change, stage):
    cli("net.onnx", "--emit", stage, "-o", "net.mlir")
    Path("copy").write_bytes(SAVED_AGAIN[change](Path("net.mlir").read_bytes()))
    assert_same(nnopt.compile("copy", 0).run(net.feeds), expected)


def test_standard_input_saved_again(cli, monkeypatch):
    text = cli("net.onnx").out
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED_AGAIN["both"](text.encode())))
    )
    assert cli("-").out == text


@pytest.mark.parametrize(
    ("model", "saved"),
    [
        ("NET.ONNX", "NET.MLIR"),
        ("model", "saved"),
        ("my models/modèle (1).onnx", "my models/résumé 'final' 模型.v2.mlir"),
        ("swapped.mlir", 'a "quoted\\ name.txt'),
    ],
)
def test_names(cli, expected, model, saved):
    Path(model).parent.mkdir(exist_ok=True)
    Path("net.onnx").rename(model)
    Path("in.npz").rename("données 1.NPZ")
    cli(model, "-O1", "-o", saved)
    cli("run", saved, "-O0", "-i", "données 1.NPZ", "-o", "sortie é")
    assert_same(read_npz("sortie é"), expected)
