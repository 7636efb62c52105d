"""Reads MLIR's tokens straight from the text, so that a string of weights is never copied twice."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from nnopt.errors import ModelError

T = TypeVar("T")

WORD = re.compile(r"[A-Za-z_][\w$.]*")
INTEGER = re.compile(r"-?\d{1,30}\b")

_SPACE = re.compile(r"(?:\s+|//[^\n]*)*+")
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKET = re.compile(r'->|[<>=]=|["\n(){}\[\]<>]|//[^\n]*')
_CONTROL = {b"n": b"\n", b"t": b"\t"}


class Scanner:
    """The position always rests on the start of a token."""

    def __init__(self, text: str, name: str, first_line: int = 1) -> None:
        self.text, self.name, self.position = text, name, 0
        self._line, self._counted = first_line, 0
        self.move_to(0)

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.position)
        self._counted = max(self.position, self._counted)
        return self._line

    @property
    def is_done(self) -> bool:
        return self.position >= len(self.text)

    def fail(self, message: str, kind: type[ModelError] = ModelError) -> NoReturn:
        column = self.position - self.text.rfind("\n", 0, self.position)
        ending = ", but the file ends here" * self.is_done
        raise kind(f"{self.name}:{self.line}:{column}: {message}{ending}")

    def move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        assert space is not None
        self.position = space.end()

    def sees(self, token: str | re.Pattern[str]) -> bool:
        if not isinstance(token, str):
            return token.match(self.text, self.position) is not None
        if not self.text.startswith(token, self.position):
            return False
        word = WORD.match(self.text, self.position) if token[-1].isalnum() else None
        return word is None or word[0] == token

    def take(self, token: str) -> bool:
        if found := self.sees(token):
            self.move_to(self.position + len(token))
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            self.fail(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str]) -> str | None:
        if (found := pattern.match(self.text, self.position)) is None:
            return None
        self.move_to(found.end())
        return found[0]

    def require(self, pattern: re.Pattern[str], what: str) -> str:
        return self.match(pattern) or self.fail(f"expected {what}")

    def string(self) -> str:
        def unescaped(found: re.Match[bytes]) -> bytes:
            code = found[1]
            return bytes.fromhex(code.decode()) if len(code) == 2 else _CONTROL.get(code, code)

        quoted = self.require(_STRING, "a string")
        return _ESCAPE.sub(unescaped, quoted[1:-1].encode()).decode(errors="replace")

    def hexadecimal(self) -> bytes:
        """Read a string such as "0x0000803F"."""
        if not self.text.startswith('"0x', self.position):
            self.fail("expected a hexadecimal string")
        end = self.text.find('"', self.position + 1)
        try:
            data = bytes.fromhex(self.text[self.position + 3 : end]) if end > 0 else None
        except ValueError:
            data = None
        if data is None:
            self.fail("this hexadecimal string is damaged or cut short")
        self.move_to(end + 1)
        return data

    def items(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Read a list with commas between two brackets."""
        self.expect(brackets[0])
        found: list[T] = []
        while not self.take(brackets[1]):
            if found:
                self.expect(",")
            found.append(item())
        return found

    def skip_brackets(self) -> str:
        """Pass over the bracket at the position and all that it holds, and give that text."""
        start = self.position
        return self.text[start : self._skip(lambda token, depth: token != "\n" and depth == 0)]

    def skip_line(self) -> None:
        """Pass over the rest of a line, and over more lines while a bracket is open."""
        self._skip(lambda token, depth: token == "\n" and depth == 0)

    def _skip(self, ends: Callable[[str, int], bool]) -> int:
        depth, end = 0, self.position
        while found := _BRACKET.search(self.text, end):
            token, end = found[0], found.end()
            if token == '"' and (string := _STRING.match(self.text, found.start())):
                end = string.end()
            depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
            if depth < 0 or ends(token, depth):
                end = found.start() if depth < 0 else end
                self.move_to(end)
                return end
        if depth:
            self.fail("a bracket here is never closed")
        self.position = len(self.text)
        return self.position
