"""Normalisations: over the batch, layers, groups, instances and neighbouring channels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx import TensorProto

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BY_NAME, F32, F64
from nnopt.dialects.nn.builder import Tensor, build, equal, sqrt, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.normalization import channel_moments, local_response
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import OnnxNode, converts


def _moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
    """Mean and variance. Two passes, as the mean of squares cancels when the mean is large."""
    axes = list(axes)
    mean = x.reduce("mean", axes)
    deviation = x - mean
    return mean, (deviation * deviation).reduce("mean", axes)


def _standardize(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Zero mean and unit variance over the axes from `axis` on."""
    return build(nn.LayerNormOp, merge_last(x, x.rank - axis), epsilon=epsilon).reshape(x.shape)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in at least the precision that is asked for. It has that of float32 already."""
    return x.cast(F64) if stash_type == TensorProto.DOUBLE else x


def _require_channels(x: Tensor) -> None:
    if x.rank < 2:
        raise ModelError(f"an input of shape {listed(x.shape)} has no channels")


def _scale_channels(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    scale, bias = with_shape(scale, x.shape[1:2], "scale"), with_shape(bias, x.shape[1:2], "bias")
    return x * scale.along(1, x.rank) + bias.along(1, x.rank)


@converts("BatchNormalization")
def batch_normalization(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    # Before opset 14, a node asks for training by having more outputs.
    is_training = training_mode if node.opset >= 14 else node.output_count > 1
    parameters = scale, bias, mean, variance
    results = normalize_batch(x, parameters, epsilon, momentum, spatial, is_training)
    return results[:3] if node.opset >= 14 else results


def normalize_batch(
    x: Tensor,
    parameters: Sequence[Tensor],
    epsilon: float,
    momentum: float,
    spatial: int,
    is_training: int,
) -> list[Tensor]:
    """In training, the running mean and variance and the batch's mean follow the result."""
    image, (_, _, mean, variance) = x, parameters
    if x.rank == 1 or (x.rank > 2 and not spatial):  # Each position is a channel of its own.
        image, parameters = merge_last(x, x.rank - 1), [p.reshape([p.size]) for p in parameters]
    _require_channels(image)
    if not is_training:
        vectors = (p.cast(x.dtype) for p in parameters)
        return [build(nn.BatchNormOp, image, *vectors, axis=1, epsilon=epsilon).reshape(x.shape)]

    vectors = (p.cast(x.dtype) for p in parameters[:2])
    result = build(nn.BatchNormOp, image, *vectors, axis=1, epsilon=epsilon)
    batch_mean, batch_variance = channel_moments(image, 1)

    def running(old: Tensor, new: Tensor) -> Tensor:
        return old * momentum + new.reshape(old.shape).cast(old.dtype) * (1 - momentum)

    return [
        result.reshape(x.shape),
        running(mean, batch_mean),
        running(variance, batch_variance),
        batch_mean.reshape(mean.shape).cast(x.dtype),
    ]


@converts("LayerNormalization")
def layer_normalization(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[Tensor]:
    axis = x.axis(axis)
    scaled = _standardize(x, axis, epsilon) * scale
    result = scaled if bias is None else scaled + bias
    nn.Requirements().broadcasts_to(result.shape, x.shape)
    if node.output_count < 2:
        return [result]
    mean, variance = _moments(x, range(axis, x.rank))
    stash = BY_NAME["bf16"] if stash_type == TensorProto.BFLOAT16 else F32
    return [result, mean.cast(stash), (1 / sqrt(variance + epsilon)).cast(stash)]


@converts("RMSNormalization")
def rms_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    nn.Requirements().broadcasts_to(scale.shape, x.shape)
    x = _stashed(x, stash_type)
    return (x * inverse_rms(x, axis, epsilon)).cast(scale.dtype) * scale


def inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Return the reciprocal of the root mean square over the axes from `axis` on."""
    return 1 / sqrt((x * x).reduce("mean", range(x.axis(axis), x.rank)) + epsilon)


@converts("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    _require_channels(x)
    # Scaled before they get their shape back, the rows need only one kernel.
    rows = build(nn.LayerNormOp, merge_last(x, x.rank - 2), epsilon=epsilon)
    return _scale_channels(rows, scale, bias).reshape(x.shape)


@converts("GroupNormalization")
def group_normalization(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    _require_channels(x)
    batch, channels, *space = x.shape
    if num_groups < 1 or index.at_most(1, channels % num_groups):
        raise ModelError(f"{channels} channels do not make {num_groups} equal groups")
    groups = x.reshape([batch, num_groups, channels // num_groups, *space])
    standard = _standardize(_stashed(groups, stash_type), 2, epsilon).cast(x.dtype)
    if node.opset < 21:  # Scale and bias are per group.
        return _scale_channels(standard, scale, bias).reshape(x.shape)
    return _scale_channels(standard.reshape(x.shape), scale, bias)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = _moments(x, axes or range(x.rank))
    return (x - mean) / (sqrt(variance) + epsilon)


@converts("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    # With the largest element brought to 1, the sum can neither overflow nor vanish.
    peak = abs(x).reduce("max", [axis])
    x = x / where((peak > 0) & (peak < float("inf")), peak, 1)
    norm = abs(x).reduce("sum", [axis]) if p == 1 else sqrt((x * x).reduce("sum", [axis]))
    return x / where(equal(norm, 0), 1, norm)


@converts("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    _require_channels(x)
    if size < 1:
        raise ModelError(f"the size must be positive, not {size}")
    reach = ((size - 1) // 2, size // 2)
    return local_response(x.move_axis(1, -1), reach, bias, alpha / size, beta).move_axis(-1, 1)
