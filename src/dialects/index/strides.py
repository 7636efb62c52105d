"""Offsets in row-major memory: making them from indices, taking them apart, and their strides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nnopt.dialects.index.algebra import (
    Bindings,
    Extents,
    Index,
    Shape,
    addends,
    as_atom,
    atoms,
    finite_extents,
    floor_divide,
    of_atom,
    plain_indices,
    polynomial_of,
    product,
    remembered,
    terms_of,
    total,
    variables,
)


@remembered
def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(plain_indices(shape[axis + 1 :])) for axis in range(len(shape)))


def linearize(indices: Iterable[Index], shape: Shape) -> Index:
    """The row-major offset of an element, with split indices joined up again."""
    strides = row_major_strides(shape)
    return rejoin(total(index * stride for index, stride in zip(indices, strides, strict=True)))


def delinearize(offset: Index, shape: Shape) -> Shape:
    """The indices of the element at a row-major offset that lies inside `shape`."""
    quotients = [offset // stride if stride != 0 else 0 for stride in row_major_strides(shape)]
    return tuple(
        quotient % size if axis and size != 0 else quotient
        for axis, (quotient, size) in enumerate(zip(quotients, shape, strict=True))
    )


@remembered
def rejoin(index: Index) -> Index:
    """Turn `n * (x floordiv n) + x mod n` back into `x`."""
    return _rejoin(index, ())


def rejoin_within(index: Index, extents: Extents) -> Index:
    """`rejoin`, also where the quotient was simplified with what these extents say."""
    return _rejoin(index, finite_extents(variables(index), extents))


@remembered
def _rejoin(index: Index, limits: Bindings) -> Index:
    for monomial, coefficient in terms_of(index):
        for position, atom in enumerate(monomial):
            if atom.kind != "mod":
                continue
            whole, divisor = atom.args
            scale = polynomial_of([(monomial[:position] + monomial[position + 1 :], coefficient)])
            for quotient in _spellings_of_quotient(whole, divisor, dict(limits)):
                joined = index + scale * (whole - divisor * quotient - of_atom(atom))
                if _count_divisions(joined) < _count_divisions(index):
                    return _rejoin(joined, limits)
    return index


def _spellings_of_quotient(a: Index, b: Index, extents: Extents) -> Iterator[Index]:
    """Yields `a floordiv b` and, if `a` is `k + x floordiv m`, also `(k m + x) floordiv (m b)`."""
    yield floor_divide(a, b, extents)
    for term in addends(a):
        if (atom := as_atom(term)) is not None and atom.kind == "floordiv":
            x, m = atom.args
            yield floor_divide((a - term) * m + x, m * b, extents)


@remembered
def stride_along(index: Index, name: str) -> Index | None:
    """How far `index` moves with each step of a variable, or None if the steps are uneven."""
    steps = []
    for monomial, coefficient in terms_of(index):
        moving = [atom for atom in monomial if name in atom.variables]
        if not moving:
            continue
        rest = tuple(atom for atom in monomial if name not in atom.variables)
        if len(moving) > 1 or moving[0].kind != "variable" or any(a.variables for a in rest):
            return None
        steps.append((rest, coefficient))
    return polynomial_of(steps)


def is_affine(index: Index) -> bool:
    return all(stride_along(index, name) is not None for name in variables(index))


@remembered
def _count_divisions(index: Index) -> int:
    return sum(atom.kind in ("floordiv", "mod") for atom in atoms(index))
