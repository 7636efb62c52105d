"""SVDF: a dense layer whose last few results are kept, and filtered over time."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects.dtypes import I32
from nnopt.dialects.nn.builder import Tensor, concat, constant
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.integer_products import integer_conv, integer_matmul
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.dialects.nn.decompositions.requantization import Rounding, requantize
from nnopt.dialects.nn.known_values import constant_name, constant_value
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
        """With the ages first, the shift is one long copy, and vectors run across the filters."""
        by_age = old.reshape([batch, filters, memory]).transpose([0, 2, 1])
        return concat([by_age.narrow(1, 1, memory - 1), newest.unsqueeze([1])], 1)

    features, units = features.transposed(1, 0), filters // rank
    if not (x.qparams and features.qparams and taps.qparams and state.qparams):
        newest = times_weights(Matmul(), x.real(), features, None, asymmetric)
        if x.quantization is not None:
            node.float_reasons[node.name] = "an integer SVDF needs one scale for each operand"
        history = shifted(state.real(), newest)
        terms = (history * taps.real().transpose([1, 0])).reshape([batch, memory, units, rank])
        total = terms.reduce("sum", [1, 3]).squeeze([1, 3])
        return [activated(total + bias.real() if bias else total, squash), history.move_axis(1, 2)]

    sums = integer_matmul(x.tensor, x.qparams.zero_point, features.tensor, 0)
    to_state = x.qparams.scale * features.qparams.scale / state.qparams.scale
    if node.is_micro:  # It saturates before it adds the zero point, so the result may wrap.
        steps = requantize(sums, to_state, replace(state.qparams, zero_point=0), Rounding.LITERT)
        newest = steps + state.qparams.zero_point
    else:
        newest = requantize(sums, to_state, state.qparams, Rounding.LITERT)
    history = shifted(state.tensor, newest)
    offsets = with_shape(bias.tensor, [units], "bias").cast(I32) if bias else None
    # Each unit is one group of a convolution whose window covers the whole memory.
    window = Window((memory,), (1,), (1,), (0, 0)).parameters
    total = integer_conv(
        *(history, state.qparams.zero_point, _by_unit(taps.tensor, rank), 0, offsets),
        **window,
        groups=units,
        channels_last=True,
    ).squeeze([1])
    to_result = state.qparams.scale * taps.qparams.scale / node.qparams.scale
    # The integer kernel applies no activation: the result's range stands in for a ReLU.
    return [requantize(total, to_result, node.qparams, Rounding.LITERT), history.move_axis(1, 2)]


def _by_unit(taps: Tensor, rank: int) -> Tensor:
    """Group the filters. Constants fold at once, so that their sums can go into the bias."""
    if (known := constant_value(taps.value)) is None:
        return taps.reshape([-1, rank, taps.shape[1]])
    return constant(known.reshape(-1, rank, known.shape[1]), name=constant_name(taps.value))
