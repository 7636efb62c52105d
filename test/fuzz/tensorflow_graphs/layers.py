"""Steps that add convolutions, pools, norms, resizing and matrix products."""

from draft import F32, is_fixed, least

from tensorflow_graphs.arithmetic import positive


def _image(g):
    found = g.existing(
        lambda x: (x.rank, x.dtype) == (4, F32) and not x.is_ever_empty and is_fixed(x.shape[3])
    )
    return found or g.new_input((*g.at_least(g.shape(3, 200), 1), g.choose.size(17)))


def _window(g, x):
    """The kernel's size, and the attributes."""
    padding = g.choose.one_of(["SAME", "VALID"])
    limits = [4 if padding == "SAME" else min(4, least(size)) for size in x.shape[1:3]]
    stride = g.choose.integer(1, 3)
    kernel = [g.choose.integer(1, limit) for limit in limits]
    return kernel, {"strides": [1, stride, stride, 1], "padding": padding}


def convolution(g):
    x = _image(g)
    (kernel, window), channels = _window(g, x), x.shape[3]
    if window["strides"][1] == 1 and window["padding"] == "SAME" and g.choose.one_in(3):
        window["dilations"] = [1, g.choose.integer(1, 2), g.choose.integer(1, 3), 1]
    op = g.choose.one_of(["Conv2D", "Conv2D", "DepthwiseConv2dNative"])
    if op != "Conv2D":
        window.pop("dilations", None)  # TensorFlow's kernel for processors has none.
    count = g.choose.size(33 if op == "Conv2D" else 2)
    weights = g.weights((*kernel, channels, count), kernel[0] * kernel[1] * channels)
    y = g.op(op, input=x, filter=weights, **window)
    return g.op("BiasAdd", value=y, bias=g.operand(y.shape[3:])) if g.choose.one_in(2) else y


def transposed_convolution(g):
    x = _image(g)
    kernel, window = _window(g, x)
    weights = g.weights((*kernel, x.shape[3], g.choose.size(9)), kernel[0] * kernel[1] * x.shape[3])
    y = g.op("Conv2D", input=x, filter=weights, **window)
    sizes = g.exact("Shape", input=x)
    return g.op("Conv2DBackpropInput", input_sizes=sizes, filter=weights, out_backprop=y, **window)


def pool(g):
    x = _image(g)
    kernel, window = _window(g, x)
    if g.choose.one_in(2):
        return g.exact("MaxPool", input=x, ksize=[1, *kernel, 1], **window)
    return g.op("AvgPool", value=x, ksize=[1, *kernel, 1], **window)


def batch_norm(g):
    x = _image(g)
    scale, offset, mean, spread = (g.operand(x.shape[3:]) for _ in range(4))
    given = {"scale": scale, "offset": offset, "mean": mean, "variance": positive(g, spread)}
    is_training = g.choose.one_in(3)
    output = g.choose.integer(0, 2) if is_training else 0
    return g.op(
        "FusedBatchNormV3", x=x, **given, epsilon=0.01, is_training=is_training, output=output
    )


def resize(g):
    op = g.choose.one_of(["ResizeBilinear", "ResizeNearestNeighbor"])
    convention = g.choose.one_of([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    return g.op(op, images=_image(g), size=[g.choose.size(17), g.choose.size(17)], **convention)


def matmul(g):
    x = g.pick(range(2, 5), [F32], filled=True)
    flips = g.choose.one_in(3), g.choose.one_in(3)
    depth, columns = x.shape[-2 if flips[0] else -1], g.choose.size(65)
    matrix = (columns, depth) if flips[1] else (depth, columns)
    if x.rank == 2:
        return g.op(
            "MatMul", a=x, b=g.weights(matrix, depth), transpose_a=flips[0], transpose_b=flips[1]
        )
    batch = g.broadcastable(x.shape[:-2]) if g.choose.one_in(3) else ()
    return g.op(
        "BatchMatMulV2", x=x, y=g.weights((*batch, *matrix), depth), adj_x=flips[0], adj_y=flips[1]
    )


STEPS = {convolution: 5, transposed_convolution: 1, pool: 2, batch_norm: 2, resize: 2, matmul: 4}
