"""Size hints: the typical value of each symbol, by which heuristics choose among correct programs.

A hint never proves anything. The pass manager puts a module's hints in force around each pass.
They are held in a context variable, so compilations in other threads have their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from nnopt.dialects.index.algebra import Atom, Index, remembered, symbols
from nnopt.dialects.index.rewriting import replace_atoms

DEFAULT_SIZE_HINT = 64
"""The size that heuristics assume for a symbol that has no hint."""

SizeHints: TypeAlias = frozenset[tuple[str, int]]
"""Pairs of a symbol and its hint. They belong in the key of any memo of what a hint decided."""

_hints: ContextVar[SizeHints] = ContextVar("size_hints", default=frozenset())


def hints_in_force() -> SizeHints:
    return _hints.get()


@contextmanager
def using_hints(hints: Mapping[str, int]) -> Iterator[None]:
    token = _hints.set(frozenset(hints.items()))
    try:
        yield
    finally:
        _hints.reset(token)


def size_hint(index: Index) -> int:
    """Guess a typical value of a size. Variables are zero.

    A guess may choose between correct programs. A proof needs `static_size` or `at_most`.
    Symbols count as more than their hints where those leave nothing, as after a long window.
    """
    return index if isinstance(index, int) else _size_hint(index, _hints.get())


def hints_reaching(size: Index, least: int) -> dict[str, int]:
    """Give the hints in force, with the smallest in `size` doubled until it reaches `least`."""
    hints, names = dict(_hints.get()), sorted(symbols(size))
    while names and _size_hint(size, frozenset(hints.items())) < least:
        hint, name = min((hints.get(name, DEFAULT_SIZE_HINT), name) for name in names)
        if hint >= least:  # The size is a small part of its symbols, or does not grow with them.
            break
        hints[name] = 2 * hint
    return hints


@remembered
def _size_hint(index: Index, hints: SizeHints) -> int:
    for scale in (1, 16, 256, 4096):
        value = _value_at(index, dict(hints), scale)
        if value > 0 or not symbols(index):
            return value
    return 1


def _value_at(index: Index, hints: Mapping[str, int], scale: int) -> int:
    def known(atom: Atom) -> int | None:
        if atom.kind == "symbol":
            return scale * hints.get(atom.name, DEFAULT_SIZE_HINT)
        return 0 if atom.kind == "variable" else None

    value = replace_atoms(index, known)
    assert isinstance(value, int)
    return value
