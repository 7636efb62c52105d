"""Processors and boards from outside nnopt."""

import pickle
import platform
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import Graph, small_cnn
from oracles import assert_same, run_onnxruntime
from toolchains import make, require_tools

import nnopt
from nnopt.extend import define_board, define_processor
from nnopt.runtime.boards import model as emulation
from nnopt.targets.target import find_target

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")

TARGETS = ("nehalem", "rv32-float")
CORTEX_M3 = {
    "triple": "thumbv7m-unknown-none-eabi",
    "cpu": "cortex-m3",
    "registers": 9,
    "compiler": "arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb",
    "flash": (0, 4 << 20),
    "ram": (0x2000_0000, 4 << 20),
    "emulator": "qemu-system-arm -M mps2-an385",
}


def check(model, g):
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    return model


@pytest.mark.parametrize(
    "target", [pytest.param("nehalem", marks=[on_x86, pytest.mark.needs_hardware]), "rv32-float"]
)
def test_a_model_for_a_plugins_target_needs_no_plugin(cli, load_example, forget_plugins, target):
    load_example("hardware.py")
    require_tools(target)
    g = small_cnn()
    model = check(nnopt.compile(g.model(), target=target), g)
    model.save("net.nnx")
    assert Path("net.nnx").read_bytes()[8] == 2  # Releases that read only version 1 refuse it.
    forget_plugins()
    check(pickle.loads(pickle.dumps(model)), g)
    check(nnopt.load_compiled("net.nnx"), g)
    for command in ("run", "verify", "profile"):
        cli(command, "net.nnx")
    assert target in cli("inspect", "net.nnx").out
    assert "--plugin" in cli("run", "net.nnx", "--target", target, status=2).err


def test_the_code_is_the_targets_own(cli, load_example, tmp_path):
    load_example("hardware.py")
    path = small_cnn().save(tmp_path / "net.onnx")
    x86, risc = (cli(path, "-O2", "--target", x, "--emit=asm").out for x in TARGETS)
    assert "mulps" in x86 and "ymm" not in x86
    assert "fmadd.s" in risc and "__mulsf3" not in risc
    assert find_target("rv32-float").has_fpu

    require_tools("rv32-float")
    nnopt.build_c(path, tmp_path / "c", target="rv32-float", self_test=True)
    assert "PASS" in make(tmp_path / "c", "run").upper()


@pytest.mark.parametrize("features", ["", "+reserve-r9", "+strict-align"])
def test_a_board_gets_no_microkernel_that_its_features_forbid(cli, tmp_path, features):
    core = {"triple": "thumbv7em-unknown-none-eabi", "cpu": "cortex-m4", "features": features}
    define_board("m4", **CORTEX_M3 | core)
    g = Graph()
    x = g.input("x", g.integers(-128, 127, np.int8, 1, 32))
    g.output("y", "MatMulInteger", x, g.integers(-127, 127, np.int8, 32, 8))
    code = cli(g.save(tmp_path / "net.onnx"), "-O3", "--target", "m4", "--emit=asm").out
    assert ("microkernel" in code) == (not features)


def test_a_cortex_m_board_counts_instructions():
    define_board("m3", **CORTEX_M3)
    require_tools("m3")
    g = small_cnn()
    model = check(nnopt.compile(g.model(), target="m3"), g)
    assert model.measure(g.feeds).counter.unit == "instructions"
    assert not find_target("m3").has_fpu


def test_an_arm_processor_runs_its_dot_instructions(cli, tmp_path):
    define_processor("n1", architecture="aarch64", cpu="neoverse-n1")
    g = Graph()
    codes = g.input("x", g.integers(-128, 128, np.int8, 8, 64))
    g.output("y", "MatMulInteger", codes, g.integers(-128, 128, np.int8, 64, 32))
    assert "sdot" in cli(g.save(tmp_path / "m.onnx"), "-O2", "--target=n1", "--emit=asm").out
    require_tools("n1")
    check(nnopt.compile(g.model(), target="n1"), g)


def test_the_figures_follow_from_llvms_names():
    define_processor("wide", architecture="x86_64", cpu="cascadelake")
    define_processor("narrow", architecture="x86_64", cpu="cascadelake", vector_bytes=32)
    wide, narrow = (find_target(name).machine for name in ("wide", "narrow"))
    assert (wide.vector_bytes, wide.vector_registers, wide.dot) == (64, 32, "vnni")
    assert (narrow.vector_bytes, narrow.dot) == (32, "pmadd")


@on_x86
@pytest.mark.needs_hardware
def test_code_that_the_host_cannot_run_is_refused(cli, tmp_path):
    define_processor("old-amd", architecture="x86_64", cpu="bdver2")  # Nothing has XOP today.
    path = small_cnn().save(tmp_path / "net.onnx")
    assert "lacks" in cli("run", path, "--target", "old-amd", status=1).err
    cli("build", path, "--target", "old-amd", "-o", "net.nnx")
    with pytest.raises(nnopt.UnsupportedError, match=r"lacks .*xop"):
        nnopt.load_compiled("net.nnx")


def test_a_redefined_target_is_compiled_for_again(cli, tmp_path):
    path = small_cnn().save(tmp_path / "net.onnx")
    define_processor("mine", architecture="x86_64", cpu="haswell")
    cli("build", path, "--target", "mine", "-o", "net.nnx")
    define_processor("mine", architecture="x86_64", cpu="nehalem")
    assert "ymm" in cli("net.nnx", "--emit", "asm").out
    cli("build", "net.nnx", "--target", "mine", "-o", "again.nnx")
    assert "ymm" not in cli("again.nnx", "--emit", "asm").out


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cpu": "haswel"}, "'haswel' is not a recognized processor"),
        ({"cpu": "i386"}, "64-bit code requested"),  # LLVM ends its process for this one.
        ({"features": "+avx3"}, r"'\+avx3' is not a recognized feature"),
        ({"features": "+soft-float"}, "must have hardware floating point"),
        ({"features": "avx2"}, "written as in"),
        ({"architecture": "sparc"}, "x86_64 or aarch64"),
        ({"vector_bytes": 64}, r"have \[16, 32\] bytes"),
        ({"name": "cuda"}, "built in"),
        ({"name": "a b"}, "letters, digits"),
    ],
)
def test_a_wrong_processor_is_refused_at_its_line(tmp_path, keywords, message):
    given = {"name": "mine", "architecture": "x86_64", "cpu": "haswell", **keywords}
    (tmp_path / "p.py").write_text(f"import nnopt\nnnopt.extend.define_processor(**{given})")
    with pytest.raises(nnopt.UsageError, match=rf"{message}.*\(p\.py:2\)"):
        nnopt.load_plugin(tmp_path / "p.py")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"triple": "avr"}, "a RISC-V or a Cortex-M"),
        ({"cpu": "cortex-a53", "triple": "thumbv8a-none-eabi"}, "a RISC-V or a Cortex-M"),
        ({"cpu": "cortex-m5"}, "not a recognized processor"),
        ({"registers": 0}, "at least 4 registers"),
        ({"ram": 4096}, "an? 32-bit address and a size"),
        ({"compiler": ["gcc"]}, "in one string"),
    ],
)
def test_a_wrong_board_is_refused(keywords, message):
    with pytest.raises(nnopt.UsageError, match=message):
        define_board("mine", **CORTEX_M3 | keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"emulator": None}, "defined with no emulator"),
        ({"emulator": "qemu-system-none"}, "qemu-system-none is not installed$"),
        ({"flash": (0x10_0000, 1 << 20)}, "does not start under QEMU"),
        ({"ram": (0x2000_0000, 1024)}, "bytes more ram"),
    ],
)
def test_a_board_that_cannot_run_says_why(monkeypatch, keywords, message):
    require_tools("cortex-m4")
    monkeypatch.setattr(emulation, "STARTING_SECONDS", 2)
    define_board("mine", **CORTEX_M3 | keywords)
    g = Graph()
    g.output("y", "Relu", g.input("x", g.normal(400)))
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.compile(g.model(), target="mine")
