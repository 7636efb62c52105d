"""How large a rounding error each element of a self-test's vectors may have.

A sum that cancels has the error of its terms, and a small probability only one of its own size.
Runs with noise in every op that rounds tell the two apart, as they do for `verify`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F64, U8, Array
from nnopt.dialects.nn.interpreter.reference import Evaluator, Step
from nnopt.dialects.nn.rounding import Inexactness, Jitter, Leeway
from nnopt.errors import InputError

_SEEDS = 3

_MARGIN = 64 / 1e-4
"""At the default tolerance, an element may be off by 64 times the most that noise moved it."""

_UNBOUNDED = 255

Spreads = dict[SSAValue, Array]


@dataclass
class _NoisyRun(Evaluator):
    noise: Jitter = field(kw_only=True)
    rounding_of: Callable[[nn.TensorOp], Inexactness | None] = field(kw_only=True)

    def op(self, op: Operation, operands: list[Array]) -> list[Array]:
        if isinstance(op, nn.TensorOp):
            return [self.noise.evaluate(op, self.rounding_of(op), operands, self.sizes)]
        return super().op(op, operands)


@np.errstate(all="ignore")
def spreads_of(graph: nn.Graph, inputs: Sequence[Array], exact: Sequence[Step]) -> Spreads:
    """Find how far noise moves each element of the float tensors among the `exact` results.

    There are none if noise could flip a narrow value, which spreads at random, or prolong a loop.
    """
    floats = {
        value: array
        for op, arrays in exact
        for value, array in zip(op.results, arrays, strict=True)
        if array.dtype.kind == "f" and not isinstance(op, nn.ConstantOp)
    }
    if not floats or any(isinstance(op, nn.WhileOp) or _narrows(op) for op in graph.block.walk()):
        return {}
    spreads, rounding_of = Spreads(), cache(Inexactness.of)
    for run in range(2 * _SEEDS):
        noise, steps = Jitter(Leeway(), 0, run // 2, mirrored=run % 2 == 1), list[Step]()
        with suppress(InputError):  # Noise may fail one of the model's own checks.
            evaluator = _NoisyRun({**FIRST_RUN}, noise=noise, rounding_of=rounding_of)
            evaluator.block(graph.block, inputs, steps)
        for op, arrays in steps:
            for value, array in zip(op.results, arrays, strict=True):
                if value in floats:
                    moved = abs(array - floats[value])
                    spreads[value] = np.maximum(moved, spreads.get(value, 0))
    return spreads


@np.errstate(all="ignore")
def scale_exponents(values: Array, spread: Array | None) -> Array:
    """Give each element the byte `e` such that its tolerance is a share of `2 ** (e - 127)`."""
    if spread is None:
        return np.full(values.shape, _UNBOUNDED, U8)
    exponents = np.ceil(np.log2(abs(values.astype(F64)) + _MARGIN * spread.astype(F64))) + 127
    return np.asarray(np.nan_to_num(exponents, nan=_UNBOUNDED).clip(0, _UNBOUNDED), U8)


def _narrows(op: Operation) -> bool:
    if not isinstance(op, nn.TensorOp) or op.type.dtype.itemsize > 2 or op.type.dtype.kind == "b":
        return False
    return any(nn.type_of(operand).dtype.kind == "f" for operand in op.operands)
