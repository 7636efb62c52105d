"""Reading the sections, symbols and Arm build attributes of a board's object file."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SECTION, _SYMBOL = struct.Struct("<10I"), struct.Struct("<3I2BH")

_FUNCTION = 2

_STRING_TAGS = (4, 5, 67)
"""These build attributes hold text. LLVM gives every other a number below 128."""


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    start: int
    size: int
    header: int
    """The position of its row in the table of sections."""


class Symbol(NamedTuple):
    name: str
    address: int
    size: int
    section: int
    is_function: bool


def sections(code: bytes) -> dict[str, Section]:
    """`code` is 32-bit little-endian ELF, as LLVM writes it for every board."""
    (table,), (count, names) = (
        struct.unpack_from("<I", code, 32),
        struct.unpack_from("<2H", code, 48),
    )
    places = range(table, table + count * _SECTION.size, _SECTION.size)
    rows = [_SECTION.unpack_from(code, place) for place in places]
    found = (
        Section(_text(code, rows[names][4] + name), kind, flags, start, size, place)
        for place, (name, kind, flags, _, start, size, *_) in zip(places, rows, strict=True)
    )
    return {section.name: section for section in found}


def without_stack_note(code: bytes) -> bytes:
    """Drop the note that Linux reads. GNU ld would warn of each firmware file that lacks one."""
    if (note := sections(code).get(".note.GNU-stack")) is None:
        return code
    return code[: note.header] + bytes(_SECTION.size) + code[note.header + _SECTION.size :]


def symbols(code: bytes) -> list[Symbol]:
    named = sections(code)
    table, names = named[".symtab"], named[".strtab"]
    rows = _SYMBOL.iter_unpack(code[table.start : table.start + table.size])
    return [
        Symbol(_text(code, names.start + name), address, size, section, kind & 0xF == _FUNCTION)
        for name, address, size, kind, _, section in rows
        if name
    ]


def undefined_symbols(code: bytes) -> set[str]:
    return {symbol.name for symbol in symbols(code) if not symbol.section}


def with_functions_as_code(code: bytes) -> bytes:
    """Tell disassemblers that a function's `machine_code` is Thumb code.

    LLVM marks it as data, with the mapping symbol `$d`. No literal pool lies at a function's start.
    """
    named, changed = sections(code), bytearray(code)
    table, names = named[".symtab"], named[".strtab"]
    rows = list(_SYMBOL.iter_unpack(code[table.start : table.start + table.size]))
    offsets = {_text(code, names.start + name): name for name, *_ in rows}
    # The lowest bit of a Thumb function's address is set.
    starts = {(x[-1], x[1] - 1) for x in rows if x[3] & 0xF == _FUNCTION}
    for number, (name, address, *_, section) in enumerate(rows):
        if name == offsets.get("$d") and (section, address) in starts:
            struct.pack_into("<I", changed, table.start + number * _SYMBOL.size, offsets["$t"])
    return bytes(changed)


def arm_attributes(code: bytes) -> Iterator[tuple[int, int]]:
    """Yield the tag and the position of each numeric build attribute. Its value comes next."""
    if (section := sections(code).get(".ARM.attributes")) is None:
        return
    position = code.index(b"aeabi\0", section.start) + len(b"aeabi\0") + 5  # A scope and a size.
    while position < section.start + section.size:
        if code[position] in _STRING_TAGS:
            position = code.index(0, position) + 1
        else:
            yield code[position], position
            position += 2


def _text(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
