"""Simplifying a size by cases: each symbol is 0, or 1, or larger.

Broadcasts and slice bounds leave sizes such as `n * min(1, n)`, whose minima and maxima matter only
for tiny values and often cancel there too. Left alone, they nest more deeply with every layer.
"""

from __future__ import annotations

import itertools
from functools import lru_cache

from nnopt.dialects import index
from nnopt.dialects.index import Index

_SMALL = (0, 1)

MAX_SYMBOLS = 3
"""The number of cases triples with each symbol."""


@lru_cache(maxsize=1 << 12)
def simplest(size: Index) -> Index:
    """Give the shortest spelling that was proved equal, for all values of the symbols."""
    names, atoms = sorted(index.symbols(size)), index.atoms(size)
    if len(names) > MAX_SYMBOLS or not any(atom.kind in ("min", "max") for atom in atoms):
        return size
    if any(x.kind in ("floordiv", "mod") and not isinstance(x.args[1], int) for x in atoms):
        return size  # A divisor of 0 has no meaning to compare.
    larger = {name: index.symbol(name) + len(_SMALL) for name in names}
    back = {name: index.symbol(name) - len(_SMALL) for name in names}
    usual = index.bind_symbols(index.bind_symbols(size, larger), back)
    options = itertools.product(*([*_SMALL, larger[name]] for name in names))
    cases = [dict(zip(names, values, strict=True)) for values in options]
    for candidate in (usual, index.maximum(usual, 0)):
        if len(str(candidate)) < len(str(size)) and all(
            index.bind_symbols(candidate, case) == index.bind_symbols(size, case) for case in cases
        ):
            return candidate
    return size
