"""Verifying a module, so that each error names its op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnregisteredOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from nnopt.dialects.diagnostics import Diagnostic, DiagnosticError, OpError, culprit
from nnopt.support import plugins


def verify(module: ModuleOp) -> None:
    """Report the first error in each function, as upstream's verifier does."""
    if errors := list(_errors_in(module)):
        raise DiagnosticError(*errors)


def _errors_in(module: ModuleOp) -> Iterator[Diagnostic]:
    defined: set[SSAValue] = set()
    names: set[str] = set()
    for op in module.ops:
        if isinstance(name := op.get_attr_or_prop("sym_name"), StringAttr):
            if name.data in names:
                yield Diagnostic.about(op, f"is a redefinition of the symbol @{name.data}")
                return
            names.add(name.data)
        yield from _errors(op, partial(_check_definitions, op, defined)) or _errors(op, op.verify)
        defined.update(op.results)
    yield from _errors(module, partial(module.verify, verify_nested_ops=False))


def _errors(op: Operation, check: Callable[[], None]) -> Sequence[Diagnostic]:
    try:
        check()
    except DiagnosticError as error:
        return error.diagnostics
    except MemoryError:
        raise
    except Exception as error:  # A plugin's verifier may raise anything.
        is_refusal = isinstance(error, DiagnosticException | ValueError)
        message = " ".join(str(error).split()) if is_refusal else plugins.explain(error)
        return [Diagnostic.about(culprit(error) or op, message)]
    return []


def _check_definitions(op: Operation, defined: set[SSAValue]) -> None:
    """xDSL's verifier lets a value be used before it is defined."""
    if not defined.issuperset(op.operands):
        raise OpError(op, "uses a value before it is defined")
    for region in () if isinstance(op, UnregisteredOp) else op.regions:
        if len(region.blocks) == 1:
            defined.update(region.block.args)
            for inner in region.ops:
                _check_definitions(inner, defined)
                defined.update(inner.results)
            defined.difference_update(region.block.args, *(x.results for x in region.ops))
