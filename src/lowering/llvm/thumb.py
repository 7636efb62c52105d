"""The encodings of the few Thumb-2 instructions that a microkernel needs.

llvmlite has no assembler for Arm, so inline assembly is not to be had. Each function gives one
instruction's halfwords, as the Armv7-M Architecture Reference Manual lays them out.
"""

from __future__ import annotations

from collections.abc import Sequence

Instruction = tuple[int, ...]

SP, LR, PC = 13, 14, 15


def _mask(registers: Sequence[int]) -> int:
    assert list(registers) == sorted(set(registers)), "the lowest register has the lowest address"
    return sum(1 << register for register in registers)


def load_and_advance(base: int, registers: Sequence[int]) -> Instruction:
    """`ldmia base!, {registers}`, or else `ldr register, [base], #4`, which may be unaligned."""
    if len(registers) == 1:
        return 0xF850 | base, registers[0] << 12 | 0xB04
    if max(base, *registers) < 8:
        return (0xC800 | base << 8 | _mask(registers),)
    return 0xE8B0 | base, _mask(registers)


def store_and_advance(base: int, registers: Sequence[int]) -> Instruction:
    """`stmia base!, {registers}`, or else `str register, [base], #4`"""
    if len(registers) == 1:
        return 0xF840 | base, registers[0] << 12 | 0xB04
    return 0xE8A0 | base, _mask(registers)


def push(registers: Sequence[int]) -> Instruction:
    return 0xE920 | SP, _mask(registers)


def peek(registers: Sequence[int]) -> Instruction:
    """`ldm sp, {registers}`"""
    return 0xE890 | SP, _mask(registers)


def drop(words: int) -> Instruction:
    """`add sp, #4 * words`"""
    return (0xB000 | words,)


def load_from_stack(register: int, slot: int) -> Instruction:
    return (0x9800 | register << 8 | slot,) if register < 8 else (0xF8DD, register << 12 | 4 * slot)


def store_to_stack(register: int, slot: int) -> Instruction:
    return (0x9000 | register << 8 | slot,) if register < 8 else (0xF8CD, register << 12 | 4 * slot)


def move_halfword(register: int, value: int, is_top: bool) -> Instruction:
    """`movt` or `movw`"""
    first = (0xF2C0 if is_top else 0xF240) | (value >> 11 & 1) << 10 | value >> 12
    return first, (value >> 8 & 7) << 12 | register << 8 | value & 0xFF


def add(register: int, other: int) -> Instruction:
    return (0x4400 | (register & 8) << 4 | other << 3 | register & 7,)


def multiply_add(result: int, a: int, b: int, total: int) -> Instruction:
    return 0xFB00 | a, total << 12 | result << 8 | b


def compare(a: int, b: int) -> Instruction:
    return (0x4280 | b << 3 | a,) if max(a, b) < 8 else (0x4500 | (a & 8) << 4 | b << 3 | a & 7,)


def branch_back_if_unequal(halfwords: int) -> Instruction:
    """`bne` to the instruction that starts this far before the branch."""
    offset = -halfwords - 2
    if offset >= -128:
        return (0xD100 | offset & 0xFF,)
    assert offset >= -(1 << 17)
    return 0xF440 | offset >> 11 & 0x3F, 0xA800 | offset & 0x7FF


def widen_pair(result: int, word: int, first: int, is_signed: bool = True) -> Instruction:
    """`sxtb16` or `uxtb16`, of the bytes numbered `first` and `first + 2`."""
    return 0xFA2F if is_signed else 0xFA3F, 0xF080 | result << 8 | first << 4 | word


def flip_low_bytes(register: int, bits: int) -> Instruction:
    """`eor register, register, #bits << 16 | bits`"""
    return 0xF080 | register, 0x1000 | register << 8 | bits


def multiply_pairs(result: int, a: int, b: int, total: int | None) -> Instruction:
    """`smlad`, or `smuad` if there is no total to add to."""
    return 0xFB20 | a, (PC if total is None else total) << 12 | result << 8 | b
