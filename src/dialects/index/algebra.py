"""Index expressions in canonical form, and their bounds, on which simplifying them rests."""

from __future__ import annotations

import math
import operator
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from nnopt.errors import UsageError

AtomKind = Literal["variable", "symbol", "floordiv", "mod", "min", "max"]

remembered = lru_cache(maxsize=1 << 14)
"""Unrolling a tile asks the same small questions thousands of times."""

_NONE: frozenset[str] = frozenset()
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Atom(str):
    """A factor that the polynomial cannot see into.

    Its text is its identity. Being that string, it is hashed, compared and sorted at C speed.
    """

    kind: AtomKind
    name: str
    args: tuple[Index, ...]
    variables: frozenset[str]
    symbols: frozenset[str]

    def __new__(cls, kind: AtomKind, name: str = "", args: tuple[Index, ...] = ()) -> Atom:
        if kind == "variable":
            text = name
        elif kind == "symbol":
            text = "@" + (name if _IDENTIFIER.fullmatch(name) else quoted(name))
        elif kind in ("min", "max"):
            text = f"{kind}({', '.join(map(str, args))})"
        else:
            text = f" {kind} ".join(_bracketed(arg) for arg in args)
        atom = super().__new__(cls, text)
        atom.kind, atom.name, atom.args = kind, name, args
        atom.variables = frozenset([name]) if kind == "variable" else variables(*args)
        atom.symbols = frozenset([name]) if kind == "symbol" else symbols(*args)
        return atom

    def __reduce__(self) -> tuple[Any, ...]:
        return Atom, (self.kind, self.name, self.args)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of monomials with integer coefficients, plus a constant. Never a bare constant.

    Expressions are interned: equal ones are one object, so they hash and compare by identity.
    """

    __slots__ = ("__weakref__", "_text", "constant", "symbols", "terms", "variables")

    terms: tuple[tuple[Monomial, int], ...]
    constant: int
    variables: frozenset[str]
    symbols: frozenset[str]
    _text: str

    def __new__(cls, terms: tuple[tuple[Monomial, int], ...], constant: int) -> Expr:
        key = terms, constant
        if (entry := _interned.get(key)) and (known := entry()) is not None:
            return known
        self = object.__new__(cls)
        self.terms, self.constant, self._text = terms, constant, ""
        names = sizes = _NONE  # Most expressions share these sets with one of their atoms.
        for monomial, _ in terms:
            for atom in monomial:
                if not atom.variables <= names:
                    names = names | atom.variables if names else atom.variables
                if not atom.symbols <= sizes:
                    sizes = sizes | atom.symbols if sizes else atom.symbols
        self.variables, self.symbols = names, sizes
        new = _Entry(self, _forget)
        new.key = key
        # Another thread may have made it meanwhile, or its last entry may be awaiting `_forget`.
        while (known := (entry := _interned.setdefault(key, new))()) is None:
            _forget(entry)
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms, self.constant)

    def _unordered(self, other: object) -> NoReturn:
        raise UsageError(
            f"cannot compare {self} with {other}, as it is known only at run time; "
            "use index.at_most, or test isinstance(size, int) first"
        )

    if not TYPE_CHECKING:  # The type checker goes on rejecting a comparison.
        __lt__ = __le__ = __gt__ = __ge__ = _unordered

    def __add__(self, other: Index) -> Index:
        return _add(self, other)

    __radd__ = __add__

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __sub__(self, other: Index) -> Index:
        return _subtract(self, other)

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return applied("floordiv", (self, other))

    def __rfloordiv__(self, other: Index) -> Index:
        return applied("floordiv", (other, self))

    def __mod__(self, other: Index) -> Index:
        return applied("mod", (self, other))

    def __rmod__(self, other: Index) -> Index:
        return applied("mod", (other, self))

    def __repr__(self) -> str:
        def factor(atom: Atom, is_term: bool) -> str:
            return f"({atom})" if atom.kind in ("floordiv", "mod") and not is_term else atom

        self._text = self._text or self.spelled(factor)
        return self._text

    def spelled(self, factor: Callable[[Atom, bool], str]) -> str:
        """Write the sum out. `factor` spells an atom, and is told if that is a whole term."""
        ordered = sorted(self.terms, key=lambda term: (term[1] < 0, -abs(term[1])))
        signed = [*ordered, ((), self.constant)] if self.constant else ordered
        if ordered[0][1] < 0 < self.constant:
            signed.insert(0, signed.pop())
        text = ""
        for monomial, coefficient in signed:
            alone = len(monomial) == 1 and coefficient == 1
            factors = [factor(atom, alone) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += " * ".join(factors)
        return text


class _Entry(weakref.ref[Expr]):
    """A `WeakValueDictionary` would double the cost of making an expression."""

    __slots__ = ("key",)
    key: object


_interned: dict[object, _Entry] = {}
_forgetting = threading.RLock()


def _forget(entry: _Entry) -> None:
    with _forgetting:
        if _interned.get(entry.key) is entry:
            del _interned[entry.key]


def _renew_lock() -> None:
    global _forgetting
    _forgetting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)

Index: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Index, ...]
Extents: TypeAlias = Mapping[str, Index]
"""The loop variables in scope: each runs from zero up to, but not including, its extent."""

Bindings: TypeAlias = tuple[tuple[str, Index], ...]
"""The items of a mapping, in a form that a remembered function can take."""


# Building


@remembered
def variable(name: str) -> Expr:
    return of_atom(Atom("variable", name))


@remembered
def symbol(name: str) -> Expr:
    return of_atom(Atom("symbol", name))


@remembered
def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),), 0)


def minimum(a: Index, b: Index, extents: Extents | None = None) -> Index:
    return applied("min", (a, b), finite_extents(variables(a, b), extents))


def maximum(a: Index, b: Index, extents: Extents | None = None) -> Index:
    return applied("max", (a, b), finite_extents(variables(a, b), extents))


def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def total(addends: Iterable[Index]) -> Index:
    return linear_sum([(addend, 1) for addend in addends])


def linear_sum(multiples: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """Add up indices, each times its number, with no expressions made for the partial sums."""
    merged: dict[Monomial, int] = {}
    for index, factor in multiples:
        if type(index) is Expr:
            constant += factor * index.constant
            for monomial, coefficient in index.terms:
                merged[monomial] = merged.get(monomial, 0) + factor * coefficient
        else:
            constant += factor * operator.index(index)  # type: ignore[arg-type]
    return _canonical(merged, constant)


# Looking inside


def variables(*indices: Index) -> frozenset[str]:
    names = _NONE
    for index in indices:
        if type(index) is Expr and index.variables:
            names = names | index.variables if names else index.variables
    return names


def symbols(*indices: Index) -> frozenset[str]:
    names = _NONE
    for index in indices:
        if type(index) is Expr and not index.symbols <= names:
            names = names | index.symbols if names else index.symbols
    return names


def as_atom(index: Index) -> Atom | None:
    """The atom that `index` consists of, if it is nothing more."""
    if isinstance(index, Expr) and not index.constant and len(index.terms) == 1:
        monomial, coefficient = index.terms[0]
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


@remembered
def atoms(index: Index) -> tuple[Atom, ...]:
    """Every atom in `index`, nested ones too."""
    found: list[Atom] = []
    for monomial, _ in terms_of(index):
        for atom in monomial:
            found += [atom, *(inner for arg in atom.args for inner in atoms(arg))]
    return tuple(found)


@remembered
def addends(index: Index) -> tuple[Index, ...]:
    """The terms of the sum, one by one; the constant comes last unless it is zero."""
    return tuple(polynomial_of([term]) for term in terms_of(index) if term[1])


@remembered
def without_constant(index: Index) -> tuple[Index, int]:
    """Split a sum into its constant, which comes second, and the rest."""
    return (Expr(index.terms, 0), index.constant) if isinstance(index, Expr) else (0, index)


@dataclass(slots=True, unsafe_hash=True)  # Freezing would triple the cost of making one.
class Interval:
    """Inclusive bounds; either may be infinite."""

    low: float
    high: float

    def __mul__(self, other: Interval) -> Interval:
        corners = [
            a * b if a and b else 0 for a in (self.low, self.high) for b in (other.low, other.high)
        ]
        return Interval(min(corners), max(corners))


def bounds(index: Index, extents: Extents | None = None) -> Interval:
    if isinstance(index, int):
        return Interval(index, index)
    return _bounds(index, finite_extents(index.variables, extents) if extents else ())


def finite_extents(names: Iterable[str], extents: Extents | None) -> Bindings:
    """Lists the variables' largest extents, where finite. The algebra uses no more than that."""
    limits = []
    for name in names if extents else ():
        if (extent := extents.get(name)) is None:  # type: ignore[union-attr]
            continue
        if isinstance(extent, int):
            limits.append((name, extent))
        elif (high := bounds(extent, extents).high) < math.inf:
            limits.append((name, int(high)))
    return tuple(limits)


@remembered
def _bounds(index: Expr, limits: Bindings) -> Interval:
    low: float = index.constant
    high, extents = low, dict(limits)
    for monomial, coefficient in index.terms:
        term, *others = [
            _atom_bounds(atom, extents) if atom.variables else _fixed_bounds(atom)
            for atom in monomial
        ]
        for other in others:
            term *= other
        least, most = (term.low, term.high) if coefficient > 0 else (term.high, term.low)
        low, high = low + coefficient * least, high + coefficient * most
    return Interval(low, high)


def at_most(a: Index, b: Index, extents: Extents | None = None) -> bool:
    """Whether `a <= b` can be proved."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if bounds(b - a, extents).low >= 0:
        return True
    left, right = as_atom(a), as_atom(b)
    if left is not None and left.kind in ("min", "max"):
        quantifier = any if left.kind == "min" else all
        if quantifier(at_most(arg, b, extents) for arg in left.args):
            return True
    if right is not None and right.kind in ("min", "max"):
        quantifier = any if right.kind == "max" else all
        return quantifier(at_most(a, arg, extents) for arg in right.args)
    return False


# The canonical form


@remembered
def _add(a: Expr, b: Index) -> Index:
    if isinstance(b, int):
        return Expr(a.terms, a.constant + b)
    return linear_sum([(a, 1), (b, 1)])


@remembered
def _subtract(a: Expr, b: Index) -> Index:
    return linear_sum([(a, 1), (b, -1)])


@remembered
def _multiply(a: Expr, b: Index) -> Index:
    if isinstance(b, int) and b:
        return Expr(tuple([(x, m * b) for x, m in a.terms]), a.constant * b)
    return polynomial_of(
        (tuple(sorted(x + y)), m * n) for x, m in terms_of(a) for y, n in terms_of(b)
    )


def plain_indices(indices: Iterable[Index]) -> Shape:
    """`True` and NumPy's integers equal an `int`, whose remembered answers they would spoil."""
    return tuple([x if isinstance(x, Expr) else operator.index(x) for x in indices])


def terms_of(index: Index) -> Iterable[tuple[Monomial, int]]:
    if isinstance(index, Expr):
        return (*index.terms, ((), index.constant))
    return (((), int(index)),)


def polynomial_of(terms: Iterable[tuple[Monomial, int]]) -> Index:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    return _canonical(merged, merged.pop((), 0))


def _canonical(merged: Mapping[Monomial, int], constant: int) -> Index:
    kept = sorted(filter(_coefficient, merged.items()))
    return Expr(tuple(kept), constant) if kept else constant


_coefficient = operator.itemgetter(1)


@remembered
def applied(kind: AtomKind, args: tuple[Index, ...], limits: Bindings = ()) -> Index:
    args = plain_indices(args)
    if kind == "floordiv":
        return floor_divide(args[0], args[1], dict(limits))
    if kind == "mod":
        return _mod(args[0], args[1], dict(limits))
    return _extreme(kind, args, dict(limits))


@remembered
def _split_multiples(a: Index, b: Index) -> tuple[Index, Index]:
    """Write `a` as `whole * b + rest`, moving every evident multiple of `b` into `whole`."""
    if a == b:
        return 1, 0
    divisor = [term for term in terms_of(b) if term[1]]
    if len(divisor) != 1:
        return 0, a
    factors, scale = divisor[0]
    whole, rest = [], []
    for monomial, coefficient in terms_of(a):
        remaining = list(monomial)
        for factor in factors:
            if factor in remaining:
                remaining.remove(factor)
        if len(remaining) + len(factors) != len(monomial) or (monomial and coefficient % scale):
            rest.append((monomial, coefficient))
        else:
            whole.append((tuple(remaining), coefficient // scale))
            rest.append((monomial, coefficient % scale))
    return polynomial_of(whole), polynomial_of(rest)


def _split_fine_part(a: Index, b: int, extents: Extents) -> tuple[int, Index, Index] | None:
    """Write `a` as `step * coarse + fine`, where `step` divides `b` and `0 <= fine < step`.

    The fine part, such as the lane within a vector, can then never carry into the quotient.
    """
    steps = {math.gcd(coefficient, b) for monomial, coefficient in terms_of(a) if monomial}
    for step in sorted(steps - {1}, reverse=True):
        coarse, fine = _split_multiples(a, step)
        span = bounds(fine, extents)
        if span.low >= 0 and span.high < step:
            return step, coarse, fine
    return None


def floor_divide(a: Index, b: Index, extents: Extents) -> Index:
    if b == 0:
        return 0  # Only the shape of an empty tensor leads here, and it has no elements to index.
    whole, rest = _split_multiples(a, b)
    if rest == 0:
        return whole
    if isinstance(b, int):
        span = bounds(rest, extents)
        if math.isfinite(span.high - span.low) and span.low // b == span.high // b:
            return whole + int(span.low // b)
        if split := _split_fine_part(rest, b, extents):
            return whole + floor_divide(split[1], b // split[0], extents)
    elif variables(rest) and len(terms := [x for x in terms_of(b) if x[1]]) == 1:
        number = terms[0][1]  # The divisor is this times dynamic sizes.
        if number > 1 and (split := _split_fine_part(rest, number, extents)):
            return whole + floor_divide(split[1], _split_multiples(b, split[0])[0], extents)
    inner = as_atom(rest)
    if inner is not None and inner.kind == "floordiv":
        return whole + floor_divide(inner.args[0], inner.args[1] * b, extents)
    return whole + of_atom(Atom("floordiv", args=(rest, b)))


def _mod(a: Index, b: Index, extents: Extents) -> Index:
    _, rest = _split_multiples(a, b)
    if rest == 0 or b == 0:
        return 0
    if isinstance(b, int):
        span = bounds(rest, extents)
        if math.isfinite(span.high - span.low) and span.low // b == span.high // b:
            return rest - int(span.low // b) * b
        if split := _split_fine_part(rest, b, extents):
            step, coarse, fine = split
            return step * _mod(coarse, b // step, extents) + fine
    return of_atom(Atom("mod", args=(rest, b)))


def _extreme(kind: AtomKind, args: Iterable[Index], extents: Extents) -> Index:
    def beats(a: Index, b: Index) -> bool:
        return at_most(a, b, extents) if kind == "min" else at_most(b, a, extents)

    kept: list[Index] = []
    for arg in args:
        atom = as_atom(arg)
        for candidate in atom.args if atom is not None and atom.kind == kind else (arg,):
            if not any(beats(other, candidate) for other in kept):
                kept = [other for other in kept if not beats(candidate, other)] + [candidate]
    if len(kept) == 1:
        return kept[0]
    kept.sort(key=lambda arg: (isinstance(arg, Expr), str(arg)))
    return of_atom(Atom(kind, args=tuple(kept)))


@remembered
def _fixed_bounds(atom: Atom) -> Interval:
    return _atom_bounds(atom, {})


def _atom_bounds(atom: Atom, extents: Extents) -> Interval:
    if atom.kind == "variable" and atom.name in extents:
        return Interval(0, max(bounds(extents[atom.name], extents).high - 1, 0))
    if not atom.args:
        return Interval(0, math.inf)
    spans = [bounds(arg, extents) for arg in atom.args]
    if atom.kind in ("min", "max"):
        pick = min if atom.kind == "min" else max
        return Interval(pick(span.low for span in spans), pick(span.high for span in spans))
    whole, divisor = spans
    if atom.kind == "mod":
        return Interval(0, max(divisor.high - 1, 0))
    if isinstance(step := atom.args[1], int):
        low, high = (end // step if math.isfinite(end) else end for end in (whole.low, whole.high))
        return Interval(low, high)
    return Interval(min(whole.low, 0), max(whole.high, 0))


def _bracketed(index: Index) -> str:
    atom = as_atom(index)
    plain = isinstance(index, int) or (atom is not None and atom.kind not in ("floordiv", "mod"))
    return str(index) if plain else f"({index})"


def quoted(name: str) -> str:
    """A string literal, as both MLIR and LLVM write one."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in name.encode()
    )
    return f'"{"".join(escaped)}"'
