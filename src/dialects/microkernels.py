"""The microkernel of a core that multiplies pairs of halfwords in its general registers.

LLVM cannot keep a tile in all fourteen of a Cortex-M's registers and load it with `ldm`. So the
inner loops of a product are one function, whose instructions we choose. This file says what that
function computes, which tiles fit and what they cost. Schedules and emitters both go by it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nnopt.dialects.dots import I16, WORD
from nnopt.dialects.dtypes import BY_NAME, NAMES, DType
from nnopt.dialects.index import Index, Shape

STEP = WORD
"""One step of the sum takes a word of each filter's weights, which are bytes."""

REGISTERS = 12
"""This many are left beside the pointers to the inputs and to the weights."""


@dataclass(frozen=True)
class Microkernel:
    """A function `(inputs, weights, sums, panels)` that multiplies some rows by panels of columns.

    `sums[panel, column, row]` adds up the products of `weights[panel, step, column, byte]` and the
    row's input for that step and byte. `sxtb16` widens every other byte of a word, so inputs of
    i16 lie in that order. Bytes, of which there is one row, lie in their own order.
    """

    rows: int
    columns: int
    steps: int
    input: DType

    PREFIX: ClassVar = "nnopt.microkernel."

    @property
    def symbol(self) -> str:
        return f"{self.PREFIX}{self.rows}.{self.columns}.{self.steps}.{NAMES[self.input]}"

    @staticmethod
    def named(symbol: str) -> Microkernel | None:
        if not symbol.startswith(Microkernel.PREFIX):
            return None
        rows, columns, steps, dtype = symbol.removeprefix(Microkernel.PREFIX).split(".")
        return Microkernel(int(rows), int(columns), int(steps), BY_NAME[dtype])

    @property
    def is_widened(self) -> bool:
        return self.input == I16

    @property
    def input_shape(self) -> Shape:
        return (self.steps, 2, self.rows, 2) if self.is_widened else (self.steps, STEP)

    def input_position(self, row: Index, step: Index, byte: Index) -> Shape:
        return (step, byte % 2, row, byte // 2) if self.is_widened else (step, byte)

    @property
    def spare_registers(self) -> int:
        """These hold operands. The others hold the sums, and one pair of widened weights."""
        return REGISTERS - self.rows * self.columns - 1

    @property
    def holds_whole_step(self) -> bool:
        """Whether a step's inputs are all loaded at once. Otherwise its weights are."""
        return (
            not self.is_widened
            or 2 * self.rows + self.columns <= self.spare_registers
            or (self.rows == 1)
        )

    @property
    def weights_per_load(self) -> int:
        held = self.rows * (2 if self.holds_whole_step else 1)
        return min(self.spare_registers - held, self.columns)

    @property
    def fits(self) -> bool:
        least = 1 if self.holds_whole_step else self.columns
        return self.weights_per_load >= least and (self.is_widened or self.rows == 1)

    @property
    def cost(self) -> int:
        """Adds the instructions of one panel to their cycles on a Cortex-M4.

        A load takes a cycle more than it has words, and all other instructions take one.
        """
        loads = -(-self.columns // self.weights_per_load) + (1 if self.holds_whole_step else 2)
        words = self.columns + (2 * self.rows if self.is_widened else 1)
        arithmetic = 2 * self.columns * (self.rows + 1) + (0 if self.is_widened else 2)
        return self.steps * (2 * (loads + arithmetic) + words) + 17 + self.rows * self.columns
