"""Finds the most stack that a run on a board takes, from the finished object.

LLVM gives each function's frame in the call frame information that it writes for debuggers. The
calls come from the LLVM assembly. Generated code never recurses, so the deepest path is the answer.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import cache

from nnopt.lowering.llvm.thumb_microkernel import FRAME_BYTES
from nnopt.targets.c import elf

WITH_FRAME_INFORMATION = """
!llvm.dbg.cu = !{!900000}
!llvm.module.flags = !{!900002}
!900000 = distinct !DICompileUnit(language: DW_LANG_C, file: !900001, emissionKind: LineTablesOnly)
!900001 = !DIFile(filename: "model", directory: "")
!900002 = !{i32 2, !"Debug Info Version", i32 3}
"""
"""LLVM assembly that ends with this gets a section `.debug_frame`, which takes no flash."""

_NAME = r'@"?([\w.$]+)"?'
_DEFINITION = re.compile(rf"^define [^@]*{_NAME}\((.*?)^}}", re.MULTILINE | re.DOTALL)
_INDIRECT_CALL = re.compile(r"\bcall [^@(]*%[\w.\"]+\(")

_COMMON_ENTRY = 0xFFFFFFFF
_SET_BASE_OFFSET = 0x0E
_NUMBERS = {0x00: 0, 0x05: 2, 0x06: 1, 0x07: 1, 0x08: 1, 0x09: 2, 0x0A: 0, 0x0B: 0, 0x11: 2}
"""These DWARF instructions do not move the frame, and have so many operands in LEB128."""
_ADVANCE_BYTES = {0x02: 1, 0x03: 2, 0x04: 4}


def stack_bytes(text: str, code: bytes, entry: str) -> int | None:
    """Gives None if a function realigns the stack, since its frame's size is then not recorded.

    Functions outside the object, such as an observer or `memcpy`, are not counted.
    """
    bodies = dict(_DEFINITION.findall(text))
    names = (x.name for x in sorted(elf.symbols(code), key=lambda x: x.address) if x.is_function)
    frames = dict(zip(names, _frames(code), strict=True))
    if None in frames.values():
        return None

    @cache
    def depth(name: str, pointers: frozenset[str]) -> int:
        """`pointers` are the functions whose addresses the callers have handed down."""
        body = bodies[name]
        called = bodies.keys() & re.findall(rf"{_NAME}\(", body)
        if _INDIRECT_CALL.search(body):
            called |= pointers
        pointers |= (bodies.keys() - called) & set(re.findall(rf"ptr {_NAME}", body))
        own = FRAME_BYTES if " prologue " in body.partition("\n")[0] else frames[name] or 0
        return own + max((depth(x, pointers - {x}) for x in called), default=0)

    return depth(entry, frozenset())


def _frames(code: bytes) -> Iterator[int | None]:
    """Yields the size of each function's frame, in the order of their addresses."""
    section = elf.sections(code)[".debug_frame"]
    position = section.start
    while position < section.start + section.size:
        length, owner = struct.unpack_from("<2I", code, position)
        if owner != _COMMON_ENTRY:  # The function's address and length precede the instructions.
            yield _largest_offset(iter(code[position + 16 : position + 4 + length]))
        position += 4 + length


def _largest_offset(instructions: Iterator[int]) -> int | None:
    def number() -> int:
        byte = next(instructions)
        return byte if byte < 0x80 else byte - 0x80 + (number() << 7)

    largest = 0
    for opcode in instructions:
        if opcode == _SET_BASE_OFFSET:
            largest = max(largest, number())
        elif opcode in _ADVANCE_BYTES:
            for _ in range(_ADVANCE_BYTES[opcode]):
                next(instructions)
        elif opcode in _NUMBERS or opcode >= 0x40:  # The latter hold an operand in their low bits.
            for _ in range(_NUMBERS.get(opcode, opcode >> 6 == 2)):
                number()
        else:
            return None
    return largest
