"""Convolutions, matrix products and pools. Images are channels-last."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I32
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, sqrt
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.integer_products import ZeroPoint
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor, Rounding
from nnopt.dialects.nn.decompositions.transposed_convolution import transposed_convolution
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.node_log import record_layer
from nnopt.importers.nodes import Takes
from nnopt.importers.registry import AttributeGroup
from nnopt.importers.tensorflow.arguments import Ints, require_rank
from nnopt.importers.tensorflow.windows import Layout, WindowAttributes, group_count
from nnopt.importers.tflite.fixed_point import clamped, rounded_shift
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.products import Convolution, Matmul, layer
from nnopt.importers.tflite.registry import TFLiteNode, converts, in_integers

_IMAGE = Layout(4, channels_last=True)


@dataclass(frozen=True, kw_only=True)
class WindowOptions(AttributeGroup):
    padding: str
    stride_h: int
    stride_w: int
    dilation_h: int = 1
    dilation_w: int = 1

    def window(self, image: Shape, shape: Shape) -> Window:
        if len(image) != 4:
            raise ModelError(f"an image must have rank 4, not the shape {listed(image)}")
        strides = [1, self.stride_h, self.stride_w, 1]
        dilations = [1, self.dilation_h, self.dilation_w, 1]
        attrs = WindowAttributes(strides=strides, padding=self.padding, dilations=dilations)
        return _IMAGE.window(image, shape, attrs)


@dataclass(frozen=True, kw_only=True)
class PoolOptions(WindowOptions):
    height: int
    width: int

    def pooled(self, kind: type[nn.PoolOp], x: Tensor) -> Tensor:
        window = self.window(x.shape, (self.height, self.width))
        uncounted = {"counted_pads": (0,) * 4} if kind is nn.AveragePoolOp else {}
        return _IMAGE.slide(kind, window, x, window=window.shape, **uncounted)


@converts("CONV_2D", "DEPTHWISE_CONV_2D", takes=Takes.OPERANDS)
def convolution(
    node: TFLiteNode,
    x: Operand,
    filters: Operand,
    bias: Operand | None = None,
    *,
    options: WindowOptions,
) -> Tensor:
    """Filters are [output, height, width, input], and depthwise ones [1, height, width, output]."""
    require_rank(filters.tensor, 4, "filter")
    is_depthwise = node.op_type == "DEPTHWISE_CONV_2D"
    w = filters.transposed(3, 0, 1, 2) if is_depthwise else filters.transposed(0, 3, 1, 2)
    image, (_, depth, *shape) = x.tensor.shape, w.tensor.shape
    window = options.window(image, tuple(shape))
    groups = group_count(node, image[-1], depth)
    product = Convolution({**window.parameters, "channels_last": True, "groups": groups})
    return layer(node, product, x, w, bias, asymmetric=is_depthwise or w.qparams is None)


@dataclass(frozen=True)
class _Transposed:
    window: Window
    space: Shape

    def of_reals(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        result = transposed_convolution(x.move_axis(-1, 1), w, bias, self.window, 1, self.space)
        return result.move_axis(1, -1)

    def of_quantized(
        self, x: Tensor, x_zero: ZeroPoint, w: Tensor, w_zero: ZeroPoint, bias: Tensor | None
    ) -> Tensor:
        def convolve(image: Tensor, phases: Tensor, **parameters: object) -> Tensor:
            return Convolution(parameters).of_quantized(image, x_zero, phases, w_zero, None)

        if isinstance(w_zero, Tensor):
            raise UnsupportedError("the filters must all have the same zero point")
        image = x.move_axis(-1, 1)
        sums = transposed_convolution(image, w, bias, self.window, 1, self.space, convolve)
        return sums.move_axis(1, -1)

    def filter_axis(self, w: Tensor) -> int:
        return 1

    def summed_axes(self, w: Tensor) -> Ints:
        return [0, *range(2, w.rank)]

    def sample_axes(self, x: Tensor) -> Ints:
        return range(1, x.rank)


@converts("TRANSPOSE_CONV", takes=Takes.OPERANDS)
def transposed(
    node: TFLiteNode,
    output_shape: Operand,
    filters: Operand,
    x: Operand,
    bias: Operand | None = None,
    *,
    options: WindowOptions,
) -> Tensor:
    """The options are those of the convolution that leads from the result to `x`."""
    require_rank(x.tensor, 4)
    require_rank(filters.tensor, 4, "filter")
    shape = tuple(node.sizes(output_shape.tensor, "shape of the result"))
    kernel = tuple(node.static(filters.tensor.shape[1:3], "shape of the window"))
    window = options.window(shape, kernel)
    record_layer("conv_transpose", window, 1)
    product = _Transposed(window, shape[1:3])
    return layer(node, product, x, filters.transposed(3, 0, 1, 2), bias, asymmetric=True)


@converts("CONV_3D", "CONV_3D_TRANSPOSE")
def convolution_3d(node: TFLiteNode, *inputs: Tensor | None, padding: str, **steps: int) -> Tensor:
    op, count = ("Conv3D", 2) if node.op_type == "CONV_3D" else ("Conv3DBackpropInputV2", 3)
    if None in inputs[:count]:
        raise ModelError("only its bias may be absent")
    strides, gaps = ([1, *(steps[f"{x}_{a}"] for a in "dhw"), 1] for x in ("stride", "dilation"))
    (result,) = node.as_in_tensorflow(
        op, *inputs[:count], strides=strides, dilations=gaps, padding=padding, data_format="NDHWC"
    )
    return sum(filter(None, inputs[count:]), result)


@converts("FULLY_CONNECTED", takes=Takes.OPERANDS)
def fully_connected(
    node: TFLiteNode,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    *,
    weights_format: int,
    keep_dims: bool,
    asymmetric: bool,
) -> Tensor:
    """Weights are [output, input]. Unless it keeps its axes, the input is cut into such rows."""
    if weights_format:
        raise UnsupportedError("shuffled weights are not supported")
    require_rank(weights.tensor, 2, "weights")
    given, (units, depth) = x.tensor, weights.tensor.shape
    if depth == 0 and given.shape[-1:] != (0,):
        raise ModelError("the weights are empty")
    if keep_dims:
        given = with_shape(given, [*given.shape[:-1], depth], "input")
    count = index.product(given.shape[:-1]) if given.shape[-1:] == (depth,) else given.size // depth
    rows = given if keep_dims and given.rank > 1 else given.reshape([count, depth])
    x, w = Operand(rows, x.quantization, x.qparams), weights.transposed(1, 0)
    # Alone among LiteRT's reference kernels, this one rounds only once.
    rounding = Rounding.LITERT if node.is_micro else Rounding.FIXED_POINT
    result = layer(node, Matmul(), x, w, bias, asymmetric, rounding)
    return result.reshape([*given.shape[:-1], units]) if keep_dims else result


@converts("BATCH_MATMUL", takes=Takes.OPERANDS)
def batch_matmul(
    node: TFLiteNode, x: Operand, y: Operand, *, adj_x: bool, adj_y: bool, asymmetric: bool
) -> Tensor:
    def turned(m: Operand) -> Operand:
        rank = m.tensor.axis(-2) + 2
        return m.transposed(*range(rank - 2), rank - 1, rank - 2)

    x, y = turned(x) if adj_x else x, turned(y) if adj_y else y
    if x.tensor.dtype.itemsize == y.tensor.dtype.itemsize == 1 and node.result.dtype == I32:
        zeros = [m.qparams.zero_point if m.qparams else 0 for m in (x, y)]
        return Matmul().of_quantized(x.tensor, zeros[0], y.tensor, zeros[1], None)
    return layer(node, Matmul(), x, y, None, asymmetric)


@converts("MAX_POOL_2D", takes=Takes.NARROW)
def max_pool(node: TFLiteNode, x: Tensor, *, options: PoolOptions) -> Tensor:
    peaks = options.pooled(nn.MaxPoolOp, x)
    return clamped(node, peaks) if node.result.is_quantized else peaks


@converts("AVERAGE_POOL_2D")
def average_pool(x: Tensor, *, options: PoolOptions) -> Tensor:
    return options.pooled(nn.AveragePoolOp, x)


@in_integers("AVERAGE_POOL_2D")
def integer_average_pool(
    node: TFLiteNode, x: QuantizedTensor, *, options: PoolOptions
) -> Tensor | None:
    """The pool's division truncates, so it gets one more bit to round by."""
    if options.height * options.width >= 1 << 30 - 8 * x.tensor.dtype.itemsize:
        return None
    doubled = options.pooled(nn.AveragePoolOp, x.tensor.cast(I32) * 2)
    return clamped(node, rounded_shift(doubled, 1).cast(x.tensor.dtype))


@converts("L2_POOL_2D")
def l2_pool(x: Tensor, *, options: PoolOptions) -> Tensor:
    return sqrt(options.pooled(nn.AveragePoolOp, x * x))
