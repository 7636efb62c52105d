"""The limits that every importer keeps to, and its errors for what it cannot convert."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from nnopt.errors import Error, UnsupportedError

MAX_NESTING = 32
"""Of graphs and function calls within each other."""

MAX_NODES = 1_000_000
"""With every function call expanded."""

MAX_CONVERSIONS = 5000
"""Of any one loop's body or branch. Each is converted a few times, and nesting multiplies that."""

Body = TypeVar("Body")


class LimitError(UnsupportedError):
    """The import has grown past a limit, so no other way of converting a node is to be tried."""


@contextmanager
def diagnosing(subject: str, validate: Callable[[], None] = lambda: None) -> Iterator[None]:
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


def check_conversions(counts: Counter[Body], body: Body, depth: int) -> None:
    """Count one more conversion of a body."""
    counts[body] += 1 + depth // 4
    if counts[body] > MAX_CONVERSIONS:
        raise LimitError("the loops and branches around it expand to too many copies of it")
    if depth > MAX_NESTING:
        raise LimitError("functions, loops and branches nest too deeply")


def check_census(node_count: int, missing: Mapping[str, Sequence[str]]) -> None:
    """`missing` has the names of the nodes of each unsupported operator."""
    if node_count > MAX_NODES:
        raise UnsupportedError(f"the model has over {MAX_NODES:,} nodes, counting function calls")
    if missing:
        listed = "; ".join(f"{op} ({some_nodes(names)})" for op, names in missing.items())
        raise UnsupportedError(f"unsupported operator{'s' * (len(missing) > 1)}: {listed}")


def some_nodes(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:3])
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"node{'s' * (len(names) > 1)} {shown}{more}"
