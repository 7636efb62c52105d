"""int8 convolutions and dense layers on cores without vectors, under QEMU and against LiteRT."""

import itertools

import numpy as np
import pytest
from int8_layers import VALID, check, conv, dense, depthwise
from onnx_graph import Graph as OnnxGraph
from tflite_models import Graph, litert, model_of, packed
from toolchains import call, require_tools

import nnopt
from nnopt.cli.main import main
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.microkernels import Form, Microkernel
from nnopt.sources import Serialized
from nnopt.targets.boards.target import BOARDS
from nnopt.verification.loop_evaluation import evaluate_program


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus"])
def test_convolutions(target):
    rng = np.random.default_rng(0)
    layers = [
        conv(rng, (1, 5, 7, 16), 40, (1, 1)),
        conv(rng, (2, 5, 4, 8), 7, (3, 3)),
        conv(rng, (1, 9, 8, 3), 8, (3, 3), stride=2),
        conv(rng, (1, 12, 6, 1), 6, (10, 4), stride=2),
        conv(rng, (1, 7, 7, 13), 5, (3, 3), dilation=2, least=-128),
        conv(rng, (1, 4, 4, 12), 16, (2, 3), padding=VALID, groups=2),
        conv(rng, (1, 2, 2, 96), 3, (3, 3)),
        conv(rng, (1, 3, 3, 4), 9, (3, 3), padding=VALID),
        conv(rng, (2, 4, 5, 9), 1, (3, 3)),
    ]
    check(layers, target)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m7", "cortex-m33"])
def test_dense_layers(target):
    rng = np.random.default_rng(1)
    sizes = [(1, 128, 128), (1, 257, 11), (1, 4, 1), (2, 36, 9), (5, 1, 4), (4, 1200, 2)]
    check([*(dense(rng, *size) for size in sizes), dense(rng, 1, 64, 12, least=-128)], target)


AT_ODD_ADDRESSES = """
#include <stdio.h>
#include <string.h>
#include "net.h"
static const signed char given[] = {%s};
static _Alignas(8) signed char memory[1 << 16];
int main(void) {
    signed char *next = memory + 1;
    const signed char *source = given;
    const void *inputs[NET_INPUTS];
    void *outputs[NET_OUTPUTS];
    for (int i = 0; i < NET_INPUTS; i++) {
        size_t bytes = net_input(i)->bytes;
        inputs[i] = memcpy(next, source, bytes), source += bytes, next += (bytes + 3) & ~3u;
    }
    for (int i = 0; i < NET_OUTPUTS; i++)
        outputs[i] = next, next += (net_output(i)->bytes + 3) & ~3u;
    if (net_run_observed(next, inputs, outputs, NULL)) return 1;
    for (int i = 0; i < NET_OUTPUTS; i++)
        for (size_t n = 0; n < net_output(i)->bytes; n++)
            printf("%%d ", ((signed char *)outputs[i])[n]);
    return 0;
}
"""


@pytest.mark.parametrize("target", ["cortex-m7", "cortex-m55"])
def test_tensors_and_the_arena_may_lie_at_odd_addresses(tmp_path, target):
    """`ldm`, `ldrd` and Helium's loads of words would fault there."""
    require_tools(target)
    rng = np.random.default_rng(7)
    layers = [winograd_layers(rng)[0], conv(rng, (1, 3, 3, 16), 8, (1, 1)), dense(rng, 1, 64, 8)]
    layers.append(depthwise(rng, (1, 4, 4, 8), (3, 3)))
    graph = Graph(layers, [op.outputs[0] for op in layers])
    data, tools = packed(model_of(graph)), BOARDS[target].toolchain
    nnopt.build_c(Serialized(data), tmp_path, target=target, name="net")
    given = ",".join(str(n) for x in graph.feeds for n in x.flat)
    (tmp_path / "odd.c").write_text(AT_ODD_ADDRESSES % given)
    call(*tools.compiler.command, "odd.c", "net.o", *tools.link_flags, "-o", "odd", cwd=tmp_path)
    printed = call(*tools.emulator.command, "odd", cwd=tmp_path)
    assert [*map(int, printed.split())] == [n for x in litert(data, graph.feeds) for n in x.flat]


def scheduled(layers):
    module = nnopt.load(Serialized(packed(model_of(Graph(layers)))))
    nnopt.optimize(module, "layout,fuse,schedule", target="cortex-m4")
    return str(module)


def winograd_layers(rng):
    return [
        conv(rng, (1, 20, 20, 8), 8, (3, 3), least=-128),
        conv(rng, (2, 31, 25, 12), 10, (3, 3), padding=VALID),
    ]


def test_winograd_is_exact():
    layers = winograd_layers(np.random.default_rng(3))
    x, w, _ = layers[0].inputs
    x.data[0, :8], w.data[:2] = -128, np.int8([-128, 127]).reshape(2, 1, 1, 1)
    assert "winograd(" in scheduled(layers[:1]) and "winograd(" in scheduled(layers[1:])
    check(layers, "cortex-m4")


@pytest.mark.parametrize(
    ("image", "filters", "settings"),
    [
        ((1, 16, 16, 32), 32, {}),  # The transformed weights would be larger than the image.
        ((1, 40, 40, 8), 8, {"stride": 2}),
        ((1, 20, 20, 8), 8, {"dilation": 2}),
        ((1, 24, 24, 8), 9, {}),
    ],
)
def test_winograd_is_not_for_every_3x3_window(image, filters, settings):
    text = scheduled([conv(np.random.default_rng(4), image, filters, (3, 3), **settings)])
    assert "microkernel(" in text and "winograd(" not in text


def test_any_processor_runs_the_loops_that_were_scheduled_for_smlad(tmp_path):
    rng = np.random.default_rng(5)
    layers = [winograd_layers(rng)[0], conv(rng, (1, 4, 4, 8), 5, (3, 3)), dense(rng, 1, 40, 9)]
    layers.append(conv(rng, (1, 4, 4, 4), 3, (1, 1), least=-128))
    layers[-1].inputs[1].data[0] = -128
    graph = Graph(layers, [op.outputs[0] for op in layers])
    (tmp_path / "layers.tflite").write_bytes(data := packed(model_of(graph)))
    stored = str(tmp_path / "layers.mlir")
    arguments = ["--target", "cortex-m4", "-O3", "--emit", "loop", "-o", stored]
    assert main([str(tmp_path / "layers.tflite"), *arguments]) == 0
    model = nnopt.compile(stored)
    got = model.run({x.name: a for x, a in zip(model.inputs, graph.feeds, strict=True)})
    interpreted = evaluate_program(nnopt.load(stored), graph.feeds, {})
    for results in (got, interpreted):
        np.testing.assert_equal([*results.values()], litert(data, graph.feeds))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)

    def some(*limits):
        return tuple(int(rng.integers(1, limit + 1)) for limit in limits)

    def channels(limit):
        return some(limit)[0] * int(rng.choice([1, 4]))

    layers = [
        conv(rng, (*some(2, 9, 9), channels(9)), *some(40), some(4, 4), *some(3, 2)) for _ in "abcd"
    ]
    layers += [dense(rng, *some(rows), channels(200), *some(120)) for rows in (1, 1, 9)]
    check(layers, ["cortex-m4", "cortex-m4", "riscv32", "cortex-m3"][seed % 4])


@pytest.mark.parametrize("form", [Form.PLAIN, Form.SCALED])
def test_every_tile_that_fits(form):
    require_tools("cortex-m4")
    g, rng, schedules, expected = OnnxGraph("tiles"), np.random.default_rng(6), {}, {}
    primitive = "scaled_microkernel" if form == Form.SCALED else "microkernel"
    for rows, columns in itertools.product(range(1, 12), repeat=2):
        if Microkernel(rows, columns, 1, I16 if rows > 1 else I8, form).fits:
            name, depth = f"y{rows}x{columns}", 4 * int(rng.integers(1, 40))
            x = rng.integers(-128, 128, (rows + 2, depth), np.int8)
            w = rng.integers(-127, 128, (depth, 3 * columns + 1), np.int8)
            bias = rng.integers(-(2**30), 2**30, w.shape[1], np.int32)
            g.output(name, "Add", g.op("MatMulInteger", g.input(f"{name}_x", x), w), bias)
            tiles = f"split(m, {rows}, tile, row), reorder(n, row)"
            schedules[name] = f"{tiles}, {primitive}(n, row, {columns}, 2)"
            expected[name] = x.astype(np.int32) @ w.astype(np.int32) + bias
    got = nnopt.compile(g.model(), target="cortex-m4", schedules=schedules).run(g.feeds)
    np.testing.assert_equal(dict(got), expected)


@pytest.mark.parametrize("depth", [512, 520])
def test_sums_are_scaled_only_if_they_then_fit(depth):
    require_tools("cortex-m4")
    g = OnnxGraph("scaled")
    x, w = np.full((1, depth), -128, np.int8), np.repeat(np.int8([[127, -127]]), depth, 0)
    g.output("y", "Add", g.op("MatMulInteger", g.input("x", x), w), np.int32([5, -5]))
    got = nnopt.compile(g.model(), target="cortex-m4").run(g.feeds)
    assert got["y"].tolist() == [[5 - 128 * 127 * depth, 128 * 127 * depth - 5]]


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_sums_of_unsigned_bytes(rows):
    require_tools("cortex-m4")
    g = OnnxGraph("extremes")
    x = np.repeat(np.uint8([255, 0, 128, 127, 1, 254, 200][:rows])[:, None], 600, 1)
    w = np.repeat(np.int8([[-127, 127, -1, 50, -50, 0]]), 600, 0)
    g.output("y", "MatMulInteger", g.input("x", x), w)
    got = nnopt.compile(g.model(), target="cortex-m4").run(g.feeds)
    np.testing.assert_array_equal(got["y"], x.astype(np.int32) @ w.astype(np.int32))


def test_a_convolution_takes_about_one_instruction_for_each_product():
    require_tools("cortex-m4")
    graph = Graph([conv(np.random.default_rng(2), (1, 6, 6, 32), 32, (3, 3))])
    model = nnopt.compile(Serialized(packed(model_of(graph))), target="cortex-m4")
    count = model.measure({model.inputs[0].name: graph.feeds[0]}).total_count
    assert count < 6 * 6 * 32 * 32 * 9
