"""Class probabilities from those of each pair of classes, as libsvm computes them.

This is the second method of Wu, Lin and Weng: minimize `p' Q p` one class at a time. It stops far
from the exact solution, so its steps and its stopping rule are part of the answer.
"""

from __future__ import annotations

import numpy as np

from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn.builder import Tensor, concat, constant, equal, full, iota, where
from nnopt.dialects.nn.control_builder import repeat, repeat_while

MAX_SWEEPS = 100
TOLERANCE = 0.005


def coupled_probabilities(wins: Tensor, count: int) -> Tensor:
    """`wins[row, pair]` is the chance of a pair's first class. The pairs are in lexical order."""
    rows, dtype = wins.shape[0], wins.dtype
    first, second = np.triu_indices(count, 1)
    places = np.full((count, count), 2 * len(first))
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    wins = wins.transpose([1, 0])  # With the rows last, every step is on whole vectors.
    chances = concat([wins, 1 - wins, full([1, rows], 0, dtype)], axis=0)
    ahead, behind = (chances.take(constant(x, I64)) for x in (places, places.T))
    diagonal = (behind * behind).reduce("sum", 1)
    q = where(constant(np.eye(count)[..., None], BOOL), diagonal, -behind * ahead)

    def sweep(_: Tensor, sweeps: Tensor, p: Tensor) -> list[Tensor]:
        qp = (q * p).reduce("sum", 1).squeeze([1])
        pqp = (p * qp).reduce("sum", 0)
        is_open = abs(qp - pqp).reduce("max", 0) >= TOLERANCE / count

        def improve(i: Tensor, p: Tensor, qp: Tensor, pqp: Tensor) -> list[Tensor]:
            own, slope = diagonal.take(i), qp.take(i)
            step = where(is_open, (pqp - slope) / own, 0)
            growth, is_own = 1 + step, equal(iota(count), i).unsqueeze([1])
            return [
                where(is_own, p + step, p) / growth,
                (qp + step * q.take(i)) / growth,
                (pqp + step * (step * own + 2 * slope)) / growth / growth,
            ]

        goes_on = is_open.reduce("max", 1).reshape(()) & (sweeps < MAX_SWEEPS)
        return [goes_on, sweeps + 1, repeat(count, [p, qp, pqp], improve)[0]]

    start = [constant(True), constant(1, I64), full([count, rows], 1 / count, dtype)]
    return repeat_while(start, sweep)[2].transpose([1, 0])
