"""The fused operators that onnxruntime's optimizers write, taken apart into standard ones.

The graph passes then fuse them again, as they do in a model that was never optimized.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I32, I64
from nnopt.dialects.nn.builder import Tensor, constant, equal
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops.arithmetic import gelu, swish
from nnopt.importers.onnx.ops.convolutions import ConvAttributes, conv
from nnopt.importers.onnx.ops.linear_algebra import GemmAttributes, gemm
from nnopt.importers.onnx.ops.norms import inverse_rms, layer_normalization, rms_normalization
from nnopt.importers.onnx.registry import CONVERTERS, OnnxNode, converts_fused

_ACTIVATION_OPSET = 7
_ACTIVATION_PARAMETERS = {"Clip": ("min", "max"), "HardSwish": ()}
"""These name the `activation_params` of FusedConv, which otherwise are alpha and beta."""


def plus(x: Tensor, addend: Tensor | None) -> Tensor:
    if addend is None:
        return x
    nn.Requirements().broadcasts_to(addend.shape, x.shape)
    return x + addend


@converts_fused("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias))


@converts_fused("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias), approximate="tanh")


@converts_fused("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@converts_fused("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[Tensor]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, inverse_rms(x, axis, epsilon)]


@converts_fused("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(plus(x, bias), skip)
    return [*layer_normalization(node, total, gamma, beta, epsilon=epsilon), total]


@converts_fused("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = plus(plus(x, bias), skip)
    y, inverse_root = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [y, constant(0, y.dtype).broadcast(inverse_root.shape), inverse_root, total]


@converts_fused("com.microsoft.EmbedLayerNormalization", ignores=["mask_index_type"])
def embed_layer_normalization(
    node: OnnxNode,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """The second result counts each text's tokens, and the third is the sum of the embeddings."""
    terms = embedding_rows(ids, segment_ids, position_ids, words, positions, segments)
    return normalized_embedding(node, terms, gamma, beta, mask, epsilon)


def embedding_rows(
    ids: Tensor,
    segment_ids: Tensor | None,
    position_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Look up each token's word, its position and, if there is a table for it, its segment."""
    if ids.rank != 2:
        raise ModelError(f"the tokens must have two axes, not {listed(ids.shape)}")
    if (segment_ids is None) != (segments is None):
        raise ModelError("segment_ids and segment_embedding go together")
    if position_ids is None:
        message = f"the text is longer than the model's {positions.shape[0]} positions"
        nn.Requirements().at_most(ids.shape[1], positions.shape[0], message)
        places = positions.narrow(0, 0, ids.shape[1])
    else:
        places = positions.take(position_ids.cast(I64))
    rows = [words.take(ids.cast(I64)), places]
    return [*rows, segments.take(segment_ids.cast(I64))] if segments and segment_ids else rows


def normalized_embedding(
    node: OnnxNode,
    terms: Sequence[Tensor],
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    epsilon: float,
) -> list[Tensor]:
    total = functools.reduce(plus, terms)
    batch, length = total.shape[:2]
    if mask is None:
        counts = constant(0, I32).broadcast([batch])
    else:
        counts = equal(with_shape(mask, [batch, length], "mask"), 1).cast(I32).reduce("sum", [1])
    y, *_ = layer_normalization(node, total, gamma, beta, epsilon=epsilon)
    return [y, counts.reshape([batch]), total]


@converts_fused("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, rotates_batch: int, transposes: int) -> Tensor:
        x = x.move_axis(0, -2) if rotates_batch else x
        return x.move_axis(-1, -2) if transposes and x.rank > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


def _activated(node: OnnxNode, x: Tensor, name: str, parameters: dict[str, float]) -> Tensor:
    """Apply a standard activation, as it was when its parameters were all attributes."""
    if not name:
        return x
    if (activation := CONVERTERS.find(name, _ACTIVATION_OPSET)) is None:
        raise UnsupportedError(f"the activation '{name}' is not supported")
    (result,) = activation(replace(node, op_type=name, opset=_ACTIVATION_OPSET), [x], parameters)
    assert isinstance(result, Tensor)
    return result


@converts_fused("com.microsoft.FusedGemm")
def fused_gemm(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    attrs: GemmAttributes,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    product = gemm(node, a, b, c, attrs=attrs)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(node, product, activation, {k: x for k, x in given.items() if x is not None})


@converts_fused("com.microsoft.FusedConv")
def fused_conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    attrs: ConvAttributes,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    names = _ACTIVATION_PARAMETERS.get(activation, ("alpha", "beta"))
    parameters = dict(zip(names, activation_params, strict=False))
    return _activated(
        node, plus(conv(x, weights, bias, attrs=attrs), addend), activation, parameters
    )
