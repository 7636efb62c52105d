"""Depthwise layers, sums and pools of bytes on the boards, under QEMU, against LiteRT."""

import numpy as np
import pytest
from tflite_models import (
    Graph,
    Op,
    compiled,
    fixed,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)
from toolchains import require_tools

SAME, VALID = 0, 1


class Layers:
    def __init__(self, seed):
        self.random, self.ops = np.random.default_rng(seed), []

    def image(self, *shape, dtype=np.int8):
        values = self.random.choice(np.uint8([0, 127, 128, 255, *range(1, 255, 9)]), shape)
        return given(values.view(dtype), 0.05, self.zero_point(dtype))

    def zero_point(self, dtype):
        return int(self.random.integers(-128, 60)) + 128 * (dtype == np.uint8)

    def add(self, name, inputs, settings, scale=0.1):
        dtype = inputs[0].dtype
        self.ops.append(Op(name, inputs, [result(dtype, scale, self.zero_point(dtype))], settings))
        return self.ops[-1].outputs[0]

    def depthwise(self, x, window, strides=(1, 1), dilations=(1, 1), padding=SAME, multiplier=1):
        shape = (1, *window, x.shape[-1] * multiplier)
        if x.dtype == np.uint8:
            w = fixed(self.random.integers(0, 256, shape, np.uint8), 0.004, 110)
        else:
            scales = self.random.uniform(0.002, 0.008, shape[-1])
            w = fixed(self.random.integers(-127, 128, shape, np.int8), scales, axis=3)
        bias = fixed(self.random.integers(-3000, 3000, shape[-1], np.int32), x.scale * w.scale)
        settings = options(
            "DepthwiseConv2D",
            padding=padding,
            depthMultiplier=multiplier,
            fusedActivationFunction=int(self.random.choice([0, 1, 3])),
            **dict(zip(("strideH", "strideW"), strides, strict=True)),
            **dict(zip(("dilationHFactor", "dilationWFactor"), dilations, strict=True)),
        )
        return self.add("DEPTHWISE_CONV_2D", [x, w, bias], settings)

    def check(self, target, **settings):
        require_tools(target)
        read = {x for op in self.ops for x in op.inputs}
        graph = Graph(self.ops, [op.outputs[0] for op in self.ops if op.outputs[0] not in read])
        data = packed(model_of(graph))
        actual = compiled(data, graph.feeds, target=target, **settings)
        for number, expected in enumerate(litert(data, graph.feeds)):
            np.testing.assert_array_equal(actual[number], expected, f"output {number}")


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus", "riscv32"])
def test_depthwise_layers(target):
    m = Layers(0)
    m.depthwise(m.image(2, 5, 23, 3), (3, 3))
    m.depthwise(m.image(1, 7, 5, 6), (3, 3), multiplier=2)
    m.depthwise(m.image(1, 8, 26, 5), (3, 3), strides=(2, 2))
    m.depthwise(m.image(1, 7, 31, 2, dtype=np.uint8), (3, 3), strides=(2, 2))
    m.depthwise(m.image(1, 6, 13, 4), (5, 5))
    m.depthwise(m.image(1, 9, 19, 3), (2, 3), dilations=(3, 2), padding=VALID)
    m.depthwise(m.image(1, 1, 40, 7), (1, 4), strides=(1, 5))
    m.depthwise(m.image(1, 20, 1, 2), (3, 3))
    m.depthwise(m.image(1, 2, 2, 2), (3, 3))
    m.check(target)


@pytest.mark.parametrize(
    ("target", "settings"), [("cortex-m4", {"memory": "l1=2K,l2=64K"}), ("riscv32", {"threads": 3})]
)
def test_depthwise_layers_in_tiles_and_on_several_cores(target, settings):
    m = Layers(3)
    m.depthwise(m.image(1, 12, 26, 8), (3, 3))
    m.depthwise(m.image(1, 11, 21, 4), (5, 5), strides=(2, 2))
    m.check(target, **settings)


@pytest.mark.parametrize("target", ["cortex-m4", "riscv32"])
def test_residual_sums_and_pools(target):
    m = Layers(1)
    x = m.image(1, 6, 14, 5)
    total = m.add("ADD", [m.depthwise(x, (3, 3)), x], options("Add"), scale=0.13)
    difference = m.add("SUB", [x, total], options("Sub", fusedActivationFunction=1), scale=0.07)
    for height, width, padding in ((6, 14, VALID), (3, 2, SAME)):
        window = options(
            "Pool2D", filterHeight=height, filterWidth=width, strideH=2, strideW=2, padding=padding
        )
        pooled = m.add("AVERAGE_POOL_2D", [difference], window, scale=0.07)
        pooled.zero_point = difference.zero_point
    m.check(target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("target", ["cortex-m4", "riscv32"])
def test_random_depthwise_layers(target, seed):
    m = Layers(seed)
    for _ in range(12):
        window, strides, dilations = (m.random.integers(1, n, 2).tolist() for n in (6, 4, 3))
        padding = int(m.random.integers(2))
        least = (np.array(window) - 1) * dilations * (padding == VALID) + 1
        sizes = (least + m.random.integers(0, (8, 30))).tolist()
        batch, channels, multiplier = m.random.integers(1, (3, 7, 3)).tolist()
        x = m.image(batch, *sizes, channels, dtype=np.uint8 if seed % 4 == 3 else np.int8)
        m.depthwise(x, window, strides, dilations, padding, multiplier)
    m.check(target)
