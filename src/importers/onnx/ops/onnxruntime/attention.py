"""The attention operators of the domain com.microsoft that optimized transformers have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, concat, constant, iota, size_value, stack, where
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, take_along, with_shape
from nnopt.dialects.nn.decompositions.attention import Attention, attend
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops.attention import heads_first, join_heads
from nnopt.importers.onnx.ops.onnxruntime.quantized import matmul_to_float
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
        return heads_first(x, self.num_heads, "num_heads")

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
    ) -> Attention:
        """`k` and `v` include any cached rows."""
        batch, heads, queries, _ = q.shape
        scores = (batch, heads, queries, k.shape[2])
        if bias is not None:
            nn.Requirements().broadcasts_to(bias.shape, scores)
        if mask is not None:
            penalty = self._penalty(mask, scores, q.dtype)
            bias = penalty if bias is None else penalty + bias
        return attend(q, k, v, bias, scale=self.scale or None, may_hide_all=False)

    def attend_to_self(
        self,
        node: OnnxNode,
        projections: Sequence[Tensor],
        mask: Tensor | None,
        past: Tensor | None,
        bias: Tensor | None,
    ) -> list[Tensor]:
        """Return the result and the new cache, which stacks the keys on the values."""
        q, k, v = map(self.heads_of, projections)
        cached: index.Index = 0
        if past is not None:
            if past.rank != 5:
                raise ModelError(f"the cache must have five axes, not {listed(past.shape)}")
            past_keys, past_values = (half.squeeze([0]) for half in past.split([1, 1], 0))
            k, v, cached = concat([past_keys, k], 2), concat([past_values, v], 2), past.shape[3]
        bias = self.with_causal_mask(bias, q, k, cached)
        y = join_heads(self.attend(q, k, v, mask, bias).output)
        return [y, stack([k, v])] if 1 in node.used_outputs else [y]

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
    """It projects its own queries, keys and values."""
    _refuse_gpu_forms(do_rotary, past_present_share_buffer or past_length is not None)
    if len(qkv_hidden_sizes) not in (0, 3):
        raise ModelError(f"qkv_hidden_sizes needs three sizes, not {listed(qkv_hidden_sizes)}")
    parts = qkv_hidden_sizes or 3
    products = [x @ part for part in weights.split(parts, -1)]
    if bias is not None:
        products = [y + part for y, part in zip(products, bias.split(parts, 0), strict=True)]
    return attrs.attend_to_self(node, products, mask, past, attention_bias)


@converts_fused("com.microsoft.QAttention")
def quantized_attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    attrs: AttentionAttributes,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    """Only the projection is in integers."""
    _refuse_gpu_forms(do_rotary, past_present_share_buffer)
    y = matmul_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return attrs.attend_to_self(node, y.split(3, -1), mask, past, None)


def _refuse_gpu_forms(rotates: int, shares_buffer: int) -> None:
    if rotates or shares_buffer:
        raise UnsupportedError(
            "do_rotary and past_present_share_buffer are for onnxruntime's GPU providers; "
            "optimize the model for a CPU"
        )


@converts_fused("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    attrs: AttentionAttributes,
) -> list[Tensor]:
    """Keys and values with four axes are in heads already, and have had their bias."""
    q, k, v = _unpacked(q, k, v)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value go together")
    if bias is not None:
        hidden = q.shape[-1]
        of_q, of_k, of_v = bias.split([hidden, hidden, bias.size - 2 * hidden], 0)
        q, k, v = (q + of_q, k, v) if k.rank == 4 else (q + of_q, k + of_k, v + of_v)
    q = attrs.heads_of(q)
    k, v = (k, v) if k.rank == 4 else (attrs.heads_of(k), attrs.heads_of(v))
    cached: index.Index = 0
    present: Sequence[Tensor] = [k, v]
    if past_key is not None and past_value is not None:
        pairs, cached = [(past_key, k), (past_value, v)], past_key.shape[2]
        if past_length is None:
            k, v = present = [concat(pair, 2) for pair in pairs]
        else:
            (cached,) = node.sizes(past_length.reshape(()), "past_sequence_length")
            (k, v), present = zip(
                *(_in_buffer(*pair, cached, beams) for pair in pairs), strict=True
            )
    stages = attrs.attend(q, k, v, mask, attrs.with_causal_mask(attention_bias, q, k, cached))
    return [join_heads(stages.output), *present, stages.biased]


@converts_fused(
    "com.microsoft.DecoderMaskedMultiHeadAttention",
    ignores=["output_qk", "past_present_share_buffer"],
)
def decoder_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    beams: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    attrs: AttentionAttributes,
) -> list[Tensor]:
    """This is MultiHeadAttention for one token, with its inputs in another order."""
    caches = past_key, past_value, past_length, beams
    return multi_head_attention(node, q, k, v, bias, mask, attention_bias, *caches, attrs=attrs)


def _in_buffer(
    buffer: Tensor, new: Tensor, cached: index.Index, beams: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the rows that a step sees, and the buffer with the `new` ones after those `cached`.

    In a beam search, `beams` says for each beam and position which beam's row is meant.
    """
    end, (texts, _, capacity, _) = cached + new.shape[2], buffer.shape
    nn.Requirements().at_most(end, capacity, f"the cache has room for only {capacity} rows")
    old = buffer.narrow(2, 0, cached)
    present = concat([old, new, buffer.narrow(2, end, capacity - end)], 2)
    if beams is not None:
        batch, width = beams.shape[:2]
        beams = checked_from_start(beams.narrow(2, 0, cached), width)
        sources = beams + iota(batch).along(0, 3) * size_value(width)
        old = take_along(old, sources.reshape([texts, 1, cached, 1]).broadcast(old.shape), 0)
    return concat([old, new], 2), present


def _unpacked(q: Tensor, k: Tensor | None, v: Tensor | None) -> Sequence[Tensor]:
    """Take apart an input of [batch, sequence, heads, parts, size] that stands for several."""
    if k is not None and v is not None:
        return q, k, v
    packed, alone = (q, []) if k is None else (k, [q])
    if packed.rank != 5 or v is not None:
        raise ModelError("the keys or the values are missing")
    batch, length, heads, _, size = packed.shape
    parts = packed.split([1] * (3 - len(alone)), 3)
    return [*alone, *(x.reshape([batch, length, heads * size]) for x in parts)]
