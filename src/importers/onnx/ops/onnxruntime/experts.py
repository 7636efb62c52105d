"""Mixtures of experts, in the domain com.microsoft.

A loop goes over the experts, and each multiplies only the tokens that were routed to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, I64
from nnopt.dialects.nn.builder import Tensor, build, full, iota, maximum, minimum, where
from nnopt.dialects.nn.control_builder import choose, repeat
from nnopt.dialects.nn.decompositions.addressing import scatter_distinct, true_positions, with_shape
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.ops.arithmetic import gelu, swish
from nnopt.importers.onnx.ops.onnxruntime.block_weights import unpacked
from nnopt.importers.onnx.ops.onnxruntime.fused import plus
from nnopt.importers.onnx.registry import converts_fused
from nnopt.importers.registry import AttributeGroup

Layer = Callable[[Tensor, Tensor], Tensor]
"""A layer maps some tokens and the number of an expert to that expert's products."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: build(nn.ReluOp, x),
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}


@dataclass(frozen=True, kw_only=True)
class ExpertAttributes(AttributeGroup):
    k: int = 1
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    use_sparse_mixer: int = 0

    def activated(self, x: Tensor) -> Tensor:
        if self.activation_type in _ACTIVATIONS:
            return _ACTIVATIONS[self.activation_type](x)
        if (self.activation_type, self.swiglu_fusion) != ("swiglu", 1):
            raise UnsupportedError(f"'{self.activation_type}' is not supported in this layout")
        gate, linear = (minimum(x[:, first::2], self.swiglu_limit) for first in (0, 1))
        linear = maximum(linear, -self.swiglu_limit) + self.activation_beta
        return swish(gate, alpha=self.activation_alpha) * linear

    def routes(self, logits: Tensor, normalizes: bool) -> tuple[Tensor, Tensor]:
        """Returns which experts each token goes to, and their weights. Earlier experts win ties."""
        own, others, number = logits.unsqueeze([2]), logits.unsqueeze([1]), iota(logits.shape[1])
        beaten = where(number < number.unsqueeze([1]), others >= own, others > own)
        chosen = beaten.cast(I64).reduce("sum", [2]).squeeze([2]) < self.k
        scores = where(chosen, logits, -math.inf) if normalizes else logits
        return chosen, build(nn.SoftmaxOp, scores, axis=1)

    def mix(self, x: Tensor, logits: Tensor, up: Layer, down: Layer, normalizes: bool) -> Tensor:
        if self.use_sparse_mixer:
            raise UnsupportedError("use_sparse_mixer is not supported")
        if x.rank < 2 or logits.rank != 2:
            raise ModelError("the input needs two or three axes, and the router's logits two")
        tokens = x.reshape([index.product(x.shape[:-1]), x.shape[-1]])
        logits = with_shape(logits, [tokens.shape[0], logits.shape[1]], "router's logits")
        chosen, weights = self.routes(logits, normalizes)

        def add_expert(expert: Tensor, total: Tensor) -> list[Tensor]:
            routed = chosen.take(expert, 1)

            def work() -> list[Tensor]:
                rows = true_positions(routed)
                y = down(self.activated(up(tokens.take(rows), expert)), expert)
                y *= weights.take(expert, 1).take(rows).unsqueeze([1])
                return [scatter_distinct(total, rows, y, "add")]

            return choose(routed.reduce("max", [0]), work, lambda: [total])

        (total,) = repeat(logits.shape[1], [full(tokens.shape, 0, x.dtype)], add_expert)
        return total.reshape(x.shape)


def _layer(weights_of: Callable[[Tensor], Tensor], bias: Tensor | None) -> Layer:
    return lambda x, n: plus(x @ weights_of(n).transpose([1, 0]), bias and bias.take(n))


@converts_fused("com.microsoft.MoE")
def mixture(
    x: Tensor,
    logits: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    *,
    attrs: ExpertAttributes,
) -> Tensor:
    layers = _layer(up.take, up_bias), _layer(down.take, down_bias)
    return attrs.mix(x, logits, *layers, bool(attrs.normalize_routing_weights))


@converts_fused("com.microsoft.QMoE", ignores=["accuracy_level", "weights_prepacked"])
def quantized_mixture(
    x: Tensor,
    logits: Tensor,
    up: Tensor,
    up_scales: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor,
    down_bias: Tensor | None = None,
    *,
    attrs: ExpertAttributes,
    block_size: int = 0,
    expert_weight_bits: int = 4,
) -> Tensor:
    """The scales' shape tells the blocks. As in onnxruntime, the routing is always normalized."""

    def decoder(packed: Tensor, scales: Tensor) -> Callable[[Tensor], Tensor]:
        def decode(expert: Tensor) -> Tensor:
            codes, steps = unpacked(packed.take(expert), expert_weight_bits), scales.take(expert)
            rows, blocks = codes.shape[0], steps.size // codes.shape[0]
            if block_size > 0 and blocks != 1:
                message = (
                    f"rows of {codes.shape[1]} weights are not {blocks} blocks of {block_size}"
                )
                nn.Requirements().equal(codes.shape[1], blocks * block_size, message)
            values = codes.reshape([rows, blocks, codes.shape[1] // blocks]).cast(F32)
            centred = values - (1 << expert_weight_bits - 1)
            return (centred * steps.reshape([rows, blocks, 1])).reshape(codes.shape)

        return decode

    layers = _layer(decoder(up, up_scales), up_bias), _layer(decoder(down, down_scales), down_bias)
    return attrs.mix(x, logits, *layers, normalizes=True)
