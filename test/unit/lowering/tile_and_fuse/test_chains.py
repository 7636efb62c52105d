"""Chains of kernels, tiled for caches so small that small tensors need it."""

from dataclasses import replace

import numpy as np
import pytest
from ir_text import (
    assert_close,
    conv,
    max_pool,
    normal,
    numpy_conv,
    numpy_max_pool,
    numpy_softmax,
    on_machine,
    parse,
    relu,
    tensor,
    traced,
)

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import build
from nnopt.targets.cpu import AVX2


def chained(function, *inputs, stages, l2_bytes=32 << 10, **options):
    machine = replace(AVX2, l1_bytes=2048, l2_bytes=l2_bytes, threads=2)
    model = nnopt.compile(on_machine(traced(function, *inputs), machine), 2, threads=2, **options)
    layers = ("matmul", "softmax", "conv", "max_pool")
    assert max(sum(op["op"] in layers for op in x.ops) for x in model.kernels) == stages
    return model


def attention(q, k, v, mask):
    heads = [x.transpose([0, 2, 1, 3]) for x in (q, k, v)]
    scores = (heads[0] * 0.5) @ (heads[1].transpose([0, 1, 3, 2]) * 0.25) + mask
    return (build(nn.SoftmaxOp, scores, axis=3) @ heads[2]).transpose([0, 2, 1, 3])


def attention_case(batch, queries, keys):
    q, k, v = (normal(batch, n, 4, 9, seed=s) for s, n in enumerate([queries, keys, keys]))
    mask = np.triu(np.full((queries, keys), -np.inf, np.float32), 3)
    shares = numpy_softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / 8 + mask, 3)
    return (q, k, v, mask), np.einsum("bhqk,bkhd->bqhd", shares, v)


@pytest.mark.parametrize("sizes", [(1, 131, 150), (3, 37, 41), (1, 301, 77)], ids=str)
def test_attention(sizes):
    inputs, expected = attention_case(*sizes)
    assert_close(chained(attention, *inputs, stages=3)(*inputs), expected)


def test_an_operand_of_the_last_stage_may_be_computed_in_between():
    def late_values(q, k, v):
        shares = build(nn.SoftmaxOp, q @ k, axis=1)
        return shares @ relu(v)

    q, k, v = normal(131, 9), normal(9, 150), normal(150, 9)
    model = chained(late_values, q, k, v, stages=3)
    assert_close(model(q, k, v), numpy_softmax(q @ k) @ np.maximum(v, 0))


def test_attention_at_open_lengths():
    types = [tensor(1, n, 4, 9) for n in "qkk"] + [tensor("q", "k")]
    model = chained(attention, *types, stages=3, l2_bytes=128 << 10)
    for queries, keys in [(1, 1), (1, 70), (45, 33), (0, 5)]:
        inputs, expected = attention_case(1, queries, keys)
        assert_close(model(*inputs), expected)


@pytest.mark.parametrize(("height", "stride", "pad"), [(200, 1, 1), (203, 2, 1), (197, 2, 0)])
def test_halos_of_a_depthwise_window(height, stride, pad):
    x, wide, each = normal(2, 2, height, 6), normal(32, 2, 1, 1), normal(32, 1, 3, 3)
    bias, window = normal(32), {"pad": pad, "stride": stride, "groups": 32}
    model = chained(lambda x: conv(relu(conv(x, wide, bias)), each, **window), x, stages=2)
    expected = numpy_conv(np.maximum(numpy_conv(x, wide, bias), 0), each, **window)
    assert_close(model(x), expected)


def test_padding_keeps_its_own_fill():
    x, wide = normal(1, 2, 211, 6), normal(32, 2, 1, 1)
    model = chained(lambda x: max_pool(conv(x, wide) - 9.0, 3, pad=1), x, stages=2)
    assert_close(model(x), numpy_max_pool(numpy_conv(x, wide) - 9, 3, pad=1))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("next(%x, %out) next(%out, %t) flip(%t, %out)", lambda x: x[::-1] + 2),
        ("next(%x, %view) next(%a, %t) flip(%x, %a) flip(%t, %out)", lambda x: x[::-1] + 2),
    ],
)
def test_a_program_that_reuses_its_buffers(steps, expected):
    image = "f32[4096, 64]"
    kernels = "".join(
        f"""loop.kernel @{name}(%x: {image}, %out: {image}) {{
              %step = loop.literal {step} : f32
              loop.for [i < 4096, j < 64] {{
                %0 = loop.load %x[{row}, j]
                %1 = loop.compute add %0, %step : f32
                loop.store %1, %out[i, j]
              }}
            }}"""
        for name, row, step in [("next", "i", 1.0), ("flip", "4095 - i", 0.0)]
    )
    module = parse(f"""{kernels}
        loop.program @main(%x: {image}, %out: {image}) inputs ["x"] outputs ["out"] {{
          %a = loop.alloc : {image}
          %view = loop.view %a : {image}
          %t = loop.alloc : {image}
          loop.call @{steps.replace(") ", ") loop.call @")}
        }}""")
    x = normal(4096, 64)
    assert_close(nnopt.compile(module, 2)(x), expected(x))


@pytest.mark.parametrize(("read", "added"), [("%x", 2), ("%y", 1)])
def test_a_kernel_that_ignores_an_operand(read, added):
    image = "f32[4096, 64]"
    module = parse(f"""
        loop.kernel @next(%x: {image}, %y: {image}, %out: {image}) {{
          %one = loop.literal 1.0 : f32
          loop.for [i < 4096, j < 64] {{
            %0 = loop.load {read}[i, j]
            %1 = loop.compute add %0, %one : f32
            loop.store %1, %out[i, j]
          }}
        }}
        loop.program @main(%x: {image}, %out: {image}) inputs ["x"] outputs ["out"] {{
          %t = loop.alloc : {image}
          loop.call @next(%x, %x, %t)
          loop.call @next(%t, %x, %out)
        }}""")
    x = normal(4096, 64)
    model = nnopt.compile(on_machine(module, replace(AVX2, l2_bytes=32 << 10)), 2)
    assert_close(model(x), x + added)


@pytest.mark.parametrize(("stride", "pad"), [(1, 1), (2, 1), (2, 0)])
def test_halos_in_an_image_of_dynamic_size(stride, pad):
    wide, each, bias = normal(32, 2, 1, 1), normal(32, 1, 3, 3), normal(32)
    window = {"pad": pad, "stride": stride, "groups": 32}

    def layers(x):
        return conv(relu(conv(x, wide, bias)), each, **window)

    model = chained(layers, tensor("n", 2, "h", 6), stages=2)
    for batch, height in [(1, 3), (1, 4), (2, 37), (1, 1001), (0, 9)]:
        x = normal(batch, 2, height, 6)
        expected = numpy_conv(np.maximum(numpy_conv(x, wide, bias), 0), each, **window)
        assert_close(model(x), expected)


@pytest.mark.parametrize("typical", [40, 1000])
def test_attention_far_from_its_typical_length(typical):
    types = [tensor("b", n, 4, 9) for n in "qkk"] + [tensor("q", "k")]
    hints = {"q": typical, "k": 128}
    model = chained(attention, *types, stages=3, l2_bytes=128 << 10, typical=hints)
    for sizes in [(1, 1, 1), (3, 2, 70), (2, 1003, 33), (1, 0, 5)]:
        inputs, expected = attention_case(*sizes)
        assert_close(model(*inputs), expected)


def test_tiles_grow_higher_in_a_narrow_image():
    wide, each = normal(32, 2, 1, 1), normal(32, 1, 3, 3)

    def layers(x):
        return conv(relu(conv(x, wide)), each, pad=1, groups=32)

    typical = {"h": 64, "w": 32}
    model = chained(layers, tensor("n", 2, "h", "w"), stages=2, typical=typical)
    for shape in [(1, 2, 50, 1), (2, 2, 37, 9), (1, 2, 9, 70)]:
        x = normal(*shape)
        expected = numpy_conv(np.maximum(numpy_conv(x, wide), 0), each, pad=1, groups=32)
        assert_close(model(x), expected)
