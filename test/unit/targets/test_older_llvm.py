"""The assembly for LLVM 20. LLVM 22 still reads the old forms, so these tests hold on both."""

import llvmlite.binding as llvm
import pytest
from onnx_graph import Graph, small_cnn

from nnopt.targets import older_llvm


def integer_product():
    g = Graph()
    x = g.input("x", g.integers(0, 255, "uint8", 5, 32))
    g.output("y", "MatMulInteger", x, g.integers(-128, 127, "int8", 32, 19))
    return g


def row_sums():
    g = Graph()
    g.output("y", "Softmax", g.input("x", g.normal(4, 2000)))
    return g


@pytest.mark.parametrize(
    ("build", "target", "old_form", "instruction"),
    [
        (small_cnn, "x86-64-v3", "i32 1, <8 x i1>", "vmaskmov"),
        (integer_product, "x86-64-v4-vnni", ".words1)", "vpdpbusd"),
        (row_sums, "cuda:sm_80", "llvm.nvvm.bar.sync", ".reqntid"),
    ],
)
def test_the_old_forms_give_the_same_instructions(
    cli, monkeypatch, tmp_path, build, target, old_form, instruction
):
    texts, respell = [], older_llvm.for_llvm_20

    def recording(text):
        texts.append(respell(text))
        return texts[-1]

    monkeypatch.setattr(llvm, "llvm_version_info", (20, 1, 8))
    monkeypatch.setattr(older_llvm, "for_llvm_20", recording)
    source = build().save(tmp_path / "model.onnx")
    form = "ptx" if target.startswith("cuda") else "asm"
    assert instruction in cli(source, "-O3", "--target", target, "--emit", form).out
    assert any(old_form in text for text in texts)
    assert [respell(text) for text in texts] == texts
