"""Integer convolutions and matrix products are exact with every family of dot instructions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from dot_emulation import compiled_as
from ir_text import numpy_conv, one_kernel, optimized, tensor, traced

import nnopt
from nnopt.compilation.codegen import make_text
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build, constant
from nnopt.dialects.nn.decompositions.integer_products import integer_conv, integer_matmul
from nnopt.dialects.stages import Stage
from nnopt.lowering.manifest import lowered_weights
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import AVX2, AVX512, NAMED_CPUS, NEON, SSE, dot_family

MACHINES = {
    "host": None,
    "avx512-vnni": replace(AVX512, dot="vnni", threads=2),
    "sse": SSE,
    "avx2, tiny caches": replace(AVX2, l1_bytes=256, l2_bytes=1024, threads=3),
    "avx-vnni": replace(AVX2, dot="vnni"),
    "avx512": AVX512,
    "neon": NEON,
    "neon-dotprod": replace(NEON, dot="sdot"),
    "scalar": replace(NEON, vector_bytes=4, vector_registers=10, dot=""),
}
"""The host runs its own instructions, and those of the others are emulated."""


@pytest.fixture(params=MACHINES)
def compiled(request):
    machine = MACHINES[request.param]
    return lambda function, *inputs: compiled_as(traced(function, *inputs), machine)


def codes(dtype, *shape, limit=None):
    """Mostly the ends of the type's range, where a saturating instruction would show."""
    rng, info = np.random.default_rng([len(shape), *shape]), np.iinfo(dtype)
    low, high = (info.min, info.max) if limit is None else (-limit, limit)
    return rng.integers(2 * low - high, 2 * high - low, shape).clip(low, high).astype(dtype)


def wide(x):
    return np.asarray(x, np.int64)


def window(x, pad=0, stride=1, dilation=1, groups=1):
    spatial = x.rank - 2
    pads = (pad,) * 2 * spatial if isinstance(pad, int) else pad
    steps = {"strides": (stride,) * spatial, "dilations": (dilation,) * spatial}
    return {"pads": pads, "groups": groups, **steps}


CONVOLUTIONS = [
    ((1, 3, 13, 11), (7, 3, 3, 3), {"pad": 1}),
    ((2, 12, 7, 5), (19, 12, 3, 3), {"pad": 1}),
    ((1, 17, 9, 9), (33, 17, 1, 1), {"stride": 2}),
    ((1, 9, 10, 7), (5, 9, 3, 2), {"pad": (2, 0, 1, 3), "stride": 2, "dilation": 2}),
    ((2, 19, 9, 11), (19, 1, 3, 3), {"pad": 1, "groups": 19}),
    ((1, 5, 8, 9), (10, 1, 5, 5), {"pad": 2, "stride": 2, "groups": 5}),
    ((1, 16, 5, 5), (10, 8, 3, 3), {"pad": 1, "groups": 2}),
    ((1, 9, 5, 5), (15, 3, 3, 3), {"pad": 1, "groups": 3}),
    ((2, 8, 23), (1, 8, 4), {"pad": 2, "stride": 3}),
]


@pytest.mark.parametrize(
    ("dtype", "zero"), [(np.uint8, 131), pytest.param(np.int8, -7, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("shape", "filters", "settings"), CONVOLUTIONS, ids=str)
def test_convolution(compiled, shape, filters, settings, dtype, zero):
    x, w, b = codes(dtype, *shape), codes(np.int8, *filters), wide(codes(np.int16, filters[0]))

    def layer(x):
        bias = constant(b, np.int32)
        return integer_conv(x, zero, constant(w), None, bias, **window(x, **settings))

    expected = numpy_conv(wide(x) - zero, wide(w), b, **settings)
    np.testing.assert_array_equal(compiled(layer, x)(x), expected)


@pytest.mark.parametrize("machine", ["avx512-vnni", "neon-dotprod"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_instructions_that_take_one_signedness_serve_both(machine, dtype):
    x, w = codes(dtype, 1, 10, 4, 3), codes(np.int8, 20, 10, 3, 3)
    module = traced(lambda x: integer_conv(x, 9, constant(w), None, **window(x, pad=1)), x)
    expected = numpy_conv(wide(x) - 9, wide(w), pad=1)
    np.testing.assert_array_equal(compiled_as(module, MACHINES[machine])(x), expected)


@pytest.mark.parametrize("groups", [1, 8])
def test_convolution_with_everything_given_at_run_time(compiled, groups):
    w, x_zero, w_zero = codes(np.uint8, 16, 8 // groups, 3, 3), np.uint8(200), codes(np.uint8, 16)

    def layer(x, x_zero, w, w_zero):
        return integer_conv(x, x_zero, w, w_zero, **window(x, pad=1, groups=groups))

    model = compiled(layer, tensor("n", 8, "h", 6, dtype=np.uint8), x_zero, w, w_zero)
    for x in (codes(np.uint8, 1, 8, 1, 6), codes(np.uint8, 2, 8, 5, 6)):
        centred = wide(w) - wide(w_zero).reshape(-1, 1, 1, 1)
        expected = numpy_conv(wide(x) - 200, centred, pad=1, groups=groups)
        np.testing.assert_array_equal(model(x, x_zero, w, w_zero), expected)


@pytest.mark.parametrize("limit", [64, 65])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 68, 131), (37, 8, 1), (13, 301, 35), (3, 0, 5)]
)
def test_matmul_with_constant_weights(compiled, m, k, n, limit):
    """64 is the largest weight at which `pmaddubsw` is exact."""
    x, w, zero = codes(np.uint8, m, k), codes(np.int8, k, n, limit=limit), np.uint8(3)
    model = compiled(lambda x, zero: integer_matmul(x, zero, constant(w), None), x, zero)
    np.testing.assert_array_equal(model(x, zero), (wide(x) - 3) @ wide(w))


def test_layers_that_share_a_kernel_keep_their_own_exactness(compiled):
    x, weights = codes(np.uint8, 7, 16), [codes(np.int8, 16, 24, limit=n) for n in (60, 127)]
    model = compiled(lambda x: [integer_matmul(x, 0, constant(w), None) for w in weights], x)
    for y, w in zip(model(x), weights, strict=True):
        np.testing.assert_array_equal(y, wide(x) @ wide(w))


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["plain", "transposed"])
@pytest.mark.parametrize("types", [(np.uint8, np.uint8), (np.int8, np.int8)])
def test_matmul_of_any_size_with_zero_points_by_line(compiled, types, order):
    def product(a, a_zero, b, b_zero):
        return integer_matmul(a, a_zero, b.transpose(order), b_zero)

    rows = tensor("m", "k", dtype=types[0]), tensor("m", 1, dtype=types[0])
    columns = tensor(*("kn"[i] for i in order), dtype=types[1]), tensor(1, "n", dtype=types[1])
    model = compiled(product, *rows, *columns)
    for m, k, n in [(1, 1, 1), (8, 64, 64), (23, 70, 81)]:
        a, a_zero = codes(types[0], m, k), codes(types[0], m, 1)
        b, b_zero = codes(types[1], k, n), codes(types[1], 1, n)
        expected = (wide(a) - a_zero) @ (wide(b) - b_zero)
        np.testing.assert_array_equal(model(a, a_zero, b.transpose(order), b_zero), expected)


def test_batched_matmul_of_two_inputs(compiled):
    a, b = codes(np.int8, 2, 1, 9, 20), codes(np.int8, 3, 20, 35)
    model = compiled(lambda a, b: integer_matmul(a, -128, b, 5), a, b)
    np.testing.assert_array_equal(model(a, b), (wide(a) + 128) @ (wide(b) - 5))


@pytest.mark.parametrize("target", ["x86-64-v3-vnni", "x86-64-v4-vnni"])
@pytest.mark.parametrize("length", [8, 16])
def test_a_row_sum_of_byte_products_keeps_all_its_lanes(target, length):
    """LLVM makes `vpdpbusd` of such a sum by itself, and can then drop all lanes but the first."""
    a, b, int32 = codes(np.uint8, 5, length), codes(np.int8, 5, length), np.dtype(np.int32)

    def row_sums(a, b):
        return build(nn.ReduceOp, a.cast(int32) * b.cast(int32), kind="sum", axes=(1,))

    model = compiled_as(traced(row_sums, a, b), NAMED_CPUS[target].machine)
    np.testing.assert_array_equal(model(a, b)[:, 0], (wide(a) * b).sum(1))


def test_sums_wrap_and_do_not_saturate(compiled):
    x, w = np.full((2, 70_000), 255, np.uint8), np.full((70_000, 8), -128, np.int8)
    model = compiled(lambda x: integer_matmul(x, 0, constant(w), None), x)
    np.testing.assert_array_equal(model(x), (wide(x) @ wide(w)).astype(np.int32))


@pytest.mark.parametrize("family", ["pmadd", "vnni", "sdot", "dp4a"])
def test_a_residual_keeps_its_values_when_its_type_changes(family):
    x, w = codes(np.int8, 5, 6), codes(np.int8, 6, 6)

    def block(x):
        shared = x ^ 21
        return integer_matmul(shared, 4, constant(w), None) + shared.cast(np.dtype(np.int32))

    module = optimized(traced(block, x), f"dot-operands{{family={family}}}")
    expected = (wide(x ^ 21) - 4) @ wide(w) + (x ^ 21)
    np.testing.assert_array_equal(nnopt.evaluate(module, {"x0": x})["y0"], expected)


@pytest.mark.parametrize(
    ("target", "limit", "instruction"),
    [
        ("x86-64-v3", 127, r"vpmaddwd\s.*ymm"),
        ("x86-64-v3", 64, r"vpmaddubsw\s.*ymm"),
        ("x86-64-v3-vnni", 127, r"\{vex\}\s+vpdpbusd\s.*ymm"),
        ("x86-64-v4", 127, r"vpmaddwd\s.*zmm"),
        ("x86-64-v4", 64, r"vpmaddubsw\s.*zmm"),
        ("x86-64-v4-vnni", 127, r"vpdpbusd\s.*zmm"),
        ("aarch64", 127, r"smlal2?\s"),
        ("aarch64-dotprod", 127, r"sdot\s"),
    ],
)
def test_each_target_uses_its_instruction_on_weights_of_one_byte(target, limit, instruction):
    w, cpu = codes(np.int8, 256, 128, limit=limit), NAMED_CPUS[target]
    module = traced(lambda x: integer_matmul(x, 0, constant(w), 0), codes(np.uint8, 48, 256))
    Pipeline.of(2, cpu).run(module, Stage.LLVM)
    assert max(blob.array.nbytes for blob in lowered_weights(module)) < 1.2 * w.size
    assembly = make_text(module, cpu, "asm")
    assert len(re.findall(instruction, assembly)) >= 8
    assert "pmulld" not in assembly and ("pmaddubsw" in assembly) == (limit == 64)


def test_a_module_lowered_for_one_processor_runs_on_another():
    x, w = codes(np.int8, 7, 40), codes(np.int8, 40, 70)
    for target in ("x86-64-v4-vnni", "aarch64-dotprod"):
        module = traced(lambda x: integer_matmul(x, 0, constant(w), 0), x)
        Pipeline.of(2, NAMED_CPUS[target]).run(module, Stage.LLVM)
        np.testing.assert_array_equal(nnopt.compile(module)(x), wide(x) @ wide(w))


@pytest.mark.parametrize(
    ("features", "width", "family"),
    [
        ("avx", 32, ""),
        ("avx2", 32, "pmadd"),
        ("avx2 avxvnni", 32, "vnni"),
        ("avx2 avx512f", 64, ""),
        ("avx2 avxvnni avx512bw avx512vl", 64, "pmadd"),
        ("avx2 avx512bw avx512vl avx512vnni", 64, "vnni"),
        ("neon", 16, "smlal"),
        ("neon dotprod", 16, "sdot"),
    ],
)
def test_a_host_gets_only_instructions_that_it_has_at_its_width(features, width, family):
    assert dot_family(dict.fromkeys(features.split(), True), width) == family


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_few_channels_are_stored_as_whole_words(dtype):
    x = codes(dtype, 3, 5, 37)

    def channels_last(x):
        return build(nn.PadOp, x, pads=(0, 1, 2, 1, 1, 2), fill=-3).move_axis(0, -1)

    module = traced(channels_last, x)
    expected = np.moveaxis(np.pad(x, [(0, 1), (1, 1), (2, 2)], constant_values=-3), 0, -1)
    np.testing.assert_array_equal(compiled_as(module, None)(x), expected)
    cpu = NAMED_CPUS["x86-64-v3"]
    Pipeline.of(2, cpu).run(module, Stage.LLVM)
    assert "scatter" not in make_text(module, cpu, "llvm-ir")


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("dot(k)", "1, 2 or 4 neighbouring elements"),
        ("split(k, 4, words, word), dot(word)", "1, 2 or 4 neighbouring elements"),
        ("split(k, 1, words, word), dot(words)", "must end an i32 sum"),
        ("decode(1, m, k, n)", "no sum decodes the argument"),
    ],
)
def test_a_step_that_does_not_fit_the_sum_is_refused(schedule, reason):
    body = """
        loop.for [m < 2, n < 8] {
          %sum = loop.reduce add [k < 8] : i32 {
            %a = loop.load %x[m, k]
            %b = loop.load %y[k, n]
            %wide_a = loop.compute cast %a : i32
            %wide_b = loop.compute cast %b : i32
            %term = loop.compute mul %wide_a, %wide_b : i32
            loop.yield %term
          }
          loop.store %sum, %out[m, n]
        }"""
    module = one_kernel(["%x: ui8[2, 8]", "%y: i8[8, 8]", "%out: i32[2, 8]"], body, schedule)
    with pytest.raises(nnopt.Error, match=reason):
        optimized(module, "apply-schedules")


def test_one_buffer_is_read_as_words_and_as_a_residual(compiled):
    x, w = codes(np.int16, 3, 2, limit=127), codes(np.int8, 2, 2)
    model = compiled(lambda x: integer_matmul(x, 0, constant(w), 0) + x.cast(np.dtype(np.int32)), x)
    np.testing.assert_array_equal(model(x), wide(x) @ wide(w) + x)


@pytest.mark.parametrize(("pad", "kernels"), [(0, 1), (1, 2)])
def test_layers_share_a_kernel_unless_they_pad_with_different_zero_points(pad, kernels):
    x, w = codes(np.uint8, 1, 4, 5, 5), codes(np.int8, 4, 4, 3, 3)

    def layers(x):
        return [integer_conv(x, zero, constant(w), None, **window(x, pad=pad)) for zero in (3, 9)]

    model = compiled_as(traced(layers, x), None, level=1)
    assert len({kernel.name for kernel in model.kernels}) == kernels
    for y, zero in zip(model(x), (3, 9), strict=True):
        np.testing.assert_array_equal(y, numpy_conv(wide(x) - zero, wide(w), pad=pad))


@pytest.mark.parametrize("channels", [3, 16])
def test_a_first_layer_sums_whole_words_although_its_input_is_channels_first(channels):
    x, w = codes(np.uint8, 1, channels, 12, 12), codes(np.int8, 32, channels, 3, 3)

    def layer(x):
        return integer_conv(x, 9, constant(w), None, **window(x, pad=1)).move_axis(1, -1)

    module, cpu = traced(layer, x), NAMED_CPUS["x86-64-v4-vnni"]
    Pipeline.of(2, cpu).run(module, Stage.LLVM)
    assert "vpdpbusd" in make_text(module, cpu, "llvm-ir")
