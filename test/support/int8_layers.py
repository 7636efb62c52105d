"""Random int8 layers, and a check of them on a board against LiteRT."""

import numpy as np
from tflite_models import Graph, Op, compiled, fixed, given, litert, model_of, options, packed
from tflite_models import result as result_of
from toolchains import require_tools

SAME, VALID = 0, 1


def operands(rng, x_shape, w_shape, scales, least):
    """The scale of the result spreads typical sums over its range."""
    x = given(rng.integers(-128, 128, x_shape, np.int8), 0.5, int(rng.integers(-128, 128)))
    w = fixed(rng.integers(least, 128, w_shape, np.int8), scales)
    bias = fixed(rng.integers(-9000, 9000, w_shape[0], np.int32), 0.5 * scales)
    return [x, w, bias], [result_of(np.int8, 0.6 * np.sqrt(np.prod(w_shape[1:])), 3)]


def conv(rng, image, filters, window, stride=1, dilation=1, padding=SAME, groups=1, least=-127):
    shape = (filters, *window, image[-1] // groups)
    steps = {"strideH": stride, "strideW": stride}
    spread = {"dilationHFactor": dilation, "dilationWFactor": dilation}
    tensors = operands(rng, image, shape, rng.uniform(0.005, 0.01, filters), least)
    return Op("CONV_2D", *tensors, options("Conv2D", padding=padding, **steps, **spread))


def depthwise(rng, image, window, stride=1, dilation=1, padding=SAME, copies=1, least=-127):
    filters = copies * image[-1]
    shape, scales = (filters, *window, 1), rng.uniform(0.005, 0.01, filters)
    (x, w, bias), results = operands(rng, image, shape, scales, least)
    w = fixed(w.data.transpose(3, 1, 2, 0).copy(), scales, axis=3)
    steps = {"strideH": stride, "strideW": stride, "depthMultiplier": copies}
    spread = {"dilationHFactor": dilation, "dilationWFactor": dilation}
    settings = options("DepthwiseConv2D", padding=padding, **steps, **spread)
    return Op("DEPTHWISE_CONV_2D", [x, w, bias], results, settings)


def dense(rng, rows, depth, filters, least=-127):
    tensors = operands(rng, (rows, depth), (filters, depth), 0.01, least)
    return Op("FULLY_CONNECTED", *tensors, options("FullyConnected"))


def check(layers, target, **settings):
    """The layers are independent parts of one model, which is linked and started once."""
    require_tools(target)
    read = [x for op in layers for x in op.inputs]
    graph = Graph(layers, [op.outputs[0] for op in layers if op.outputs[0] not in read])
    data = packed(model_of(graph))
    expected = litert(data, graph.feeds)
    actual = compiled(data, graph.feeds, target=target, **settings)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
