"""`--verify-diagnostics`: the diagnostics that comments in the IR expect, as in mlir-opt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from nnopt.dialects.diagnostics import Diagnostic, DiagnosticError, Position
from nnopt.dialects.text.document import Document

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<is_regex>-re)? *"
    r"(?:@(?P<place>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    line: int | None
    """It is None for a diagnostic that has no position."""
    written_at: Position

    def describes(self, found: Diagnostic) -> bool:
        """The severity is left out, so that a mistake in it can be pointed out."""
        position = found.position
        line = position.line if position and position.file == self.written_at.file else None
        return line == self.line and bool(self.pattern.search(found.message))


def expectations_in(document: Document) -> list[Expectation]:
    """`@above` and `@below` mean the nearest line that has no expectation of its own."""
    found: list[Expectation] = []
    waiting: list[Expectation] = []
    above = 0
    for number, line in enumerate(document.text.split("\n"), document.first_line):
        match = _EXPECTATION.search(line) if "expected-" in line else None
        if match is None:
            found += (replace(expectation, line=number) for expectation in waiting)
            above, waiting = number, []
            continue
        position, place = Position(document.name, number, match.start() + 1), match["place"]
        named = {"above": above, "below": 0, "unknown": None}
        target = named[place] if place in named else number + int(place or 0)
        pattern = _pattern(match["text"], bool(match["is_regex"]), position)
        expectation = Expectation(match["severity"], match["text"], pattern, target, position)
        (waiting if place == "below" else found).append(expectation)
    return found + waiting


def _pattern(text: str, is_regex: bool, position: Position) -> re.Pattern[str]:
    """With `-re`, the parts in double braces are regular expressions, and the rest is literal."""
    parts = re.split(r"\{\{(.*?)\}\}(?!\})", text) if is_regex else [text]
    try:
        return re.compile("".join(f"({x})" if n % 2 else re.escape(x) for n, x in enumerate(parts)))
    except re.error as error:
        raise DiagnosticError(Diagnostic("error", f"invalid regex: {error}", position)) from error


def mismatches(
    expected: list[Expectation], emitted: Iterable[Diagnostic], only_expected: bool = False
) -> Iterator[Diagnostic]:
    """Yield an error for each diagnostic that is unexpected, and for each that is missing."""
    missing = list(expected)
    for found in (x for diagnostic in emitted for x in (diagnostic, *diagnostic.notes)):
        near = [x for x in (*missing, *expected) if x.describes(found)]
        if same := next((x for x in near if x.severity == found.severity), None):
            missing = [x for x in missing if x is not same]
        elif near and not only_expected:
            message = f"'{found.severity}' diagnostic emitted when expecting a '{near[0].severity}'"
            yield Diagnostic("error", message, near[0].written_at)
        elif not only_expected:
            message = f"unexpected {found.severity}: {found.message}"
            yield Diagnostic("error", message, found.position)
    for x in missing:
        message = f'expected {x.severity} "{x.text}" was not produced'
        yield Diagnostic("error", message, x.written_at)
