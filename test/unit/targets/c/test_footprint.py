"""The shared arena, and the flash and RAM that `build` reports, against the linker and QEMU."""

import re
from dataclasses import replace

import numpy as np
import pytest
from int8_layers import check, dense
from onnx_graph import Graph as OnnxGraph
from oracles import run_onnxruntime
from tflite_models import Graph, Op, compiled, fixed, given, litert, model_of, options, packed
from tflite_models import result as result_of
from toolchains import call, make, require_tools, run_c

import nnopt
from nnopt.cli.main import main
from nnopt.targets.target import find_target

SAME = 0
SIDE, CHANNELS = 17, 12
IMAGE_BYTES = SIDE * SIDE * CHANNELS


def separable_blocks():
    """Every tensor but the last two has the input's size."""
    rng = np.random.default_rng(0)
    x = given(rng.integers(-128, 128, (1, SIDE, SIDE, CHANNELS), np.int8), 0.5, -3)
    ops = []
    for window, stride in [(3, 1), (1, 1), (5, 1), (1, 1), (3, 2), (1, 1)]:
        steps = {"padding": SAME, "strideH": stride, "strideW": stride}
        shape = (CHANNELS, 1, 1, CHANNELS) if window == 1 else (1, window, window, CHANNELS)
        scales = rng.uniform(0.002, 0.004, CHANNELS)
        w = fixed(rng.integers(-127, 128, shape, np.int8), scales, axis=0 if window == 1 else 3)
        bias = fixed(rng.integers(-900, 900, CHANNELS, np.int32), 0.5 * scales)
        y = result_of(np.int8, 0.5, 5)
        if window == 1:
            ops.append(Op("CONV_2D", [x, w, bias], [y], options("Conv2D", **steps)))
        else:
            kind = options("DepthwiseConv2D", depthMultiplier=1, **steps)
            ops.append(Op("DEPTHWISE_CONV_2D", [x, w, bias], [y], kind))
        x = y
    graph = Graph(ops)
    return packed(model_of(graph)), graph.feeds


@pytest.fixture
def blocks(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(separable_blocks()[0])
    return path


def test_layers_that_overlap_their_operands_match_litert(blocks, tmp_path):
    require_tools("cortex-m4")
    built = nnopt.build_c(blocks, tmp_path / "c", target="cortex-m4")
    assert built.shared_arena_bytes < 1.6 * IMAGE_BYTES
    data, feeds = separable_blocks()
    np.testing.assert_array_equal(compiled(data, feeds, target="cortex-m4"), litert(data, feeds))


PAINTED = """
#include <stdio.h>
#include "model.h"

#define PAINT 0xC5A5C5A5u

static unsigned char arena[MODEL_SHARED_ARENA_BYTES];

int main(void) {
    volatile uint32_t *top, *word;
    void *input = model_arena_input(arena, 0), *output = model_arena_output(arena, 0);
#ifdef __riscv
    __asm__ volatile("mv %0, sp" : "=r"(top));
#else
    __asm__ volatile("mov %0, sp" : "=r"(top));
#endif
    for (word = top - 1024; word < top; word++) *word = PAINT;
    if (model_run(arena, input, output)) return 1;
    for (word = top - 1024; *word == PAINT;) word++;
    printf("%d\\n", (int)(top - word) * 4);
    return 0;
}
"""


@pytest.mark.parametrize(
    ("target", "threads"), [("cortex-m4", 1), ("riscv32", 1), ("cortex-m3", 2)]
)
def test_the_footprint_is_what_a_program_takes(blocks, tmp_path, target, threads):
    require_tools(target)
    folder = tmp_path / "c"
    footprint = nnopt.build_c(blocks, folder, target=target, threads=threads).footprint
    toolchain = find_target(target).toolchain
    tools = toolchain.compiler.command[0].removesuffix("gcc")

    def sizes(name):
        return map(int, call(f"{tools}size", name, cwd=folder).splitlines()[1].split()[:3])

    text, data, bss = sizes("model.o")
    assert (footprint.flash_bytes, footprint.variables) == (text + data, data + bss)
    assert set(footprint.routines) == set(call(f"{tools}nm", "-uj", "model.o", cwd=folder).split())
    flags = "-nostartfiles", "-Wl,-e,model_run", *toolchain.link_flags
    call(*toolchain.compiler.command, "model.o", *flags, "-o", "alone", cwd=folder)
    # The linker merges the unwinding index, shortens calls, and adds the routines.
    assert sum([*sizes("alone")][:2]) == pytest.approx(footprint.flash_bytes, abs=400)

    (folder / "main.c").write_text(PAINTED)
    touched = int(make(folder, "run").split()[-1])
    assert touched <= footprint.stack <= touched + 32  # The lowest slots of a frame may be idle.


def test_build_prints_sums_that_add_up(cli, blocks):
    outcome = cli("build", blocks, "--target", "cortex-m4", "--format", "c", "-o", "c")
    printed = outcome.out.replace(",", "")
    sums = re.findall(r"^ *(flash:|RAM:|or) +(\d+) bytes = (.*)", printed, re.MULTILINE)
    assert [label for label, *_ in sums] == ["flash:", "RAM:", "or"]
    for _, total, terms in sums:
        assert int(total) == sum(map(int, re.findall(r"(\d+) [a-z]", terms)))
    assert f"{IMAGE_BYTES} inputs" in printed and " stack" in printed


def test_a_tflite_model_is_not_timed_under_qemu(blocks, capsys):
    require_tools("cortex-m4")
    assert main(["bench", str(blocks), "--target", "cortex-m4"]) != 0
    assert "runs under QEMU" in capsys.readouterr().err


def test_layers_that_share_weights_hold_them_once(tmp_path):
    rng = np.random.default_rng(0)
    first = dense(rng, 1, 128, 128)
    layers = [first]
    for _ in range(3):
        operands = [layers[-1].outputs[0], first.inputs[1]]
        layers.append(replace(first, inputs=operands, outputs=[result_of(np.int8, 40.0, 1)]))
    check(layers, "cortex-m4")
    (path := tmp_path / "model.tflite").write_bytes(packed(model_of(Graph(layers))))
    footprint = nnopt.build_c(path, tmp_path / "library", target="cortex-m4").footprint
    assert footprint.flash_bytes < 2 * 128 * 128


def test_a_large_image_needs_no_large_padding_in_flash(tmp_path):
    g = OnnxGraph()
    x = g.input("x", g.normal(1, 16, 40, 40))
    x = g.op("Conv", x, g.normal(16, 16, 1, 1))
    g.output("y", "Conv", x, g.normal(16, 1, 3, 3), pads=[1] * 4, group=16)
    assert nnopt.build_c(g.model(), tmp_path, target="cortex-m4f").footprint.padding <= 1024


BOTH_WAYS = """
#include <stdio.h>
#include <string.h>
#include "model.h"

static unsigned char memory[MODEL_SHARED_ARENA_BYTES + 128];
static float a[MODEL_INPUT_A_COUNT], b[MODEL_INPUT_B_COUNT], kept[MODEL_INPUT_A_COUNT];
static float y[MODEL_OUTPUT_Y_COUNT], z[MODEL_OUTPUT_Z_COUNT];

static int spilled(size_t start, size_t size) {
    for (size_t i = 0; i < sizeof memory; i++)
        if ((i < start || i >= start + size) && memory[i] != 0xA5) return 1;
    return 0;
}

int main(void) {
    FILE *file = fopen("inputs", "rb");
    if (!fread(a, sizeof a, 1, file) || !fread(b, sizeof b, 1, file)) return 1;
    memcpy(kept, a, sizeof a);
    for (size_t start = 0; start < 65; start++) {
        unsigned char *arena = memory + start;
        float *in_a = model_arena_input_a(arena), *in_b = model_arena_input_b(arena);
        float *in_y = model_arena_output_y(arena), *in_z = model_arena_output_z(arena);
        memset(memory, 0xA5, sizeof memory);
        if (model_run(arena, a, b, z, y) || spilled(start, MODEL_ARENA_BYTES)) return 2;
        if (memcmp(kept, a, sizeof a)) return 3;
        memcpy(in_a, a, sizeof a), memcpy(in_b, b, sizeof b);
        if (model_run(arena, in_a, in_b, in_z, in_y)) return 4;
        if (spilled(start, MODEL_SHARED_ARENA_BYTES)) return 5;
        if (memcmp(in_y, y, sizeof y) || memcmp(in_z, z, sizeof z)) return 6;
        if (model_arena_input(arena, 1) != in_b || model_arena_output(arena, 2)) return 7;
    }
    for (size_t i = 0; i < MODEL_OUTPUT_Y_COUNT; i++) printf("%.9g\\n", y[i]);
    return 0;
}
"""


def test_the_tensors_may_lie_in_the_arena_or_apart(tmp_path):
    """One input is read last, and one output is written first."""
    require_tools("cpu")
    g = OnnxGraph()
    a, b = g.input("a", g.normal(8, 64)), g.input("b", g.normal(8, 16))
    z = g.output("z", "MatMul", a, g.normal(64, 32))
    hidden = g.op("MatMul", g.op("MatMul", z, g.normal(32, 48)), g.normal(48, 48))
    g.output("y", "Add", g.op("MatMul", hidden, g.normal(48, 16)), b)
    built = nnopt.build_c(g.model(), tmp_path, threads=2)
    assert built.shared_arena_bytes < built.arena_bytes + 4 * 8 * (64 + 16 + 32)
    assert built.footprint is None
    (tmp_path / "inputs").write_bytes(g.feeds["a"].tobytes() + g.feeds["b"].tobytes())
    printed = run_c(tmp_path, BOTH_WAYS, "model.o").replace("\n", " ")
    expected = run_onnxruntime(g.model(), g.feeds)["y"].ravel()
    np.testing.assert_allclose(
        np.array(printed.split(), np.float32), expected, rtol=1e-3, atol=0.01
    )
