"""Attention, with its masks and caches, and rotary position embeddings."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL, I64, DType, widened
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, iota, size_value, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.attention import Attention, attend, rotate_pairs
from nnopt.dialects.nn.decompositions.quantization import widen
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.tensors import element_type

UNBOUNDED = -1


def split_heads(x: Tensor, heads: int, attribute: str) -> Tensor:
    """[batch, sequence, hidden] as [batch, sequence, heads, size]."""
    if heads < 1:
        raise ModelError(f"inputs with three axes need a positive {attribute}")
    batch, length, hidden = x.shape
    nn.Requirements().equal(hidden % heads, 0, f"a size of {hidden} does not make {heads} heads")
    return x.reshape([batch, length, heads, hidden // heads])


def heads_first(x: Tensor, heads: int, attribute: str) -> Tensor:
    """Turn [batch, sequence, hidden] into [batch, heads, sequence, size]."""
    if x.rank != 3:
        raise ModelError(f"expected batch, sequence and hidden size, not {listed(x.shape)}")
    return split_heads(x, heads, attribute).move_axis(2, 1)


def join_heads(x: Tensor) -> Tensor:
    """Turn [batch, heads, sequence, size] into [batch, sequence, hidden]."""
    batch, heads, length, size = x.shape
    return x.move_axis(1, 2).reshape([batch, length, heads * size])


def attend_in_groups(
    node: OnnxNode, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any
) -> Attention:
    """Call `attend` on four axes, where several query heads may share a head of keys."""
    batch, heads, queries, _ = q.shape
    shared = functools.partial(_grouped, groups=_count_groups(node, q, k), heads=heads)
    bias = bias and shared(bias.unsqueeze(range(4 - bias.rank)))
    stages = vars(attend(shared(q), shared(k), shared(v), bias, **options)).values()
    return Attention(*(x.reshape([batch, heads, queries, x.shape[-1]]) for x in stages))


@converts("Attention", takes=Takes.NARROW)
def attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = UNBOUNDED,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = UNBOUNDED,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    if {q.rank, k.rank, v.rank} not in ({3}, {4}):
        raise ModelError("query, key and value must all have three axes, or all have four")
    if qk_matmul_output_mode not in range(4):
        raise ModelError(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    if min(left_window_size, right_window_size) < UNBOUNDED:
        raise ModelError("a window size must be -1 or more")
    joined, dtype = q.rank == 3, widened(q.dtype)
    if joined:
        q = heads_first(q, q_num_heads, "q_num_heads")
        k, v = (heads_first(x, kv_num_heads, "kv_num_heads") for x in (k, v))

    batch, heads, queries, _ = q.shape
    offset = constant(0, I64)
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or key_counts is not None:
            raise ModelError("past_key and past_value go together, and without nonpad_kv_seqlen")
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
        offset = size_value(past_key.shape[2])
    elif key_counts is not None:
        key_counts = with_shape(key_counts, [batch], "nonpad_kv_seqlen").cast(I64).along(0, 4)
        offset = key_counts - size_value(queries)

    scores = (batch, heads, queries, k.shape[2])
    reach = (left_window_size, 0 if is_causal else right_window_size)
    bias = None if mask is None else _mask_as_bias(node, mask, scores, dtype)
    if (visible := visible_keys(scores, offset, *reach, key_counts)) is not None:
        bias = where(visible, constant(0, dtype) if bias is None else bias, -math.inf)

    stages = attend_in_groups(
        node,
        widen(q),
        widen(k),
        v.cast(dtype),
        bias,
        scale=scale,
        softcap=softcap,
        softmax_dtype=element_type(softmax_precision) if softmax_precision else None,
        may_hide_all=mask is not None or key_counts is not None or left_window_size != UNBOUNDED,
    )
    y = join_heads(stages.output) if joined else stages.output
    shown = (stages.scaled, stages.capped, stages.biased, stages.weights)[qk_matmul_output_mode]
    return [y.declared_as(q.dtype), k, v, shown.declared_as(q.dtype)]


def _mask_as_bias(node: OnnxNode, mask: Tensor, scores: Shape, dtype: DType) -> Tensor:
    bias = where(mask, constant(0, dtype), -math.inf) if mask.dtype == BOOL else mask.cast(dtype)
    if node.opset >= 24 and bias.rank and bias.shape[-1] != scores[-1]:
        # The keys past the end of a short mask are hidden. Before, a size of 1 would broadcast.
        missing = index.maximum(scores[-1] - bias.shape[-1], 0)
        bias = build(nn.PadOp, bias, pads=(0,) * (2 * bias.rank - 1) + (missing,), fill=-math.inf)
    message = f"the mask {listed(mask.shape)} does not suit scores of shape {listed(scores)}"
    nn.Requirements().broadcasts_to(bias.shape, scores, message)
    return bias


def visible_keys(
    scores: Shape, offset: Tensor, before: int, after: int, key_counts: Tensor | None
) -> Tensor | None:
    """Return the mask of visible keys, or None for all. The first query is at `offset`."""
    key, query = iota(scores[3]), iota(scores[2]).unsqueeze([1]) + offset
    conditions = [] if key_counts is None else [key < key_counts]
    if before != UNBOUNDED:
        conditions.append(key >= query - min(before, MAX_ELEMENTS))
    if after != UNBOUNDED:
        conditions.append(key <= query + min(after, MAX_ELEMENTS))
    return functools.reduce(operator.and_, conditions) if conditions else None


def _count_groups(node: OnnxNode, q: Tensor, k: Tensor) -> int | None:
    """Count the groups of query heads that share a key head, unless broadcasting suffices."""
    if k.shape[1] in (1, q.shape[1]):
        return None
    heads, groups = node.static([q.shape[1], k.shape[1]], "number of heads")
    if groups == 0 or heads % groups:
        raise ModelError(f"{heads} query heads cannot share {groups} key heads equally")
    return groups


def _grouped(x: Tensor, groups: int | None, heads: Index) -> Tensor:
    """The axis of heads as two, groups and members, so that keys broadcast and are not copied."""
    if groups is None:
        return x
    if x.shape[1] in (1, groups):
        return x.unsqueeze([2])
    each = x.broadcast(nn.replaced(x.shape, 1, heads))
    return each.reshape(nn.replaced(x.shape, 1, groups, heads // groups))


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if x.rank not in (3, 4):
        raise ModelError(f"the input must have three or four axes, not {listed(x.shape)}")
    heads, head_axis = (x, 1) if x.rank == 4 else (split_heads(x, num_heads, "num_heads"), 2)
    size = heads.shape[3]
    turned = rotary_embedding_dim or size
    message = f"{turned} of a head's {size} elements cannot be rotated in pairs"
    nn.Requirements().equal(turned % 2, 0, message)
    nn.Requirements().at_most(index.maximum(-turned, turned - size), 0, message)

    def per_token(cache: Tensor) -> Tensor:
        rows = cache if position_ids is None else cache.take(position_ids)
        if rows.rank != 3:
            raise ModelError("the caches need two axes with position_ids, and three without")
        return with_shape(rows, (*rows.shape[:2], turned // 2), "cache").unsqueeze([head_axis])

    front = heads if turned == size else heads.narrow(3, 0, turned)
    y = rotate_pairs(front, per_token(cos_cache), per_token(sin_cache), bool(interleaved))
    if turned != size:
        y = concat([y, heads.narrow(3, turned, size - turned)], 3)
    return y.reshape(x.shape)
