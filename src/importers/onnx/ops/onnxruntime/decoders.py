"""The operators of the domain com.microsoft that onnxruntime-genai builds language models from."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    concat,
    constant,
    equal,
    iota,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, with_shape
from nnopt.dialects.nn.decompositions.kv_caches import KvCache
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops import attention
from nnopt.importers.onnx.ops.attention import UNBOUNDED, attend_in_groups, heads_first, join_heads
from nnopt.importers.onnx.registry import OnnxNode, converts_fused
from nnopt.importers.onnx.windows import Ints
from nnopt.importers.registry import AttributeGroup


@converts_fused("com.microsoft.RotaryEmbedding", ignores=["is_packed_batching", "scale"])
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """A single position is that of each text's first token. onnxruntime ignores `scale`."""
    if x.rank not in (3, 4) or cos_cache.rank != 2:
        raise ModelError("the input must have three or four axes, and the caches two")
    if positions.rank < 2:
        positions = (positions.reshape(()) + iota(x.shape[-2])).unsqueeze([0])
    return attention.rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        checked_from_start(positions, cos_cache.shape[0]),
        interleaved=interleaved,
        num_heads=num_heads or _count_heads(x, cos_cache),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _count_heads(x: Tensor, cache: Tensor) -> int:
    """Without `num_heads`, whole heads are rotated, so the cache tells their size."""
    return index.static_size(x.shape[2] // (2 * cache.shape[1])) if x.rank == 3 else 0


@converts_fused("com.microsoft.MRotaryEmbedding", ignores=["is_packed_batching"])
def multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    mrope_section: Ints,
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has a time, a row and a column, and each frequency goes by one of the three."""
    if len(mrope_section) != 3 or positions.rank != 3 or cos_cache.rank != 2:
        raise ModelError("it takes three sections, positions of rank 3 and caches of rank 2")
    frequency, (times, rows, columns) = iota(cos_cache.shape[1]), mrope_section
    if mrope_layout:
        by_row = equal(frequency % 3, 1) & (frequency < 3 * rows)
        by_column = equal(frequency % 3, 2) & (frequency < 3 * columns)
    else:
        by_row, by_column = frequency >= times, frequency >= times + rows
    inside = checked_from_start(positions, cos_cache.shape[0])
    cos, sin = (
        where(by_column, each[2], where(by_row, each[1], each[0])) * scale
        for each in (cos_cache.take(inside), sin_cache.take(inside))
    )
    return attention.rotary_embedding(
        x,
        cos,
        sin,
        interleaved=interleaved,
        num_heads=num_heads or _count_heads(x, cos_cache),
        rotary_embedding_dim=rotary_embedding_dim,
    )


@dataclass(frozen=True, kw_only=True)
class GroupAttributes(AttributeGroup):
    num_heads: int
    kv_num_heads: int
    causal: int = 1
    do_rotary: int = 0
    local_window_size: int = UNBOUNDED
    """A query sees this many keys, including its own."""
    qk_output: int = 0
    rotary_interleaved: int = 0
    scale: float = 0.0
    sliding_window_cache: int = 0
    smooth_softmax: int = 0
    softcap: float = 0.0

    def heads_of(self, q: Tensor, k: Tensor | None, v: Tensor | None) -> list[Tensor]:
        """Without keys and values, the queries' heads are followed by theirs."""
        if k is not None and v is not None:
            shared = (heads_first(x, self.kv_num_heads, "kv_num_heads") for x in (k, v))
            return [heads_first(q, self.num_heads, "num_heads"), *shared]
        if k is not None or v is not None:
            raise ModelError("key and value go together")
        counts = [self.num_heads, self.kv_num_heads, self.kv_num_heads]
        return heads_first(q, sum(counts), "num_heads").split(counts, 1)

    def visible(self, keys: Tensor, queries: Tensor, ends: Tensor) -> Tensor:
        """Compare the positions of keys and queries. A text's keys stop at its end."""
        if not self.causal:
            return keys < ends
        earlier = keys <= minimum(queries, ends - 1)
        return earlier & (keys > queries - self.local_window_size) if self.has_window else earlier

    @property
    def has_window(self) -> bool:
        return self.local_window_size >= 0


@converts_fused(
    "com.microsoft.GroupQueryAttention", ignores=["kv_cache_bit_width", "qk_norm_epsilon"]
)
def group_query_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    query_counts: Tensor | None = None,
    *,
    attrs: GroupAttributes,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    """Each text has a length of its own, and its new rows follow its old ones in the cache."""
    if k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError("a quantized cache is not supported; build the model without one")
    if q_norm or k_norm:
        raise UnsupportedError("its norms are for onnxruntime's GPU providers; build for a CPU")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value go together")
    if past_key is not None:  # A cache of 16 bits can be updated in place only in its own type.
        past_key, past_value = (x for x in node.inputs[3:5] if isinstance(x, Tensor))
    q, k, v = attrs.heads_of(q, k, v)
    batch, heads, queries, _ = q.shape
    (total,) = node.sizes(total_length.reshape(()), "total_sequence_length")

    def per_text(counts: Tensor) -> Tensor:
        return counts.reshape([batch]).cast(I64).along(0, 4)

    ends = checked_from_start(per_text(last_positions), total) + 1
    added = size_value(k.shape[2]) if query_counts is None else per_text(query_counts)
    starts = maximum(ends - added, 0)
    places = starts + iota(queries).unsqueeze([1])
    if attrs.do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        turns = places.reshape([batch, queries])
        if position_ids is not None:  # Of a first prompt, only the first position counts.
            given = with_shape(position_ids, turns.shape, "position_ids")
            is_first = equal(size_value(total), size_value(queries))
            turns = where(is_first, given[:1, :1] + iota(queries), given)
        q, k = (_rotated(x, turns, cos_cache, sin_cache, attrs) for x in (q, k))

    if attrs.sliding_window_cache:
        if past_key is None or attrs.local_window_size < 1:
            raise ModelError("sliding_window_cache needs a cache and a local_window_size")
        cache = KvCache.sliding(starts, ends, past_key.shape[2], queries, attrs.local_window_size)
    elif all(x is not None and node.context.is_shared(x) for x in (past_key, past_value)):
        assert past_key is not None
        all_end = equal(ends, size_value(total)).reduce("min", range(4))
        is_even = node.context.assumptions.hope(all_end, "no text is shorter than the mask")
        cache = KvCache.reserved(starts, None if is_even else ends, past_key.shape[2], total)
    elif past_key is not None and _only_appends(node, past_key, k, starts, total):
        cache = KvCache.appending(starts, past_key.shape[2] + k.shape[2])
    else:
        capacity = total if past_key is None else index.maximum(total, past_key.shape[2])
        cache = KvCache.growing(starts, capacity, total)
    (k, present_key), (v, present_value) = cache.extend(past_key, k), cache.extend(past_value, v)

    bias = constant(0, q.dtype)
    if attention_bias is not None:
        bias = cache.columns_of(_with_rank_four(attention_bias, queries, total))
    bias = where(attrs.visible(cache.positions, places, ends), bias, -math.inf)
    keys = k.shape[2]
    if head_sink is not None or attrs.smooth_softmax > 0:
        sink = constant(0, q.dtype) if head_sink is None else with_shape(head_sink, [heads], "sink")
        k, v, bias = _with_sink(k, v, bias, sink)
    stages = attend_in_groups(
        node,
        q,
        k,
        v,
        bias,
        scale=attrs.scale or None,
        softcap=attrs.softcap,
        may_hide_all=attrs.has_window,
    )
    results = [join_heads(stages.output), present_key, present_value]
    if attrs.qk_output not in (1, 2):
        return results
    shown = stages.weights if attrs.qk_output == 2 else where(bias > -math.inf, stages.biased, 0)
    return [*results, shown.narrow(3, 0, keys)]


def _only_appends(node: OnnxNode, past: Tensor, new: Tensor, starts: Tensor, total: Index) -> bool:
    """Unless some texts of a batch are padded, a stream's cache can grow in place."""
    if not node.context.is_state(past) or isinstance(held := past.shape[2], int):
        return False
    is_next = equal(size_value(total), size_value(held + new.shape[2]))
    follows = (equal(starts, size_value(held)) & is_next).reduce("min", range(4))
    return node.context.assumptions.hope(follows, "every text's new rows follow the whole cache")


def _rotated(x: Tensor, turns: Tensor, cos: Tensor, sin: Tensor, attrs: GroupAttributes) -> Tensor:
    return rotary_embedding(
        x,
        turns,
        cos,
        sin,
        interleaved=attrs.rotary_interleaved,
        rotary_embedding_dim=2 * index.static_size(cos.shape[-1]),
    )


def _with_rank_four(bias: Tensor, queries: Index, total: Index) -> Tensor:
    if bias.rank != 4:
        raise ModelError(f"attention_bias must have four axes, not {listed(bias.shape)}")
    return with_shape(bias, [*bias.shape[:2], queries, total], "attention_bias")


def _with_sink(k: Tensor, v: Tensor, bias: Tensor, sink: Tensor) -> list[Tensor]:
    """A sink takes a share of each softmax. It acts as one more key, whose value is zero."""
    sink = sink.along(1, 4)
    rows = nn.Requirements().broadcast(bias.shape[:3], (1, *sink.shape[:2]))
    columns = [bias.broadcast([*rows, k.shape[2]]), sink.broadcast([*rows, 1])]
    return [pad_axis(k, 2, 0, 1), pad_axis(v, 2, 0, 1), concat(columns, 3)]
