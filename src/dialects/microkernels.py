"""The microkernel of a core that multiplies pairs of halfwords in its general registers.

LLVM cannot keep a tile in all fourteen of a Cortex-M's registers and load it with `ldm`. So the
inner loops of a product are one function, whose instructions we choose. This file says what that
function computes, which tiles fit and what they cost. Schedules and emitters both go by it.

A word of four weights takes two instructions to widen. A *scaled* microkernel needs only one. It
stores the weights `u, v` as the halfword `256u + v`, whose low byte is `v`. For the inputs `a, b`,

    a * (256u + v) + (256b - a + 127) * v = 256 * (au + bv) + 127v

The second input just fits 16 bits, and is the halfword of `a` and `b` with its low 7 bits flipped.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from nnopt.dialects.dots import I8, I16, WORD
from nnopt.dialects.dtypes import BY_NAME, NAMES, DType
from nnopt.dialects.index import Index, Shape, linearize

STEP = WORD
"""One step of the sum takes a word of each filter's weights, which are bytes."""

REGISTERS = 12
"""This many are left beside the pointers to the inputs and to the weights."""

SCALE_BITS, PAIR_BIAS = 8, 127
FLIPPED_BITS = PAIR_BIAS << 16 | PAIR_BIAS
"""Flipping these in a word of inputs gives the second factors of both its pairs."""

PANEL_COST = 17
"""This prices the five instructions that end a panel, less a cycle for each sum that they store."""


BATCHED_STEPS = 32
"""A batched microkernel has no loop over its steps, so their number is limited."""


class Form(StrEnum):
    PLAIN = "plain"
    SCALED = "scaled"
    BATCHED = "batched"
    """Each panel has inputs of its own. The weights are i16, in the inputs' order."""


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
    form: Form = Form.PLAIN

    PREFIX: ClassVar = "nnopt.microkernel."

    @property
    def symbol(self) -> str:
        words = [self.rows, self.columns, self.steps, NAMES[self.input], self.form]
        return self.PREFIX + ".".join(map(str, words))

    @staticmethod
    def named(symbol: str) -> Microkernel | None:
        if not symbol.startswith(Microkernel.PREFIX):
            return None
        rows, columns, steps, dtype, form = symbol.removeprefix(Microkernel.PREFIX).split(".")
        return Microkernel(int(rows), int(columns), int(steps), BY_NAME[dtype], Form(form))

    @property
    def is_scaled(self) -> bool:
        return self.form == Form.SCALED

    @property
    def is_batched(self) -> bool:
        return self.form == Form.BATCHED

    @property
    def weights(self) -> DType:
        return I8 if self.form == Form.PLAIN else I16

    @property
    def is_widened(self) -> bool:
        return self.input == I16

    @property
    def input_shape(self) -> Shape:
        return (self.steps, 2, self.rows, 2) if self.is_widened else (self.steps, STEP)

    def input_position(self, row: Index, step: Index, byte: Index) -> Shape:
        return (step, byte % 2, row, byte // 2) if self.is_widened else (step, byte)

    def input_offset(self, panel: Index, row: Index, step: Index, byte: Index) -> Index:
        start = panel * self.steps * self.rows * STEP if self.is_batched else 0
        return start + linearize(self.input_position(row, step, byte), self.input_shape)

    def weight_offset(self, panel: Index, step: Index, column: Index, byte: Index) -> Index:
        start = (panel * self.steps + step) * self.columns + column
        if self.is_scaled:
            return 2 * start + byte // 2
        return STEP * start + (2 * (byte % 2) + byte // 2 if self.is_batched else byte)

    @property
    def operand_registers(self) -> int:
        """The others hold the sums, and a pair of weights unless that is widened in place."""
        return REGISTERS - self.rows * self.columns - (self.form == Form.PLAIN)

    @property
    def holds_whole_step(self) -> bool:
        """Whether a step's inputs are all loaded at once. Otherwise its weights are."""
        return self.rows == 1 or 2 * self.rows + self.columns <= self.operand_registers

    @property
    def input_registers(self) -> int:
        return self.rows * (2 if self.holds_whole_step else 1)

    @property
    def weights_per_load(self) -> int:
        return min(self.operand_registers - self.input_registers, self.columns)

    @property
    def fits(self) -> bool:
        if self.is_batched:
            has_room = 2 * (self.rows + self.columns) <= self.operand_registers
            return has_room and self.is_widened and self.steps <= BATCHED_STEPS
        least = 1 if self.holds_whole_step else self.columns
        return self.weights_per_load >= least and (self.is_widened or self.rows == 1)

    @property
    def cost(self) -> int:
        """Adds the instructions of a panel of bytes to their cycles on a Cortex-M4.

        A load takes a cycle more than it has words, and all other instructions take one.
        """
        tile = self.rows * self.columns
        loads = -(-self.columns // self.weights_per_load) + (1 if self.holds_whole_step else 2)
        words = self.columns + (2 * self.rows if self.is_widened else 1)
        widening = self.columns * (1 if self.is_scaled else 2) + (0 if self.is_widened else 2)
        return self.steps * (2 * (loads + widening + 2 * tile) + words) + PANEL_COST + tile
