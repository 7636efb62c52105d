"""Replacing the variables and symbols in an index, and finding its value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnopt.dialects.index.algebra import (
    Atom,
    Bindings,
    Expr,
    Extents,
    Index,
    applied,
    finite_extents,
    linear_sum,
    of_atom,
    product,
    remembered,
    variables,
)
from nnopt.errors import ModelError


def substitute(index: Index, values: Mapping[str, Index], extents: Extents | None = None) -> Index:
    """Replace loop variables, and simplify with what `extents` says about the remaining ones."""
    if isinstance(index, int) or not index.variables:
        return index
    given = tuple([(name, values[name]) for name in index.variables if name in values])
    if not extents or not _nests_variables(index):
        return _substitute(index, given, ())
    names = index.variables.difference(values) | variables(*[value for _, value in given])
    return _substitute(index, given, finite_extents(names, extents))


@remembered
def _nests_variables(index: Expr) -> bool:
    """Tell whether a variable stands inside an atom, where its extent may simplify something."""
    return any(x.args and x.variables for monomial, _ in index.terms for x in monomial)


@remembered
def _substitute(index: Expr, given: Bindings, limits: Bindings) -> Index:
    values, extents = dict(given), dict(limits)

    def changed(atom: Atom) -> Index:
        if atom.kind == "variable":
            return values.get(atom.name, of_atom(atom))
        if not atom.variables:
            return of_atom(atom)
        return _with_args(atom, [substitute(arg, values, extents) for arg in atom.args], extents)

    return _map_atoms(index, changed)


def bind_symbols(index: Index, sizes: Mapping[str, Index]) -> Index:
    return replace_atoms(
        index, lambda atom: sizes.get(atom.name) if atom.kind == "symbol" else None
    )


def replace_atoms(index: Index, replacement: Callable[[Atom], Index | None]) -> Index:
    """Replace atoms, from the outside in. Where `replacement` gives None, it looks inside."""
    done: dict[Atom, Index] = {}

    def changed(atom: Atom) -> Index:
        if atom not in done:
            value = replacement(atom)
            if value is None and atom.args:
                value = _with_args(atom, [_map_atoms(arg, changed) for arg in atom.args], {})
            done[atom] = of_atom(atom) if value is None else value
        return done[atom]

    return _map_atoms(index, changed)


def static_size(size: Index, sizes: Mapping[str, int] | None = None) -> int:
    """Give the exact value of a size, whose symbols must all have values in `sizes`."""
    value = bind_symbols(size, sizes or {})
    if not isinstance(value, int):
        raise ModelError(f"nothing gives the size {value} a value")
    return value


def at_origin(index: Index) -> int:
    """Give the value of an index that holds no symbol, where all its variables are zero."""
    return static_size(substitute(index, dict.fromkeys(variables(index), 0)))


@remembered
def largest_number(index: Index) -> int:
    """The greatest magnitude among the constants and coefficients, nested ones too."""
    if isinstance(index, int):
        return abs(index)
    inner = (arg for monomial, _ in index.terms for atom in monomial for arg in atom.args)
    return max(map(largest_number, (index.constant, *(c for _, c in index.terms), *inner)))


def interpret(index: Index, atom_value: Callable[[Atom], Any]) -> Any:
    """Add up the polynomial in any number system that has `+` and `*`."""
    if isinstance(index, int):
        return index
    result: Any = index.constant
    for monomial, coefficient in index.terms:
        term: Any = coefficient
        for atom in monomial:
            term = term * atom_value(atom)
        result = result + term
    return result


def _map_atoms(index: Index, changed: Callable[[Atom], Index]) -> Index:
    if isinstance(index, int):
        return index
    terms = [
        (changed(monomial[0]) if len(monomial) == 1 else product(map(changed, monomial)), factor)
        for monomial, factor in index.terms
    ]
    return linear_sum(terms, index.constant)


def _with_args(atom: Atom, args: Sequence[Index], extents: Extents) -> Index:
    return applied(atom.kind, tuple(args), finite_extents(variables(*args), extents))
