"""Random ops with no seed never repeat. Those with one repeat in every process."""

import os
import pickle

import numpy as np
import pytest
from gpu_target import gpu_target
from onnx_graph import Graph, f32
from oracles import run_onnxruntime
from toolchains import make, require_tools, run_c

import nnopt
from nnopt.exporters.onnx import export_model

FEEDS = {"x": f32([0] * 8)}


@pytest.fixture(scope="module")
def noise():
    g = Graph()
    x = g.input("x", FEEDS["x"])
    g.output("fresh", "Add", x, g.op("RandomUniformLike", x))
    g.output("seeded", "Add", x, g.op("RandomUniformLike", x, seed=0.0))
    return g.model()


def assert_only_seeded_repeat(results):
    assert len({x["fresh"].tobytes() for x in results}) == len(results)
    assert len({x["seeded"].tobytes() for x in results}) == 1


def in_a_child(model):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(dict(model.run(FEEDS))))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading, "rb") as pipe:
        return pickle.load(pipe)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_every_way_to_get_a_model(noise, tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "1G")
    model = nnopt.compile(noise)
    model.save(tmp_path / "m.nnx")
    nnopt.save(nnopt.load(noise), tmp_path / "m.mlir")
    ways = [
        lambda: in_a_child(model),
        lambda: nnopt.compile(noise).run(FEEDS),
        lambda: nnopt.compile(tmp_path / "m.mlir", 0).run(FEEDS),
        lambda: nnopt.load_compiled(tmp_path / "m.nnx").run(FEEDS),
        lambda: pickle.loads(pickle.dumps(model)).run(FEEDS),
        lambda: nnopt.evaluate(noise, FEEDS),
    ]
    assert_only_seeded_repeat([way() for way in ways * 2])


def test_on_a_gpu(noise):
    results = [nnopt.compile(noise, target=gpu_target()).run(FEEDS) for _ in range(2)]
    assert_only_seeded_repeat([*results, nnopt.evaluate(noise, FEEDS)])


def test_on_a_board(noise):
    require_tools("riscv32")
    results = [nnopt.compile(noise, target="riscv32").run(FEEDS) for _ in range(2)]
    assert_only_seeded_repeat([*results, nnopt.evaluate(noise, FEEDS)])


def test_an_exported_model_keeps_its_seed(noise):
    exported = export_model(nnopt.load(noise))
    assert_only_seeded_repeat([nnopt.evaluate(exported, FEEDS) for _ in range(2)])
    first, second = (run_onnxruntime(exported, FEEDS)["seeded"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_verification_draws_the_same_numbers_on_both_sides(noise):
    assert nnopt.verify(noise)["ok"]
    assert nnopt.verify(noise, against="onnxruntime")["ok"]


PROGRAM = """
#include <stdio.h>
#include "net.h"
static unsigned char arena[NET_ARENA_BYTES];
static float x[8], fresh[8], seeded[8];
int main(void) {
    for (net_seed = 0; net_seed < 2; net_seed++) {
        net_run(arena, x, fresh, seeded);
        printf("%a,%a %a ", fresh[0], fresh[1], seeded[0]);
    }
}
"""


def test_a_c_library_asks_the_system_unless_it_is_given_a_seed(noise, tmp_path):
    require_tools("cpu")
    nnopt.build_c(noise, tmp_path, name="net", self_test=True)
    first, second = (run_c(tmp_path, PROGRAM, "net.o").split() for _ in range(2))
    assert first[0] != second[0] and first[1:] == second[1:]


@pytest.mark.parametrize("target", ["cpu", "riscv32"])
def test_the_self_test_passes(noise, tmp_path, target):
    require_tools(target)
    nnopt.build_c(noise, tmp_path, target=target, self_test=True)
    assert "passed" in make(tmp_path, "run")
