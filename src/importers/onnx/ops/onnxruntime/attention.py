"""Attention and MultiHeadAttention of the domain com.microsoft, as optimized transformers have."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, concat, constant, iota, size_value, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.attention import attend
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops.attention import split_heads
from nnopt.importers.onnx.registry import OnnxNode, converts_fused
from nnopt.importers.onnx.windows import Ints
from nnopt.importers.registry import AttributeGroup


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes(AttributeGroup):
    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    """At 0, the scores are divided by the root of a head's size."""
    unidirectional: int = 0

    def heads_of(self, x: Tensor) -> Tensor:
        """Turn [batch, sequence, hidden] into [batch, heads, sequence, size]."""
        if x.rank != 3:
            raise UnsupportedError(f"expected three axes, not {listed(x.shape)}")
        return split_heads(x, self.num_heads, "num_heads").move_axis(2, 1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """Return the heads' results side by side. `k` and `v` include any cached rows."""
        batch, heads, queries, _ = q.shape
        scores = (batch, heads, queries, k.shape[2])
        if bias is not None:
            nn.Requirements().broadcasts_to(bias.shape, scores)
        if mask is not None:
            penalty = self._penalty(mask, scores, q.dtype)
            bias = penalty if bias is None else penalty + bias
        y = attend(q, k, v, bias, scale=self.scale or None, may_hide_all=False).output
        return y.move_axis(1, 2).reshape([batch, queries, heads * v.shape[3]])

    def with_causal_mask(
        self, bias: Tensor | None, q: Tensor, k: Tensor, cached: index.Index
    ) -> Tensor | None:
        """The last query sees every key, as it does in onnxruntime, even if there are more keys."""
        if not self.unidirectional:
            return bias
        queries, keys = q.shape[2], k.shape[2]
        query = iota(queries).unsqueeze([1])
        visible = (iota(keys) <= query + size_value(cached)) | (query >= size_value(queries - 1))
        return where(visible, constant(0, q.dtype) if bias is None else bias, -math.inf)

    def _penalty(self, mask: Tensor, scores: Shape, dtype: DType) -> Tensor:
        """A mask marks the visible keys, or holds each text's end and then perhaps its start."""
        batch, _, queries, keys = scores
        if mask.rank == 1:
            limits, key = mask.cast(I64), iota(keys)
            if mask.shape[0] == 2 * batch:
                end, start = (x.along(0, 4) for x in limits.split([batch, batch], 0))
                visible = (key < end) & (key >= start)
            else:
                visible = key < with_shape(limits, [batch], "mask").along(0, 4)
        elif mask.rank == 2:
            visible = with_shape(mask, [batch, keys], "mask").unsqueeze([1, 2]) > 0
        elif mask.rank == 3:
            visible = with_shape(mask, [batch, queries, keys], "mask").unsqueeze([1]) > 0
        else:
            raise UnsupportedError(f"a mask of shape {listed(mask.shape)} is not supported")
        return where(visible, constant(0, dtype), self.mask_filter_value)


@converts_fused("com.microsoft.Attention", ignores=["rotary_embedding_dim"])
def attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    attrs: AttentionAttributes,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    """It projects its own queries, keys and values. A cache stacks the keys on the values."""
    if do_rotary or past_present_share_buffer or past_length is not None:
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    if len(qkv_hidden_sizes) not in (0, 3):
        raise ModelError(f"qkv_hidden_sizes needs three sizes, not {listed(qkv_hidden_sizes)}")
    parts = qkv_hidden_sizes or 3
    products = [x @ part for part in weights.split(parts, -1)]
    if bias is not None:
        products = [y + part for y, part in zip(products, bias.split(parts, 0), strict=True)]
    q, k, v = map(attrs.heads_of, products)
    cached: index.Index = 0
    if past is not None:
        past_keys, past_values = (half.squeeze([0]) for half in past.split([1, 1], 0))
        k, v, cached = concat([past_keys, k], 2), concat([past_values, v], 2), past.shape[3]
    y = attrs.attend(q, k, v, mask, attrs.with_causal_mask(attention_bias, q, k, cached))
    if 1 not in node.used_outputs:
        return [y]
    return [y, concat([k.unsqueeze([0]), v.unsqueeze([0])], 0)]


@converts_fused("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    attrs: AttentionAttributes,
) -> list[Tensor]:
    """Keys and values with four axes are in heads already, and have had their bias."""
    if k is None or v is None:
        raise UnsupportedError("packed queries, keys and values are not supported")
    if past_length is not None or cache_indirection is not None:
        raise UnsupportedError("a cache that is shared with the next step is not supported")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value go together")
    if bias is not None:
        hidden = q.shape[-1]
        of_q, of_k, of_v = bias.split([hidden, hidden, bias.size - 2 * hidden], 0)
        q, k, v = (q + of_q, k, v) if k.rank == 4 else (q + of_q, k + of_k, v + of_v)
    q = attrs.heads_of(q)
    k, v = (k, v) if k.rank == 4 else (attrs.heads_of(k), attrs.heads_of(v))
    cached: index.Index = 0
    if past_key is not None and past_value is not None:
        k, v, cached = concat([past_key, k], 2), concat([past_value, v], 2), past_key.shape[2]
    return [attrs.attend(q, k, v, mask, attrs.with_causal_mask(attention_bias, q, k, cached)), k, v]
