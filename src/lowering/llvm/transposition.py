"""Transposing a square of vectors in registers, which takes a tenth of the time of gathers."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import IrBuilder


def column_of(
    function: IrBuilder, square: Hashable, row: Callable[[int], Value], lanes: int, column: int
) -> Value:
    """One column of a square with the given rows. Its columns share their shuffles.

    With the rows laid end to end, a column is every `lanes`-th element. Each round of shuffles
    keeps every other element, the even or the odd ones as one bit of the column's number says.
    """

    def vector(step: int, number: int) -> Value:
        """Returns one vector of the sequence that takes every `step`-th element."""

        def make() -> Value:
            if step == 1:
                return row(number)
            first, second = (vector(step // 2, 2 * number + half) for half in (0, 1))
            return function.shuffle(first, range(column // (step // 2) % 2, 2 * lanes, 2), second)

        return function.once((square, step, column % step, number), make)

    return vector(lanes, 0)
