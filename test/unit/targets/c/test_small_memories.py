"""`--memory`: the results, the budgets, and the guards that hold a build to them."""

import json
import re
import signal
from itertools import pairwise

import numpy as np
import pytest
from hard_cases import CASES
from large_layers import LAYERS
from onnx_graph import Graph, i64, lookup
from oracles import assert_same, run_onnxruntime
from toolchains import call, make, require_tools, run_c

import nnopt
from bench.small_memories import image, int8_mobilenet
from nnopt.dialects import index, loop, storage
from nnopt.machine import Memory
from nnopt.verification.loop_evaluation import evaluate_program

SMALL = "l1=2K,l2=64K"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def two_layers():
    g = Graph("two_layers")
    x = g.input("x", g.normal(1, 3, 16, 16))
    x = g.op("Conv", x, g.normal(24, 3, 3, 3) / 5, pads=[1] * 4, name="widen")
    g.output("narrow", "Conv", x, g.normal(20, 24, 3, 3) / 15, strides=[2, 2])
    return g


def tiled(g, passes="tile-memory{l1=2048}"):
    nnopt.optimize(module := nnopt.load(g.model()), passes)
    return module


def advice(model, memory, **options):
    with pytest.raises(nnopt.UnsupportedError, match="does not fit") as error:
        nnopt.compile(model, memory=memory, **options)
    return Memory.checked(str(error.value).rpartition("--memory ")[2]), str(error.value)


# Results


@pytest.mark.parametrize("name", LAYERS)
def test_tiles_stay_inside_their_buffers_and_survive_printing(name, tmp_path):
    g = LAYERS[name]()
    storage.save(tiled(g, "fold,fuse,tile-memory{l1=2048}"), tmp_path / "tiled.mlir")
    got = evaluate_program(nnopt.load(tmp_path / "tiled.mlir"), list(g.feeds.values()), {})
    assert_same(got, run_onnxruntime(g.model(), g.feeds), **CLOSE)


@pytest.mark.parametrize(
    ("name", "target", "level"),
    [
        pytest.param(name, target, level, marks=[] if is_quick else pytest.mark.slow)
        for number, name in enumerate(LAYERS)
        for target, level in [("riscv32", 3), ("riscv32", 0), ("cortex-m4", 3), ("cpu", 3)]
        for is_quick in [(target, level) == ("riscv32", 3) and number % 3 == 0]
    ],
)
def test_layers_under_the_guards(name, target, level):
    require_tools(target)
    g = LAYERS[name]()
    got = nnopt.compile(g.model(), level, target, memory=SMALL).run(g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_hard_cases_in_their_smallest_budget(name):
    require_tools("riscv32")
    case, g = CASES[name], CASES[name].graph()
    options = {"target": "riscv32", "shapes": {key: x.shape for key, x in g.feeds.items()}}
    least, _ = advice(g.model(), "l1=1,l2=1", **options)
    got = nnopt.compile(g.model(), memory=str(least), **options).run(g.feeds)
    assert_same(got, case.expected(), case.rtol, case.atol)


def test_a_kernel_that_was_scheduled_or_chained_is_tiled_too():
    g = two_layers()
    module = tiled(g, "fold,layout,winograd,fuse,chain,schedule,apply-schedules")
    got = nnopt.compile(module, memory="l1=4K,l2=1M").run(g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds), **CLOSE)


def test_a_bad_index_is_still_an_error():
    model = nnopt.compile(lookup().model(), memory=SMALL, shapes={"ids": (3,)})
    with pytest.raises(nnopt.InputError, match="'embed': index 10 is out of range"):
        model(i64([0, 10, 2]))


@pytest.mark.parametrize("integer_only", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_mobilenet_is_exact_within_its_budget_in_half_the_instructions(integer_only):
    require_tools("riscv32")
    module = int8_mobilenet(integer_only)
    model = nnopt.compile(module, target="riscv32", memory="l1=64K,l2=512K")
    inputs = {"input": model.inputs[0].quantize(image(seed=9))}
    expected = nnopt.evaluate(module, inputs)
    assert len(np.unique(expected["output"])) > 50
    assert_same(model.run(inputs), expected)
    used = nnopt.inspect(model)["memory"]
    assert used["l1_bytes"] <= 64 << 10 and used["l2_bytes"] <= 512 << 10
    plain = nnopt.compile(module, 0, "riscv32")
    assert 2 * model.measure(inputs).total_count <= plain.measure(inputs).total_count


# Budgets


@pytest.mark.parametrize("name", ["two_layers", "rows_longer_than_l1"])
def test_the_advised_budget_works_and_one_byte_less_does_not(tmp_path, name):
    require_tools("cpu")
    g = {**LAYERS, "two_layers": two_layers}[name]()
    least, _ = advice(g.model(), "l1=8,l2=8")
    for less in (Memory(least.l1 - 1, least.l2), Memory(least.l1, least.l2 - 1)):
        assert advice(g.model(), str(less))[0] == least
    built = nnopt.build_c(g.model(), tmp_path, memory=str(least), self_test=True)
    assert (built.l1_bytes, built.l2_bytes) == (least.l1, least.l2)
    assert f"the guards held, with {least.l1} bytes of L1" in make(tmp_path, "run")


def test_the_error_names_the_layer_for_each_memory():
    g = Graph("peak")
    x = g.op("Sigmoid", g.input("x", g.normal(1, 64)), name="small")
    x = g.op("Relu", g.op("MatMul", x, g.normal(64, 4000), name="wide"), name="peak")
    g.output("y", "ReduceMax", x)
    least, message = advice(g.model(), "l1=64K,l2=16K", opt_level=0)
    assert "layer 'peak' (relu)" in message and "L1" not in message
    assert least.l1 == 64 << 10 and 0 < least.l2 - 2 * 4 * 4000 < 512
    least, message = advice(g.model(), "l1=100,l2=1M", opt_level=0)
    assert re.search(rf"layer '\w+' \(\w+\) needs {least.l1} bytes of L1", message)
    assert least.l2 == 1 << 20


def test_a_sequence_of_layers_needs_only_its_largest_pair_of_tensors():
    g, widths = Graph("sequence"), [8, 280, 180, 180, 360, 90, 8]
    x = g.input("x", g.normal(1, 8))
    for before, after in pairwise(widths):
        x = g.op("MatMul", x, g.normal(before, after) / 16)
    g.outputs.append(x)
    model = nnopt.compile(g.model(), 0, memory=SMALL)
    assert nnopt.inspect(model)["peak_activation_bytes"] == 4 * (180 + 360)
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds), **CLOSE)


def test_a_schedule_cannot_break_the_budget(tmp_path):
    g = Graph("product")
    g.output("y", "MatMul", g.input("x", g.normal(8, 16)), g.normal(16, 8))
    exact = nnopt.build_c(g.model(), tmp_path, 1, memory=SMALL).l1_bytes
    nnopt.optimize(module := nnopt.load(g.model()), f"tile-memory{{l1={exact}}}")
    steps = 'set-schedule{kernel="y" steps="split(k, 8, half, part), chunk(half, m)"}'
    with pytest.raises(nnopt.UnsupportedError, match="does not fit"):
        nnopt.build_c(module, tmp_path, passes=steps)


@pytest.mark.parametrize(
    "given", ["64K", "l1=64K", "l1=0,l2=1M", "l1=1.5K,l2=1M", "l1=1K,l1=2K", "l1=1K,l2=4096M", 5]
)
def test_a_malformed_budget(given):
    with pytest.raises(nnopt.UsageError, match="64K"):
        nnopt.compile(two_layers().model(), memory=given)


def test_spellings_of_a_budget():
    spellings = ["L2=1m, L1=64KiB", "l1=65536,l2=1024kB", {"l1": 65536, "l2": "1M"}]
    assert {str(Memory.checked(x)) for x in spellings} == {"l1=64K,l2=1M"}


# Guards


def test_the_guards_catch_a_missing_wait():
    require_tools("riscv32")
    g = two_layers()
    module = tiled(g)
    wait = next(op for op in module.walk() if isinstance(op, loop.WaitOp))
    wait.parent.erase_op(wait)
    with pytest.raises(nnopt.ModelError, match=r"layer 0, .*widen.* never waited for"):
        nnopt.compile(module, 0, "riscv32").run(g.feeds)


@pytest.mark.parametrize("kind", [loop.FetchOp, loop.PutOp])
def test_the_guards_catch_a_tile_with_one_slot(kind):
    require_tools("riscv32")
    g = LAYERS["short_rows"]()
    module, expected = tiled(g), run_onnxruntime(g.model(), g.feeds)
    tile = next(op.tile for op in module.walk() if isinstance(op, kind))
    for op in (use.operation for use in tile.uses):
        op.map_indices(lambda x: 0 if (a := index.as_atom(x)) and a.kind == "mod" else x)
    if kind is loop.PutOp:  # Copies that end at once hide the fault.
        assert_same(nnopt.compile(module, 0).run(g.feeds), expected)
    got = nnopt.compile(module, 0, "riscv32").run(g.feeds)
    assert not np.allclose(got["y"], expected["y"], atol=1e-2)


@pytest.mark.parametrize("memory", ["L1", "ARENA"])
def test_the_guards_catch_a_memory_that_is_too_short(tmp_path, memory):
    require_tools("cpu")
    nnopt.build_c(two_layers().model(), tmp_path, memory=SMALL, self_test=True)
    header = tmp_path / "model.h"
    header.write_text(
        re.sub(rf"_{memory}_BYTES (\d+)", rf"_{memory}_BYTES (\1 - 8)", header.read_text())
    )
    assert "guard FAILED" in make(tmp_path, "run", "PROGRAMS=selftest", fails=True)


LOCKED = """
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include "model.h"

enum { PAGE = 4096, ROOM = 16 * PAGE };
static char *far, *low = (char *)-1, *high, *weights;
static size_t weight_bytes;

static void lock(int access) {
    mprotect(far, 3 * ROOM, access);
    mprotect(weights, weight_bytes, access & PROT_READ);
}

void model_copy_start(int channel, void *to, const void *from, size_t bytes, size_t rows,
                      size_t to_stride, size_t from_stride) {
    char *source = (char *)from;
    lock(PROT_READ | PROT_WRITE);
    for (size_t i = 0; i < rows; i++)
        memcpy((char *)to + i * to_stride, source + i * from_stride, bytes);
    if (source < far - 2 * ROOM || source > far + 3 * ROOM) {
        low = source < low ? source : low;
        high = source + bytes > high ? source + bytes : high;
    }
    model_copy_wait(channel);
}

void model_copy_wait(int channel) { (void)channel, lock(PROT_NONE); }

int main(int argc, char **argv) {
    char *memory = mmap(0, 5 * ROOM, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* L1 ends at a locked page. Of the arena, only what precedes the activations is open. */
    char *l1 = memory + 2 * PAGE - MODEL_L1_BYTES;
    char *arena = (far = memory + 2 * ROOM) - (MODEL_ARENA_BYTES - ACTIVATIONS);
    float *x = (float *)(far + ROOM), *y = (float *)(far + 2 * ROOM);
    mprotect(memory + PAGE, PAGE, PROT_READ | PROT_WRITE);
    mprotect(far - PAGE, PAGE, PROT_READ | PROT_WRITE);
    lock(PROT_READ | PROT_WRITE);
    if (!fread(x, MODEL_INPUT_X_BYTES, 1, fopen("x", "rb")) || model_run(arena, l1, x, y)) return 1;

    /* That run has shown where the weights lie. */
    weights = low + -(uintptr_t)low % PAGE;
    weight_bytes = (size_t)(high - weights) / PAGE * PAGE;
    lock(PROT_READ | PROT_WRITE);
    memset(y, 0, MODEL_OUTPUT_NARROW_BYTES);
    lock(PROT_NONE);
    if (argc > 1) return (void)argv, *(volatile char *)weights;
    if (weight_bytes < 3 * PAGE || model_run(arena, l1, x, y)) return 1;
    lock(PROT_READ);
    for (int i = 0; i < MODEL_OUTPUT_NARROW_COUNT; i++) printf("%.9g\\n", y[i]);
    return 0;
}
"""


def test_the_machine_code_of_kernels_touches_only_l1(tmp_path):
    require_tools("cpu")
    g = two_layers()
    nnopt.build_c(g.model(), tmp_path, memory=SMALL)
    activations = nnopt.inspect(g.model(), memory=SMALL)["peak_activation_bytes"]
    g.feeds["x"].tofile(tmp_path / "x")
    printed = run_c(tmp_path, f"#define ACTIVATIONS {activations}{LOCKED}", "model.o")
    expected = run_onnxruntime(g.model(), g.feeds)["narrow"]
    np.testing.assert_allclose(np.float32(printed.split()), expected.ravel(), **CLOSE)
    call("./test", "peek", cwd=tmp_path, status=-signal.SIGSEGV)


# Commands


@pytest.mark.parametrize("target", ["cpu", "riscv32", "cortex-m4"])
def test_build_writes_programs_that_run(cli, tmp_path, target):
    require_tools(target)
    path, folder = two_layers().save(tmp_path / "net.onnx"), tmp_path / "net"
    options = "--target", target, "--memory", SMALL, "--profile", "--self-test"
    assert "L1: " in cli("build", path, "--format", "c", "-o", folder, *options).out
    printed = make(folder, "run")
    assert all(text in printed for text in ("narrow:", "ops/count", "passed", "the guards held"))


def test_a_build_that_does_not_fit_writes_nothing(cli, tmp_path):
    path, folder = two_layers().save(tmp_path / "net.onnx"), tmp_path / "net"
    options = "--format", "c", "-o", folder, "--memory"
    assert "smallest budget" in cli("build", path, *options, "l1=2K,l2=1K", status=1).err
    assert "l1=64K" in cli("build", path, *options, "64K", status=2).err
    assert "not for cuda" in cli("build", path, *options, SMALL, "--target", "cuda", status=2).err
    assert not folder.exists()


def test_the_reports_take_a_budget(cli, tmp_path):
    require_tools("riscv32")
    path = two_layers().save(tmp_path / "net.onnx")
    options = path, "--target", "riscv32", "--memory", SMALL
    assert "ok" in cli("verify", *options).out
    assert "instructions" in cli("profile", *options).out
    assert re.search(r"L1 +[\d,]+ of 2,048 bytes", cli("inspect", *options).out)
    report = json.loads(cli("inspect", *options, "--json").out)
    assert all(x["tiles"]["loops"] and x["tiles"]["l1_bytes"] <= 2048 for x in report["kernels"])


def test_an_artifact_keeps_its_budget_until_another_is_given(cli, tmp_path):
    g, saved = two_layers(), tmp_path / "net.nnx"
    nnopt.compile(g.model(), memory=SMALL).save(saved)
    for options, budget in [((), 2048), (("--memory", "l1=8K,l2=64K"), 8192)]:
        assert (
            json.loads(cli("inspect", saved, "--json", *options).out)["memory"]["l1_budget"]
            == budget
        )
    cli("build", saved, "--format", "c", "-o", tmp_path / "net")
    assert "NET_L1_BYTES" in (tmp_path / "net" / "net.h").read_text()
