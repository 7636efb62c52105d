"""Taking IR as mlir-opt does: in parts that fail separately, and against expected diagnostics."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp

from nnopt.cli.expectations import expectations_in, mismatches
from nnopt.dialects.diagnostics import (
    Diagnostic,
    DiagnosticError,
    DiagnosticWarning,
    position_of,
)
from nnopt.dialects.stages import Stage, StagePass
from nnopt.dialects.text.document import Document
from nnopt.errors import ModelError

T = TypeVar("T")


def verifying_diagnostics(
    document: Document, process: Callable[[], T], only_expected: bool
) -> T | None:
    """Give the result, or None after an error that was expected. Raise on any mismatch."""
    expected, result = expectations_in(document), None
    errors: list[Diagnostic] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DiagnosticWarning)
        try:
            result = process()
        except ModelError as error:
            errors += diagnostics_of(error)
    emitted = [x.message.diagnostic for x in caught if isinstance(x.message, DiagnosticWarning)]
    for other in (x for x in caught if not isinstance(x.message, DiagnosticWarning)):
        warnings.showwarning(other.message, other.category, other.filename, other.lineno)
    if wrong := list(mismatches(expected, [*emitted, *errors], only_expected)):
        raise DiagnosticError(*wrong)
    return result


def diagnostics_of(error: ModelError) -> list[Diagnostic]:
    if isinstance(error, DiagnosticError):
        return list(error.diagnostics)
    return [Diagnostic("error", str(error))]


@contextmanager
def errors_placed_at(module: ModuleOp) -> Iterator[None]:
    """An error that names no op gets the position of the module's first function."""
    position = position_of(module.ops.first or module)
    try:
        yield
    except ModelError as error:
        if isinstance(error, DiagnosticError) or position is None:
            raise
        raise DiagnosticError(Diagnostic("error", str(error), position)) from error


def refuse_unregistered(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op, UnregisteredOp):
            reason = "is not registered, so only graph passes and plugins can work around it"
            raise DiagnosticError(Diagnostic.about(op, reason))


@contextmanager
def guarding_unregistered(step: StagePass, module: ModuleOp) -> Iterator[None]:
    """Observe a pipeline. Our passes on loops would move or drop an op that they do not know."""
    is_built_in = type(step).__module__.startswith("nnopt.lowering.")
    if is_built_in and (step.converts or step.stage > Stage.NN):
        refuse_unregistered(module)
    yield
