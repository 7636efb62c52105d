"""Each board's code: on its own core under QEMU, and in firmware with other compiler options."""

import re
import subprocess

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime
from toolchains import call, make, require_tools

import nnopt

BOARDS = ["riscv32f", "cortex-m0plus", "cortex-m3", "cortex-m7", "cortex-m33", "cortex-m55"]
OTHER_ABIS = ["cortex-m7:soft", "cortex-m33:softfp", "cortex-m55:soft"]


def integers():
    """Its odd sizes leave rows at every alignment."""
    g = Graph("integers")
    x = g.input("x", g.integers(-128, 127, np.int8, 1, 3, 7, 5))
    g.output("y", "ConvInteger", x, g.integers(-127, 127, np.int8, 5, 3, 3, 3), pads=[1] * 4)
    return g


def floats(op="Relu"):
    g = Graph("floats")
    g.output("y", op, g.op("MatMul", g.input("x", g.normal(3, 17)), g.normal(17, 5)))
    return g


def with_libm():
    return floats("Atan")


@pytest.mark.parametrize("target", [*BOARDS, *OTHER_ABIS])
def test_a_board_runs_and_counts_each_kernel(target):
    require_tools(target)
    for g in (integers(), with_libm()):
        model = nnopt.compile(g.model(), target=target)
        assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    counts = [kernel["instructions"] for kernel in nnopt.profile(model)["kernels"]]
    assert all(counts) and sum(counts) > 3 * 17 * 5 / 4


@pytest.mark.parametrize("target", BOARDS)
def test_the_profile_compiles_for_qemu_and_for_hardware(tmp_path, target):
    require_tools(target)
    nnopt.build_c(floats().model(), tmp_path, 1, target, profile=True)
    assert "QEMU counts instructions" in make(tmp_path, "run", "PROGRAMS=profile")
    make(tmp_path, "-B", "profile", "CPPFLAGS=")


def test_a_core_with_no_cycle_counter_is_profiled_with_systick(tmp_path):
    require_tools("cortex-m0plus")
    nnopt.build_c(floats().model(), tmp_path, 1, "cortex-m0plus", profile=True)

    def total(*flags):
        printed = make(tmp_path, "-B", "run", "PROGRAMS=profile", *flags)
        return int(re.search(r"total +(\d+)", printed)[1])

    assert total("CPPFLAGS=") == pytest.approx(total() * 16e6 / 1e9, rel=0.02)


@pytest.mark.parametrize("graph", [integers, with_libm])
def test_code_for_the_cortex_m0plus_has_only_armv6_m_instructions(tmp_path, graph):
    require_tools("cortex-m0plus")
    nnopt.build_c(graph().model(), tmp_path, 3, "cortex-m0plus", threads=2)
    listing = call("arm-none-eabi-objdump", "-d", "model.o", cwd=tmp_path)
    assert set(re.findall(r"\t\w{4} \w{4} *\t(\S+)", listing)) == {"bl"}  # No other has 32 bits.
    assert not re.search(r"\t(cbn?z|it[te]*)\t", listing)


def test_the_cortex_m0_faults_on_what_armv6_m_lacks(tmp_path):
    """So the runs above show that the code has no such instruction and no unaligned access."""
    require_tools("cortex-m0plus")
    nnopt.build_c(floats().model(), tmp_path, 1, "cortex-m0plus")
    unaligned = "static int x[2]; char *volatile p = (char *)x; (void)*(volatile int *)(p + 1);"
    for statement in (unaligned, '__asm__(".inst.w 0xfb00f000");'):  # The mul.w of Thumb-2.
        (tmp_path / "main.c").write_text(f"int main(void) {{ {statement} return 0; }}")
        assert "fault" in make(tmp_path, "-B", "run", fails=True)


M4, M33 = "-mcpu=cortex-m4 -mfloat-abi=", "-mcpu=cortex-m33 -mfloat-abi="


def firmware(folder, graph, target, flags):
    require_tools(target)
    nnopt.build_c(graph().model(), folder, 3, target)
    return f"TARGET_FLAGS={flags} --specs=picolibc.specs"


@pytest.mark.parametrize(
    ("graph", "target", "flags"),
    [
        (integers, "cortex-m33", M33 + "soft"),
        (floats, "cortex-m33", M33 + "softfp"),
        (floats, "cortex-m4", M4 + "hard"),
    ],
)
def test_an_object_suits_the_float_abis_that_it_can(tmp_path, graph, target, flags):
    other = firmware(tmp_path, graph, target, flags)
    assert make(tmp_path, "run") == make(tmp_path, "-B", "run", other)


@pytest.mark.parametrize(
    ("graph", "target", "flags", "problem"),
    [
        (floats, "cortex-m33", M33 + "soft", "needs the FPU"),
        (with_libm, "cortex-m33", M33 + "softfp", "calls libm with -mfloat-abi=hard"),
        (with_libm, "cortex-m4", M4 + "hard", "calls libm with floats in core registers"),
        (floats, "cortex-m55", M33 + "hard", "needs Helium"),
        (integers, "cortex-m55:soft", M4 + "soft", "needs Armv8.1-M"),
        (integers, "cortex-m4", "-mcpu=cortex-m3", "needs the DSP extension"),
        (integers, "cortex-m3", "-mcpu=cortex-m0plus", "needs Thumb-2"),
        (floats, "riscv32f", "-march=rv32imac -mabi=ilp32", "has the single-float ABI"),
        (integers, "riscv32", "-march=rv32im -mabi=ilp32", "needs the C extension"),
        (integers, "riscv32", "-march=rv32iac -mabi=ilp32", "needs the M extension"),
    ],
)
def test_the_header_refuses_firmware_that_would_fail(tmp_path, graph, target, flags, problem):
    command = ["make", "-s", firmware(tmp_path, graph, target, flags)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and f"model.o is for {target} and {problem}" in done.stderr
    call("cc", "-fsyntax-only", "main.c", cwd=tmp_path)  # As in a firmware's tests on the host.


@pytest.mark.parametrize("target", ["cortex-m33:fast", "cortex-m3:hard", "riscv32:soft"])
def test_an_unknown_float_abi_is_refused(target):
    with pytest.raises(nnopt.UsageError, match=":hard, :softfp or :soft"):
        nnopt.compile(floats().model(), target=target)
