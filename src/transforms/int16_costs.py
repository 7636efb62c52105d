"""The cost model that chooses between float32, int16 and Winograd for a layer.

Like Winograd's, it counts in multiply-adds of a float32 matrix product that runs at full speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects import dots, index, nn
from nnopt.dialects.dots import I16
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.winograd import FETCH, product_cost, winograd_cost

Layer = nn.ConvOp | nn.MatmulOp

ELEMENT = 12
"""This is the cost of scaling one element of the input."""
ROW = 2000
"""This is the cost of a row's two reductions across lanes, its square root and its division."""
RESCALE = 4
"""This is the cost of making a float of one sum."""
SCORE = 18
"""This is the cost of making a float of one score of attention, and of scaling its weight."""
EQUALIZE = 30
"""This is the cost of evening out the channels, for one element of the keys or the values."""
START = 30_000
"""This is the cost of running one more kernel."""

MIN_CROSSED = 256
"""With a shorter sum, or fewer columns, the corrections cost what crossing saves."""

MIN_COLUMNS = 16
"""A narrower layer does not fill the lanes of a register tile."""


def int16_speedup(machine: Machine | GpuMachine) -> float:
    """An instruction that needs an addition after it gains nothing on AVX-512's two ports."""
    dot = dots.fastest(machine, I16, I16)
    if dot is None or isinstance(machine, GpuMachine):
        return 1
    return dot.speed if dot.accumulates or machine.vector_bytes < 64 else 1


@dataclass(frozen=True)
class Int16Costs:
    speedup: float
    everywhere: bool
    has_spare_adders: bool

    def crosses(self, op: Layer) -> bool:
        """Tells whether a layer gains from `crossed_matmul`, which needs a plain matrix product."""
        if isinstance(op, nn.ConvOp):
            window = nn.type_of(op.weights).shape[2:]
            if {*window, *op.strides.data} != {1} or {*op.pads.data} != {0}:
                return False
        depth, columns = (index.size_hint(x.shape[-1]) for x in (nn.type_of(op.input), op.type))
        is_large = min(depth, columns) >= MIN_CROSSED or self.everywhere
        return self.has_spare_adders and depth % (4 * nn.RUN) == 0 and is_large

    def pays(self, x: Tensor, ops: Sequence[Layer], shared: bool = False) -> bool:
        """Tells whether layers gain from int16. With `shared`, another pays for scaling `x`."""
        cost = 0 if shared else scaling_cost(x.shape)
        return self.everywhere or (self.speedup > 1 and sum(map(self._saving, ops)) > cost)

    def pays_for_attention(self, scores: nn.MatmulOp, mix: nn.MatmulOp) -> bool:
        """Keys and values are rearranged as well as scaled, which costs about as much again."""
        queries, keys, values = map(Tensor, (scores.input, scores.weights, mix.weights))
        depth = index.size_hint(queries.shape[-1] + values.shape[-1])
        saving = index.size_hint(scores.type.size) * (depth * (1 - 1 / self.speedup) - SCORE)
        cost = scaling_cost(queries.shape) + 2 * scaling_cost(values.shape)
        cost += 2 * scaling_cost((*keys.shape[:-2], keys.shape[-1], keys.shape[-2]))
        cost += EQUALIZE * index.size_hint(keys.size + values.size)
        return self.everywhere or saving > cost

    def _saving(self, op: Layer) -> float:
        columns, depth = (index.size_hint(x.shape[-1]) for x in (op.type, nn.type_of(op.input)))
        weights = index.size_hint(nn.type_of(op.weights).size)
        if min(columns, depth) < MIN_COLUMNS:
            return 0
        products = index.size_hint(op.type.size) // columns * weights
        before = product_cost(products, FETCH * weights)
        if isinstance(op, nn.ConvOp):
            before = min(before, winograd_cost(op))
        after = product_cost(products / self.speedup, FETCH * weights / 2)
        return before - after - RESCALE * products / depth


def scaling_cost(shape: Shape) -> float:
    rows = index.size_hint(index.product(shape[:-1]))
    return START + rows * (ROW + ELEMENT * index.size_hint(shape[-1]))
