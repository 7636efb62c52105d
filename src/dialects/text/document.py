"""MLIR text on its way in and out.

Resources, which hold weights in hexadecimal at the end of the text, are converted a piece at a
time. So the hexadecimal is never in memory as a whole, and the lexer never sees it.
"""

from __future__ import annotations

import binascii
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, BinaryIO

from nnopt.errors import ModelError
from nnopt.sources import MLIR_BYTECODE, MLIR_BYTECODE_ADVICE, text_encoding

SPLIT_MARKER = "// -----"

ALIGNMENT_BYTES = 4
"""A resource opens with its alignment, as a number of this many bytes."""

_PIECE = 1 << 18
_RESOURCE = re.compile(r'\s*(?:[\w$.]+|"[^"]*")\s*:\s*"(?=0x)')
_SPLIT = re.compile(rf"^(?=[ \t]*{SPLIT_MARKER}(?!-))", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]+|\\.)*+"|//.*')


@dataclass(frozen=True)
class Document:
    text: str
    name: str
    first_line: int = 1
    decoded: dict[str, bytearray] = field(default_factory=dict)
    """The bytes of each resource, by the short string that stands for it in the text."""

    @staticmethod
    def read(file: BinaryIO, name: str) -> Document:
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        head = buffered.peek(len(MLIR_BYTECODE))
        stream = io.TextIOWrapper(buffered, text_encoding(head))
        try:
            if head.startswith(MLIR_BYTECODE):
                raise ModelError(f"{name} {MLIR_BYTECODE_ADVICE}")
            decoded: dict[str, bytearray] = {}
            return Document("".join(_without_resources(stream, decoded)), name, decoded=decoded)
        except UnicodeError as error:
            raise ModelError(f"{name} is damaged, or is not MLIR: it is not UTF-8 text") from error
        except ValueError as error:
            raise ModelError(f"{name} has a resource that is damaged or cut short") from error
        finally:
            stream.detach()  # The file is the caller's to close.
            buffered.detach()

    def has_code(self, word: str) -> bool:
        """Tell whether a word occurs outside comments, such as the CHECK lines of a test."""
        end = 0
        while (at := self.text.find(word, end)) >= 0:
            before = self.text[self.text.rfind("\n", 0, at) + 1 : at]
            if not any(x[0].startswith("//") for x in _STRING_OR_COMMENT.finditer(before)):
                return True
            if (end := self.text.find("\n", at)) < 0:
                break
        return False

    def split(self) -> Iterator[Document]:
        """Yield the parts between the marker lines, with the line numbers of the whole."""
        line = self.first_line
        for text in _SPLIT.split(self.text):
            yield replace(self, text=text, first_line=line)
            line += text.count("\n")


def _without_resources(stream: IO[str], decoded: dict[str, bytearray]) -> Iterator[str]:
    in_metadata = False
    while piece := stream.readline(_PIECE):
        if in_metadata and (opening := _RESOURCE.match(piece)):
            stand_in = f"#{len(decoded)}"
            decoded[stand_in], rest = _decode(piece[opening.end() + len("0x") :], stream)
            piece = opening[0] + stand_in + rest
        in_metadata = (in_metadata or piece.startswith("{-#")) and "#-}" not in piece
        yield piece


def _decode(digits: str, stream: IO[str]) -> tuple[bytearray, str]:
    """Decode up to the closing quote, and return the rest of the line too."""
    data = bytearray()
    while (end := digits.find('"')) < 0:
        even = len(digits) // 2 * 2
        data += binascii.a2b_hex(digits[:even])
        if not (more := stream.readline(_PIECE)):
            raise ValueError("the text ends inside a string")
        digits = digits[even:] + more
    data += binascii.a2b_hex(digits[:end])
    return data, digits[end:]


def write_resource(stream: IO[str], key: str, parts: Iterable[memoryview]) -> None:
    """Write the section that follows a module whose `dense_resource<key>` holds these bytes."""
    alignment = (8).to_bytes(ALIGNMENT_BYTES, "little").hex()
    stream.write(f'\n{{-#\n  dialect_resources: {{\n    builtin: {{\n      {key}: "0x{alignment}')
    for part in parts:
        for start in range(0, len(part), _PIECE):
            stream.write(part[start : start + _PIECE].hex().upper())
    stream.write('"\n    }\n  }\n#-}\n')
