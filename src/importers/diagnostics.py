"""The limits that every importer keeps to, and its errors for what it cannot convert."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nnopt.errors import Error, ModelError, UnsupportedError

MAX_NESTING = 32
"""How deep a model's graphs and function calls may nest."""

MAX_EXPANDED_NESTING = 2 * MAX_NESTING
"""The same limit during conversion, which also inlines the bodies of standard operators."""

MAX_NODES = 1_000_000
"""How many nodes a model may have once every function call is expanded."""

MAX_CONVERSIONS = 5000
"""How often one body may be converted. Loops take several tries, and nesting multiplies them."""


class LimitError(UnsupportedError):
    """The import has grown past a limit, so no other way of converting a node is to be tried."""


@contextmanager
def blaming(node: str, op: str) -> Iterator[None]:
    """Put a node's name in front of the message of any error that is raised inside."""
    try:
        yield
    except Error as error:
        error.args = (f"node '{node}' ({op}): {error}",)
        raise


@contextmanager
def diagnosing(subject: str, validate: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Tell a damaged node from a bug in its converter, if converting it raises unexpectedly.

    `validate` checks the node against its specification, and raises `ModelError` if it breaks it.
    Otherwise the bug is nnopt's, and the exception passes with a note that says so.
    """
    try:
        yield
    except MemoryError as error:
        raise LimitError("converting it takes more memory than there is") from error
    except Error:
        raise
    except Exception as error:
        if not hasattr(error, "__notes__"):  # Only the innermost node is a suspect.
            validate()
            error.add_note(f"this is a bug in nnopt, met while converting {subject}")
        raise


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise UnsupportedError(
            f"graphs and functions nest over {MAX_NESTING} deep, or a function calls itself"
        )


def check_argument_count(parameters: int, arguments: int) -> None:
    if parameters != arguments:
        raise ModelError(f"its subgraph takes {parameters} inputs, but is given {arguments}")


def some_nodes(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:3])
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"node{'s' * (len(names) > 1)} {shown}{more}"
