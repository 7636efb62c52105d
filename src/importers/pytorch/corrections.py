"""Rewrites of the operators to which PyTorch's ONNX exporter gives another meaning than PyTorch.

A correction is written in PyTorch, with the operator's own signature. It is traced on the node's
fake operands, and that trace takes the node's place.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from nnopt.errors import UnsupportedError

aten, functional = torch.ops.aten, torch.nn.functional

_PADDING_MASK = 1

Correction = Callable[..., Any]

_CORRECTIONS: dict[Any, tuple[Correction, Callable[[Node], object]]] = {}


def corrected(module: GraphModule) -> GraphModule:
    """Copy a graph and its subgraphs, with the corrections made."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(result.named_children()):
        if isinstance(child, GraphModule):
            setattr(result, name, corrected(child))
    for node in list(result.graph.nodes):
        if (fault := _MISTRANSLATED.get(node.target)) and fault[1](node):
            raise UnsupportedError(
                f"PyTorch's ONNX exporter cannot translate {node.target} with {fault[0]}"
            )
        correction, applies = _CORRECTIONS.get(node.target, (None, bool))
        if correction and applies(node):
            _replace(node, correction)
    result.recompile()
    return result


def _replace(node: Node, correction: Correction) -> None:
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    operands = node.all_input_nodes
    if correction is _as_strided:  # It addresses the memory behind any views.
        operands = list(dict.fromkeys([_base(node.args[0]), *operands]))

    def traced(*values: Any) -> Any:
        known = dict(zip(operands, values, strict=True))
        arguments = (known[x] if isinstance(x, Node) else x for x in leaves)
        args, kwargs = structure.unflatten(arguments)
        results = correction(*values[: correction is _as_strided], *args, **kwargs)
        if _is_in_place(node) and results is not args[0]:
            results = args[0].copy_(results)
        return tuple(map(_strided_like, _listed(results), _listed(node.meta["val"])))

    with operands[0].meta["val"].fake_mode, enable_python_dispatcher():
        trace = make_fx(traced)(*(x.meta["val"] for x in operands)).graph
    trace.eliminate_dead_code()
    graph = node.graph
    with graph.inserting_before(node):
        inputs = dict(zip(trace.find_nodes(op="placeholder"), operands, strict=True))
        results = graph.graph_copy(trace, inputs)
    is_tuple = isinstance(node.meta["val"], tuple | list)
    for old in list(node.users) if is_tuple else [node]:
        if old.users:
            old.replace_all_uses_with(results[old.args[1] if is_tuple else 0])
        graph.erase_node(old)
    if is_tuple:
        graph.erase_node(node)


def _is_in_place(node: Node) -> bool:
    return bool(node.target.overloadpacket.__name__.endswith("_"))


def _listed(results: Any) -> Any:
    return results if isinstance(results, tuple | list) else [results]


def _strided_like(result: Tensor, like: Tensor | None) -> Tensor:
    """Later views rely on the order of the original result's axes in memory."""
    if like is None or result.dim() != like.dim() or result.dim_order() == like.dim_order():
        return result
    order = like.dim_order()
    return result.permute(order).contiguous().permute(inverse_of(order))


def inverse_of(order: Any) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _corrects(*operators: Any, when: Callable[[Node], object] = bool) -> Callable[[Any], Any]:
    def register(correction: Correction) -> Correction:
        _CORRECTIONS.update(dict.fromkeys(operators, (correction, when)))
        return correction

    return register


def _has(argument: str) -> Callable[[Node], object]:
    """Make a test of whether a node gives this argument a true value."""

    def value_in(node: Node) -> object:
        names = (x.name for x in node.target._schema.arguments)
        return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(argument)

    return value_in


def _stretches_unevenly(node: Node) -> bool:
    scales, sizes = (
        node.args[3:],
        zip(node.args[0].meta["val"].shape[2:], node.args[1], strict=True),
    )
    pairs = zip(scales, sizes, strict=False)
    return not node.args[2] and any(k and k * old != new for k, (old, new) in pairs)


_SCALES = "a scale factor that gives a fractional size", _stretches_unevenly

_MISTRANSLATED = {
    aten.allclose.default: ("equal_nan", _has("equal_nan")),
    aten.multinomial.default: (
        "several samples without replacement",
        lambda node: node.args[1] != 1 and not _has("replacement")(node),
    ),
    aten.upsample_linear1d.default: _SCALES,
    aten.upsample_bilinear2d.default: _SCALES,
    aten.upsample_bicubic2d.default: _SCALES,
    aten.upsample_trilinear3d.default: _SCALES,
    aten._upsample_bilinear2d_aa.default: _SCALES,
    aten._upsample_bicubic2d_aa.default: _SCALES,
}
"""The exporter would ignore these settings, and we have no correction for them."""


@_corrects(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The exporter takes only four axes, omits dropout, and gets wholly masked rows wrong."""
    if enable_gqa and (group := query.size(-3) // key.size(-3)) != 1:
        key, value = (_repeated_heads(x, group) for x in (key, value))
    scores = query @ key.transpose(-1, -2)
    if scale is None and not isinstance(query.size(-1), int):
        scores = scores * torch.scalar_tensor(query.size(-1), dtype=torch.float64).rsqrt()
    else:
        scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size) for size in scores.shape[-2:])
        scores = scores + _additive(rows[:, None] >= columns, scores.dtype)
    if attn_mask is not None:
        mask = _additive(attn_mask, scores.dtype)
        is_blind = mask.amax(-1, keepdim=True) == -math.inf
        scores = scores + torch.where(is_blind, 0, mask)
    probabilities = scores.softmax(-1)
    if dropout_p:
        probabilities = aten.native_dropout(probabilities, dropout_p, True)[0]
    result = probabilities @ value
    return result if attn_mask is None else torch.where(is_blind, 0, result)


def _repeated_heads(x: Tensor, group: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], group, *x.shape[-2:]).flatten(-4, -3)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(dtype)


@_corrects(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, p: float = 0.0, causal: bool = False, **named: Any
) -> tuple[Tensor]:
    """Only a backward pass uses the second result."""
    return (_attention(query, key, value, dropout_p=p, is_causal=causal, enable_gqa=True, **named),)


@_corrects(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, ...]:
    """The exporter lacks this and the next, which PyTorch's layers use when they only infer."""
    parts = map(functional.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores + _additive(~hidden.bool(), scores.dtype)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return (result, weights.mean(1) if average_weights else weights)[: 1 + need_weights]


@_corrects(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    attention, (use_gelu, norm_first, epsilon) = args[:6], args[6:9]
    norms, dense = (args[9:11], args[11:13]), (args[13:15], args[15:17])
    mask, mask_type = (*args[17:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _multi_head_attention(y, y, y, *attention, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *dense[0])), *dense[1])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], weight, bias, epsilon)
    return x


@_corrects(aten._native_batch_norm_legit_functional.default, when=lambda node: node.args[5])
def _functional_batch_norm(*args: Any) -> Any:
    """The exporter ignores training mode."""
    return torch._decomp.decompositions._native_batch_norm_legit_functional(*args)


@_corrects(aten.batch_norm.default, when=lambda node: node.args[5] and node.args[3] is not None)
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
) -> Any:
    result, _, _, *statistics = _functional_batch_norm(x, weight, bias, mean, variance, *rest[:3])
    mean.copy_(statistics[0])
    variance.copy_(statistics[1])
    return result


@_corrects(aten.instance_norm.default, when=lambda node: node.args[5] and node.args[3] is not None)
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
) -> Any:
    """The exporter does not update the running statistics."""
    momentum, epsilon, cells = rest[1], rest[2], x.flatten(2)
    mean.lerp_(cells.mean(2).mean(0), momentum)
    variance.lerp_(cells.var(2).mean(0), momentum)
    return functional.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


@_corrects(aten.avg_pool2d.default, aten.avg_pool3d.default, when=_has("divisor_override"))
def _pool_with_divisor(
    x: Tensor, window: Any, strides: Any, pads: Any, ceil: bool, with_pads: bool, divisor: int
) -> Tensor:
    """The exporter ignores the divisor. Zeros stand for all that a window finds outside."""
    pool = aten.avg_pool3d if len(window) == 3 else aten.avg_pool2d
    counts = pool(x, window, strides, pads, ceil).shape[-len(window) :]
    steps = strides or window
    axes = zip(x.shape[-len(window) :], counts, window, steps, pads, strict=True)
    sides = [(pad, (n - 1) * step + k - size - pad) for size, n, k, step, pad in axes]
    padded = functional.pad(x, [side for pair in reversed(sides) for side in pair])
    return pool(padded, window, steps) * (math.prod(window) / divisor)


@_corrects(
    aten.scatter_reduce.two, aten.scatter_reduce_.two, when=lambda node: node.args[4] == "mean"
)
def _scatter_mean(
    x: Tensor, dim: int, index: Tensor, new: Tensor, _: str, *, include_self: bool = True
) -> Tensor:
    """The exporter overwrites where it should average."""
    new = new[tuple(map(slice, index.shape))]
    sums = x.scatter_reduce(dim, index, new, "sum", include_self=include_self)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(new))
    rounding = None if x.is_floating_point() else "floor"
    return sums.div(counts.clamp(min=1), rounding_mode=rounding)


@_corrects(aten.cross_entropy_loss.default, when=_has("label_smoothing"))
def _smoothed_cross_entropy(*args: Any, **kwargs: Any) -> Any:
    """The exporter ignores the smoothing."""
    return aten.cross_entropy_loss.default.decompose(*args, **kwargs)


@_corrects(aten.copy.default)
def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The exporter does not broadcast the source."""
    return source.to(destination.dtype).expand(destination.shape).clone()


@_corrects(aten.copy_.default, when=lambda node: isinstance(node.args[1], Node))
def _copy_in_place(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return destination.copy_(source.expand(destination.shape))


@_corrects(aten.as_strided.default)
def _as_strided(base: Tensor, x: Tensor, sizes: Any, strides: Any, offset: Any = None) -> Tensor:
    """The exporter takes every tensor to be contiguous, and to start where its memory does."""
    start = x.storage_offset() if offset is None else offset
    return _memory(base).as_strided(sizes, strides, start - base.storage_offset())


@_corrects(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, new: Tensor, sizes: Any, strides: Any, offset: Any = 0
) -> Tensor:
    """The exporter lacks this, which stands for an update of inputs that share memory."""
    memory, order = _memory(x), x.dim_order()
    positions = torch.arange(memory.numel()).as_strided(sizes, strides, offset)
    updated = memory.index_put((positions.reshape(-1),), new.reshape(-1))
    return updated.view(x.permute(order).shape).permute(inverse_of(order))


def _memory(x: Tensor) -> Tensor:
    if not (ordered := x.permute(x.dim_order())).is_contiguous():
        raise UnsupportedError("as_strided of an input with gaps in it is not supported")
    return ordered.view(-1)


def _base(node: Node) -> Node:
    while getattr(node.target, "is_view", False):
        source = node.args[0]
        if source.meta["val"].untyped_storage() is not node.meta["val"].untyped_storage():
            break  # `reshape` and `contiguous` count as views, though they may copy.
        node = source
    return node
