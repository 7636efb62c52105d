"""Errors, warnings and remarks about ops, with their places in the text that they were read from.

An op's MLIR location names its source nodes and is part of the program. Its place in a file is not,
so that is kept beside the IR.
"""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects.debug_info import provenance
from nnopt.errors import ModelError

Severity = Literal["error", "warning", "remark", "note"]
Notes = Mapping[Operation, str]


class Position(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


POSITIONS: WeakKeyDictionary[Operation, Position] = WeakKeyDictionary()


def position_of(op: Operation | None) -> Position | None:
    """An op that a pass has made takes the place of an op inside it, or else of one around it."""
    if op is None:
        return None
    known = (POSITIONS[x] for x in chain([op], op.walk(reverse=True)) if x in POSITIONS)
    return next(known, None) or position_of(op.parent_op())


def inherit_position(new: Operation, originals: Iterable[Operation]) -> None:
    """Give a new op the position of the first original that has one."""
    if POSITIONS and (known := next(filter(None, map(POSITIONS.get, originals)), None)):
        POSITIONS.setdefault(new, known)


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    message: str
    position: Position | None = None
    notes: tuple[Diagnostic, ...] = ()

    @staticmethod
    def about(
        op: Operation, message: str, severity: Severity = "error", notes: Notes | None = None
    ) -> Diagnostic:
        """The message reads as upstream's do, and ends with the op's source nodes."""
        origin = f" (from {nodes})" if (nodes := provenance.quoted_sources(op)) else ""
        attached = (Diagnostic.about(x, text, "note") for x, text in (notes or {}).items())
        text = f"'{name_of(op)}' op {message}{origin}"
        return Diagnostic(severity, text, position_of(op), tuple(attached))

    def __str__(self) -> str:
        """Whoever shows the text puts the severity before it."""
        place = f"{self.position}: " if self.position else ""
        return "\nnote: ".join([place + self.message, *map(str, self.notes)])


class DiagnosticError(ModelError):
    """One or more errors in IR."""

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return [x if isinstance(x, Diagnostic) else Diagnostic("error", x) for x in self.args]

    def __str__(self) -> str:
        return "\nerror: ".join(map(str, self.args))


def error_about(op: Operation | None, message: str) -> ModelError:
    """Put the op's position before a message, and its name after it."""
    if op is None:
        return ModelError(message)
    text = f"{message}, at {provenance.describe(op)}"
    return DiagnosticError(Diagnostic("error", text, position_of(op)))


class DiagnosticWarning(UserWarning):
    """A warning or a remark about an op."""

    @property
    def diagnostic(self) -> Diagnostic:
        found: Diagnostic = self.args[0]
        return found


_errors: ContextVar[list[Diagnostic]] = ContextVar("errors")


@contextmanager
def collecting_errors() -> Iterator[None]:
    """Let the code inside go on after `emit_error`, and fail once it has ended."""
    errors: list[Diagnostic] = []
    token = _errors.set(errors)
    try:
        yield
    finally:
        _errors.reset(token)
    if errors:
        raise DiagnosticError(*dict.fromkeys(errors))


def emit_error(op: Operation, message: str, notes: Notes | None = None) -> None:
    """Report an error. A pass goes on and fails at its end; anywhere else this raises."""
    error = Diagnostic.about(op, message, "error", notes)
    if (errors := _errors.get(None)) is None:
        raise DiagnosticError(error)
    errors.append(error)


def emit_warning(op: Operation, message: str, notes: Notes | None = None) -> None:
    warnings.warn(DiagnosticWarning(Diagnostic.about(op, message, "warning", notes)), stacklevel=2)


def emit_remark(op: Operation, message: str, notes: Notes | None = None) -> None:
    warnings.warn(DiagnosticWarning(Diagnostic.about(op, message, "remark", notes)), stacklevel=2)


class OpError(VerifyException):
    """A verifier raises this to blame an op inside the one that it checks."""

    def __init__(self, op: Operation, message: str) -> None:
        super().__init__(message)
        self.op = op


def culprit(error: Exception) -> Operation | None:
    """Find the op that was being verified or rewritten. xDSL's exceptions do not hold it."""
    if isinstance(error, OpError):
        return error.op
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    owners = [x.f_locals.get("self") for x in frames if x.f_code.co_name in _BLAMING_METHODS]
    return next((x for x in reversed(owners) if isinstance(x, Operation)), None)


_BLAMING_METHODS = ("verify", "emit_error")
