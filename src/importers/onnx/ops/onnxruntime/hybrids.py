"""The operators of com.microsoft for language models that mix attention with recurrent layers."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, exp, full, size_value, sqrt
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.arithmetic import softplus
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops.attention import split_heads
from nnopt.importers.onnx.ops.convolutions import causal_conv_with_state
from nnopt.importers.onnx.ops.norms import rms_normalization
from nnopt.importers.onnx.registry import OnnxNode, converts_fused

_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


def _refuse_window(state_window: int) -> None:
    if state_window:
        raise UnsupportedError("state_window is not supported; build the model without it")


@converts_fused("com.microsoft.CausalConvWithState")
def causal_conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    _refuse_window(state_window)
    if ndim != 1:
        raise UnsupportedError(f"an ndim of {ndim} is not supported")
    return causal_conv_with_state(
        node, x, weights, bias, past_state, activation=activation, dilation=dilation
    )


@converts_fused("com.microsoft.GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + with_shape(y, x.shape, "addend") * with_shape(gate, [*x.shape[:-1], 1], "gate")


@converts_fused("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many elements as `scale` has is normalized by itself."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise ModelError(f"'{activation}' is not an activation")
    groups = x.reshape([*x.shape[:-1], x.shape[-1] // scale.size, scale.size])
    opening = build(nn.SigmoidOp, gate := with_shape(gate, x.shape, "gate"))
    y = rms_normalization(groups, scale, epsilon=epsilon).reshape(x.shape)
    return y * (opening if activation == "sigmoid" else gate * opening)


@converts_fused("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Tensor, bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    decay = decay_scale * softplus(a + bias)
    return [decay] if b is None else [decay, build(nn.SigmoidOp, b)]


@converts_fused("com.microsoft.LinearAttention", ignores=["chunk_size"])
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """Each head's state is a matrix that maps keys to values."""
    _refuse_window(state_window)
    if update_rule not in _UPDATE_RULES:
        raise ModelError(f"update_rule must be one of {', '.join(_UPDATE_RULES)}")
    if ("gated" in update_rule and decay is None) or ("delta" in update_rule and rate is None):
        raise ModelError(f"the rule '{update_rule}' lacks its decay or its beta")
    if {q.rank, k.rank, v.rank} != {3}:
        raise ModelError("query, key and value must have three axes")
    q, v = split_heads(q, q_num_heads, "q_num_heads"), split_heads(v, kv_num_heads, "kv_num_heads")
    (batch, length, _, depth), heads = q.shape, max(q_num_heads, kv_num_heads)
    k = _repeated(k.reshape([batch, length, k.shape[2] // depth, depth]), kv_num_heads)
    q = _repeated(q, heads).reshape([batch, length, kv_num_heads, heads // kv_num_heads, depth])
    shape = [batch, kv_num_heads, depth, v.shape[3]]

    def step(time: Tensor, memory: Tensor) -> list[Tensor]:
        key, value = (x.take(time, 1).unsqueeze([2]) for x in (k, v))
        if decay is not None and "gated" in update_rule:
            logs = decay.take(time, 1)
            memory *= exp(logs).reshape([batch, kv_num_heads, logs.shape[1] // kv_num_heads, 1])
        if rate is not None and "delta" in update_rule:
            value = (value - key @ memory) * rate.take(time, 1).unsqueeze([2, 3])
        memory += key.move_axis(2, 3) * value
        return [memory, q.take(time, 1) @ memory]

    initial = full(shape, 0, v.dtype) if state is None else with_shape(state, shape, "state")
    final, rows = repeat(length, [initial], step)
    y = rows.move_axis(0, 1).reshape([batch, length, heads * v.shape[3]])
    return [y * (scale or 1 / sqrt(size_value(depth, y.dtype))), final]


def _repeated(x: Tensor, heads: Index) -> Tensor:
    """Repeats each head of [batch, sequence, heads, size] until there are so many."""
    batch, length, own, size = x.shape
    nn.Requirements().equal(heads % own, 0, f"{heads} heads cannot share {own} equally")
    copies = x.unsqueeze([3]).broadcast([batch, length, own, heads // own, size])
    return copies.reshape([batch, length, heads, size])
