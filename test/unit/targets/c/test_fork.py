"""Parallel loops on a board with several cores, through the fork hook."""

import pickle
import re

import numpy as np
import pytest
from large_layers import LAYERS
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime
from toolchains import make, require_tools

import nnopt

# It stands between the model and `harts.c`, and adds up the instructions of each hart's tasks.
METER = r"""
#include <stdio.h>
#define model_fork fork_on_harts
#include "harts.c"
#undef model_fork
#define READ(name) \
    ({ unsigned x; __asm__ volatile(".option arch, +zicsr\ncsrr %0, " name : "=r"(x)); x; })

static unsigned work[HARTS];
static void (*metered)(void *, int);

static void meter(void *argument, int thread) {
    unsigned before = READ("instret");
    metered(argument, thread);
    work[READ("mhartid")] += READ("instret") - before;
}

void model_fork(int threads, void (*task)(void *, int), void *argument) {
    metered = task;
    fork_on_harts(threads, meter, argument);
}

__attribute__((destructor)) static void report(void) {
    for (int hart = 0; hart < HARTS; hart++) printf("hart %d: %u\n", hart, work[hart]);
}
"""

# It forks more cores than it is asked for, as a cluster of a fixed size does, and the last first.
BACKWARDS = r"""
#include <stdio.h>
#include "model.h"

void model_fork(int threads, void (*task)(void *, int), void *argument) {
    printf("fork %d\n", threads);
    for (int core = 8; core-- > 0;) task(argument, core);
}

__attribute__((constructor)) static void limit(void) { model_limit_threads(3); }
"""


def convolution():
    g = Graph("convolution")
    x = g.input("x", g.integers(-128, 127, np.int8, 1, 5, 12, 11))
    g.output("y", "ConvInteger", x, g.integers(-127, 127, np.int8, 12, 5, 3, 3), pads=[1] * 4)
    return g


def attention():
    """Each thread needs scratch memory of its own."""
    g = Graph("attention")
    q, k, v = (g.input(name, g.normal(6, 12, 12)) for name in "qkv")
    g.output("y", "MatMul", g.op("Softmax", g.op("MatMul", q, k), axis=-1), v)
    return g


def build(folder, g, target="riscv32", **options):
    require_tools(target)
    return nnopt.build_c(g.model(), folder, 3, target, self_test=True, inputs=g.feeds, **options)


def with_hook(folder, source):
    (folder / "hook.c").write_text(source)
    flags = re.search(r"(?m)^LINK_FLAGS = .*", (folder / "Makefile").read_text())[0]
    flags = flags.replace(" harts.c", "").replace(" = ", "=hook.c ")
    return make(folder, "run", "PROGRAMS=selftest", "CFLAGS=-O1", flags)


@pytest.mark.parametrize(
    ("target", "threads"), [("riscv32", 3), ("riscv32f", 20), ("cortex-m4", 2)]
)
def test_results_are_those_of_one_thread(target, threads):
    require_tools(target)
    for g in (convolution(), attention()):
        model = nnopt.compile(g.model(), target=target, threads=threads)
        assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * bool(n % 7)) for n, x in enumerate(LAYERS)]
)
def test_the_threads_share_each_tile(name, monkeypatch):
    require_tools("riscv32f")
    monkeypatch.setattr("nnopt.lowering.schedules.plan.BOARD_PARALLEL_TICKS", 0)
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "0")
    g = LAYERS[name]()
    model = nnopt.compile(g.model(), target="riscv32f", threads=3, memory="l1=4K,l2=64K")
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("memory", [None, "l1=6K,l2=64K"])
def test_every_hart_does_its_part(tmp_path, memory):
    build(tmp_path, g := convolution(), threads=4, memory=memory)
    printed = with_hook(tmp_path, METER)
    assert "self-test passed" in printed
    work = [int(count) for count in re.findall(r"hart \d: (\d+)", printed)]
    alone = nnopt.compile(g.model(), target="riscv32").measure(g.feeds).total_count
    assert len(work) == 4 and all(alone / 8 < count < alone / 2.5 for count in work)


def test_the_profile_gives_the_longest_path(tmp_path):
    build(tmp_path, convolution(), threads=4, profile=True)
    printed = make(tmp_path, "run", "PROGRAMS=profile")
    total, path = map(int, re.findall(r"(?m)^(?:total|longest path on 4 harts) +(\d+)", printed))
    assert total / 4 < path < total / 2.5


def test_harts_that_run_at_once_keep_to_their_own_scratch(tmp_path):
    several = build(tmp_path, attention(), "riscv32f", threads=4)
    assert several.arena_bytes > build(tmp_path / "one", attention(), "riscv32f").arena_bytes
    makefile = tmp_path / "Makefile"
    makefile.write_text(makefile.read_text().replace("-icount shift=0", "-accel tcg,thread=multi"))
    assert "self-test passed" in make(tmp_path, "run", "PROGRAMS=selftest")
    assert not re.search(rb"\.tbss|\.tdata|pthread|__atomic", (tmp_path / "model.o").read_bytes())


def test_a_hook_may_run_the_shares_in_any_order(tmp_path):
    build(tmp_path, convolution(), "cortex-m0plus", threads=4)
    printed = with_hook(tmp_path, BACKWARDS)
    assert "self-test passed" in printed and set(re.findall(r"fork (\d+)", printed)) == {"3"}


def test_a_board_has_one_thread_and_no_hook_by_default(tmp_path):
    assert "harts.c" in build(tmp_path, convolution(), threads=2).files
    build(tmp_path, convolution())
    assert not (tmp_path / "harts.c").exists()
    assert all(b"fork" not in (tmp_path / name).read_bytes() for name in ("model.o", "model.h"))


def test_a_stored_model_keeps_more_threads_than_this_machine_has(tmp_path, monkeypatch):
    require_tools("riscv32")
    monkeypatch.setattr("nnopt.options.usable_cores", lambda: 1)
    g = convolution()
    model = nnopt.compile(g.model(), target="riscv32", threads=5)
    model.save(tmp_path / "net.nnx")
    for stored in (nnopt.load_compiled(tmp_path / "net.nnx"), pickle.loads(pickle.dumps(model))):
        assert nnopt.profile(stored, g.feeds)["threads"] == 5
