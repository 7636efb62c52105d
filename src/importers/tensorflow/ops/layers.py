"""The layers of networks that have no window: products, activations and normalisations."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, DType, widened
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, take_along, with_shape
from nnopt.dialects.nn.decompositions.arithmetic import softplus
from nnopt.dialects.nn.decompositions.einsum import einsum
from nnopt.dialects.nn.decompositions.logarithms import log_softmax
from nnopt.dialects.nn.decompositions.normalization import channel_moments, local_response
from nnopt.errors import ModelError
from nnopt.importers.elementwise import leaky_relu
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.windows import Layout

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772

converts("LeakyRelu")(leaky_relu)
converts("Softplus")(softplus)


@converts("MatMul", ignores=["grad_a", "grad_b"])
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    require_rank(a, 2, "first factor")
    require_rank(b, 2, "second factor")
    return batch_matmul(a, b, adj_x=transpose_a, adj_y=transpose_b)


@converts("BatchMatMul", "BatchMatMulV2", ignores=["grad_x", "grad_y"])
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool) -> Tensor:
    operands = (m.move_axis(-1, -2) if turned else m for m, turned in ((x, adj_x), (y, adj_y)))
    return build(nn.MatmulOp, *operands)


@converts("BatchMatMulV3", ignores=["grad_x", "grad_y"])
def mixed_batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool, adj_y: bool, Tout: DType) -> Tensor:
    return batch_matmul(x.cast(widened(Tout)), y.cast(widened(Tout)), adj_x=adj_x, adj_y=adj_y)


@converts("Einsum")
def einstein_sum(inputs: Sequence[Tensor], *, equation: str) -> Tensor:
    if not inputs:
        raise ModelError("there are no operands")
    return einsum(equation, inputs)


@converts("BiasAdd", "BiasAddV1")
def bias_add(value: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    axis = value.axis(1 if data_format == "NCHW" else -1)
    return value + with_shape(bias, [value.shape[axis]], "bias").along(axis, value.rank)


@converts("Relu6")
def relu6(x: Tensor) -> Tensor:
    return minimum(maximum(x, 0), 6)


@converts("Elu")
def elu(x: Tensor) -> Tensor:
    return where(x < 0, build(nn.Expm1Op, x), x)


@converts("Selu")
def selu(x: Tensor) -> Tensor:
    return where(x < 0, build(nn.Expm1Op, x) * _SELU_ALPHA, x) * _SELU_SCALE


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@converts("Softmax")
def softmax(logits: Tensor) -> Tensor:
    return build(nn.SoftmaxOp, logits, axis=logits.axis(-1))


@converts("LogSoftmax")
def logarithm_of_softmax(logits: Tensor) -> Tensor:
    return log_softmax(logits, [-1])


@converts("SoftmaxCrossEntropyWithLogits")
def cross_entropy(features: Tensor, labels: Tensor) -> list[Tensor]:
    """The loss of each row, and its gradient."""
    features = features.broadcast(nn.Requirements().broadcast(features.shape, labels.shape))
    loss = -(labels * log_softmax(features, [-1])).reduce("sum", [-1]).squeeze([-1])
    return [loss, softmax(features) - labels]


@converts("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(features: Tensor, labels: Tensor) -> list[Tensor]:
    require_rank(features, 2)
    rows, classes = features.shape
    chosen = checked_from_start(with_shape(labels, [rows], "labels"), classes).unsqueeze([1])
    loss = -take_along(log_softmax(features, [1]), chosen, 1).squeeze([1])
    return [loss, softmax(features) - equal(chosen, iota(classes)).cast(features.dtype)]


@converts("LRN")
def local_response_normalization(
    x: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    require_rank(x, 4)
    if depth_radius < 0:
        raise ModelError("the depth radius cannot be negative")
    return local_response(x, (depth_radius, depth_radius), bias, alpha, beta)


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[Tensor]:
    """The result, the statistics to be stored, and those that were used."""
    axis, given = Layout.of(x, data_format).channel_axis, [mean, variance]
    if not is_training and any(statistic.size == 0 for statistic in given):
        warnings.warn(
            f"node '{node.name}' ({node.op_type}): a mean or variance is empty in inference mode, "
            "so it is computed from the batch",
            stacklevel=1,
        )
    vectors = (v.cast(x.dtype) for v in (scale, offset, *([] if is_training else given)))
    y = build(nn.BatchNormOp, x, *vectors, axis=axis, epsilon=epsilon)
    if node.used_outputs <= {0}:
        return [y]
    measured = [moment.reshape([x.shape[axis]]) for moment in channel_moments(x, axis)]
    if is_training:
        count = size_value(index.product(nn.replaced(x.shape, axis)), F64)
        used, unbiased = measured, [measured[0], measured[1] * count / maximum(count - 1, 1)]
        stored = [
            _averaged(*pair, exponential_avg_factor) for pair in zip(given, unbiased, strict=True)
        ]
    else:
        used = stored = [
            new if old.size == 0 else old for old, new in zip(given, measured, strict=True)
        ]
    workspace = [constant([], F32)] if node.op_type == "FusedBatchNormV3" else []
    return [y, *stored, *used, *workspace]


def _averaged(old: Tensor, new: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return new
    return with_shape(old, new.shape, "running statistics").cast(F64) * (1 - factor) + new * factor


@converts("BatchNormWithGlobalNormalization")
def global_batch_norm(
    t: Tensor,
    m: Tensor,
    v: Tensor,
    beta: Tensor,
    gamma: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    scale = gamma if scale_after_normalization else full(beta.shape, 1, t.dtype)
    return build(nn.BatchNormOp, t, scale, beta, m, v, axis=t.axis(-1), epsilon=variance_epsilon)
