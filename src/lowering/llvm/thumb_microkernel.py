"""Choosing the instructions and registers of a `Microkernel`, for Arm's DSP extension.

This is one step for 3 rows by 2 columns. Its 19 instructions do 24 multiply-adds:

    ldm    weights!, {w0, w1}
    ldm    inputs!, {x0, x1, x2}
    sxtb16 pair, w0
    smlad  s0, x0, pair, s0          ; likewise for x1 and x2, and all four again for w1
    ldm    inputs!, {x0, x1, x2}
    sxtb16 pair, w0, ror #8
    ...

A scaled one multiplies by `w0` as it is, and then widens it in place, which leaves 17.
No register is left for a counter, so the loops compare their pointers with limits on the stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from nnopt.dialects.dtypes import U8
from nnopt.dialects.microkernels import PAIR_BIAS, STEP, Microkernel
from nnopt.lowering.llvm import thumb
from nnopt.lowering.llvm.thumb import Instruction

INPUTS, WEIGHTS, SUMS, END, LIMIT = 0, 1, 2, 3, 12
"""The arguments arrive in the first four. The last is the inputs' pointer when the loop is over."""

_SAVED = range(4, LIMIT + 1)
_FREE = (*range(2, 13), thumb.LR)

FRAME_BYTES = 4 * len((INPUTS, SUMS, END, *_SAVED, thumb.LR))
"""A microkernel takes this much stack, which LLVM knows nothing of."""

LOOP_BYTES = 400
"""A loop of this size spends 3% on its test, and stays in a flash cache of 1 KB with its caller."""


def thumb_code(kernel: Microkernel) -> tuple[int, ...]:
    """Returns the halfwords of the whole function."""
    write = _batched_step if kernel.is_batched else _step
    first, step = (_halfwords(write(kernel, is_first)) for is_first in (True, False))
    unrolled, trips = _unrolling(kernel.steps - 1, max(LOOP_BYTES // (2 * len(step)), 1))
    if kernel.is_batched:
        unrolled = trips = 0
    # Reloading the inputs' pointer starts each panel at the same inputs.
    reloaded = [SUMS, END] if kernel.is_batched else [INPUTS, SUMS, END]
    frame = [*reloaded, *_SAVED, thumb.LR]
    entry = [*_end_of_sums(kernel)]
    panel = first + step * (kernel.steps - 1 - unrolled * trips)
    if trips:
        entry += [*_add_constant(LIMIT, INPUTS, _input_bytes(kernel))]
        limit = thumb.load_from_stack(SUMS, frame.index(LIMIT))
        panel += _repeated(step * unrolled + limit + thumb.compare(INPUTS, SUMS))
    finish = [
        thumb.peek(reloaded),
        thumb.store_and_advance(SUMS, _sums(kernel)),
        thumb.store_to_stack(SUMS, frame.index(SUMS)),
        thumb.compare(SUMS, END),
    ]
    leave = thumb.drop(len(reloaded)) + thumb.load_and_advance(thumb.SP, [*_SAVED, thumb.PC])
    return _halfwords([*entry, thumb.push(frame)]) + _repeated(panel + _halfwords(finish)) + leave


def _step(kernel: Microkernel, is_first: bool) -> Iterator[Instruction]:
    """The operands take the low registers, with which a load is only one halfword long."""
    rows, held, count = kernel.rows, kernel.input_registers, kernel.weights_per_load
    inputs, weights, spare = _FREE[:held], _FREE[held : held + count], _FREE[held + count]
    sums = _sums(kernel)

    def multiply(column: int, word: int, parity: int) -> Iterator[Instruction]:
        pair = word if kernel.is_scaled else spare
        if parity or not kernel.is_scaled:
            yield thumb.widen_pair(pair, word, 0 if kernel.is_scaled else parity)
        for row in range(rows):
            total, x = sums[column * rows + row], inputs[(parity * rows + row) % held]
            yield thumb.multiply_pairs(total, x, pair, None if is_first and not parity else total)

    if not kernel.is_widened:
        yield from _widen_inputs(kernel, *inputs)
    elif kernel.holds_whole_step:
        yield thumb.load_and_advance(INPUTS, inputs)
    for start in range(0, kernel.columns, count):
        words = weights[: kernel.columns - start]
        yield thumb.load_and_advance(WEIGHTS, words)
        for parity in range(2):
            if not kernel.holds_whole_step:
                yield thumb.load_and_advance(INPUTS, inputs)
            for column, word in enumerate(words, start):
                yield from multiply(column, word, parity)


def _batched_step(kernel: Microkernel, is_first: bool) -> Iterator[Instruction]:
    rows, held, sums = kernel.rows, 2 * kernel.rows, _sums(kernel)
    inputs, weights = _FREE[:held], _FREE[held : held + 2 * kernel.columns]
    yield thumb.load_and_advance(INPUTS, inputs)
    yield thumb.load_and_advance(WEIGHTS, weights)
    for parity, column, row in itertools.product(*map(range, (2, kernel.columns, rows))):
        x, w = inputs[parity * rows + row], weights[2 * column + parity]
        total = sums[column * rows + row]
        yield thumb.multiply_pairs(total, x, w, None if is_first and not parity else total)


def _widen_inputs(kernel: Microkernel, even: int, odd: int) -> Iterator[Instruction]:
    yield thumb.load_and_advance(INPUTS, [odd])
    yield thumb.widen_pair(even, odd, 0, is_signed=kernel.input != U8)
    if kernel.is_scaled:
        yield thumb.flip_low_bytes(odd, PAIR_BIAS)
    else:
        yield thumb.widen_pair(odd, odd, 1, is_signed=kernel.input != U8)


def _sums(kernel: Microkernel) -> Sequence[int]:
    return _FREE[-kernel.rows * kernel.columns :]


def _unrolling(steps: int, most: int) -> tuple[int, int]:
    """Returns the steps in the loop and its trips. The steps left over come before it."""
    options = [(count, steps // count) for count in range(most, most // 2, -1)]
    unrolled, trips = min(options, key=lambda x: x[0] + steps % x[0])
    return (unrolled, trips) if trips > 1 else (0, 0)


def _input_bytes(kernel: Microkernel) -> int:
    return kernel.steps * STEP * kernel.rows * kernel.input.itemsize


def _end_of_sums(kernel: Microkernel) -> Iterator[Instruction]:
    """The count of panels arrives where this leaves its result."""
    yield thumb.move_halfword(LIMIT, 4 * kernel.rows * kernel.columns, is_top=False)
    yield thumb.multiply_add(END, END, LIMIT, SUMS)


def _add_constant(result: int, register: int, value: int) -> Iterator[Instruction]:
    top, bottom = divmod(value, 1 << 16)
    yield thumb.move_halfword(result, bottom, is_top=False)
    if top:
        yield thumb.move_halfword(result, top, is_top=True)
    yield thumb.add(result, register)


def _repeated(body: tuple[int, ...]) -> tuple[int, ...]:
    """The body ends in a comparison, and runs until that finds its registers equal."""
    return body + thumb.branch_back_if_unequal(len(body))


def _halfwords(instructions: Iterator[Instruction] | Sequence[Instruction]) -> tuple[int, ...]:
    return tuple(halfword for instruction in instructions for halfword in instruction)
