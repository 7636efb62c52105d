"""SVDF: a dense layer whose last few results are kept, and filtered over time."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects.dtypes import I32
from nnopt.dialects.nn.builder import Tensor, concat
from nnopt.dialects.nn.decompositions.integer_products import integer_matmul
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor, Rounding, requantize
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.products import Matmul, times_weights
from nnopt.importers.tflite.registry import TFLiteNode, converts
from nnopt.importers.tflite.scope import activated


@converts("SVDF", takes=Takes.OPERANDS)
def svdf(
    node: TFLiteNode,
    x: Operand,
    features: Operand,
    taps: Operand,
    bias: Operand | None,
    state: Operand,
    *,
    rank: int,
    squash: str,
    asymmetric: bool,
) -> list[Tensor]:
    """`features` is [filters, inputs] and `taps` [filters, memory]. A unit adds `rank` filters."""
    for operand, role in ((x, "input"), (features, "feature weights"), (taps, "time weights")):
        require_rank(operand.tensor, 2, role)
    batch, (filters, memory) = x.tensor.shape[0], node.static(taps.tensor.shape, "memory")
    if rank < 1 or filters % rank or not memory:
        raise ModelError(f"{filters} filters with a memory of {memory} do not suit rank {rank}")

    def shifted(old: Tensor, newest: Tensor) -> Tensor:
        kept = old.reshape([batch, filters, memory]).narrow(2, 1, memory - 1)
        return concat([kept, newest.unsqueeze([2])], 2)

    def by_unit(terms: Tensor) -> Tensor:
        return (
            terms.reshape([batch, filters // rank, rank * memory]).reduce("sum", [2]).squeeze([2])
        )

    features = features.transposed(1, 0)
    if not (x.qparams and features.qparams and taps.qparams and state.qparams):
        history = shifted(
            state.real(), times_weights(Matmul(), x.real(), features, None, asymmetric)
        )
        total = by_unit(history * taps.real())
        return [activated(total + bias.real() if bias else total, squash), history]

    sums = integer_matmul(x.tensor, x.qparams.zero_point, features.tensor, 0)
    to_state = x.qparams.scale * features.qparams.scale / state.qparams.scale
    if node.is_micro:  # It saturates before it adds the zero point, so the result may wrap.
        steps = requantize(sums, to_state, replace(state.qparams, zero_point=0), Rounding.LITERT)
        newest = steps + state.qparams.zero_point
    else:
        newest = requantize(sums, to_state, state.qparams, Rounding.LITERT)
    history = shifted(state.tensor, newest)
    total = by_unit(QuantizedTensor(history, state.qparams).centred() * taps.tensor.cast(I32))
    total = total + bias.tensor.cast(I32) if bias else total
    to_result = state.qparams.scale * taps.qparams.scale / node.qparams.scale
    # The integer kernel applies no activation: the result's range stands in for a ReLU.
    return [requantize(total, to_result, node.qparams, Rounding.LITERT), history]
