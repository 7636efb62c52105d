"""The shapes to compile for, when a call's inputs do not have the shapes that a model declares.

Each loosening keeps the ones before it, so a model is compiled a few times at most, and never
once for each size.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from nnopt.dialects import index
from nnopt.dialects.index import Index, Shape

Sizes = tuple[int, ...]


class LoosenedShapes:
    def __init__(self) -> None:
        self._shared: Mapping[str, Shape] = {}
        self._seen: dict[tuple[str, int], Shape] = {}

    def with_names_split(
        self, declared: Mapping[str, Shape], actual: Mapping[str, Sizes]
    ) -> Mapping[str, Shape]:
        """Return the declared shapes, or ones in which no symbol stands for two sizes."""
        if not _ambiguous(declared, actual):
            return declared
        shapes = {name: self._shared.get(name, shape) for name, shape in declared.items()}
        ambiguous = _ambiguous(shapes, actual)
        taken = {
            *index.symbols(*(n for x in (*shapes.values(), *self._shared.values()) for n in x))
        }
        groups: dict[Index, dict[tuple[int, int], Index]] = {size: {} for size in ambiguous}

        def split(name: str, axis: int, size: Index) -> Index:
            # Axes at one position of several inputs, with one size, are likely to stay equal.
            if (known := groups.get(size)) is None:
                return size
            if (group := (axis, actual[name][axis])) not in known:
                known[group] = _fresh_symbol(name, axis, taken) if known else size
                taken.update(index.symbols(known[group]))
            return known[group]

        shapes = {k: tuple(split(k, *axis) for axis in enumerate(x)) for k, x in shapes.items()}
        self._shared = {**self._shared, **shapes}
        return shapes

    def of_undeclared(self, name: str, actual: Sizes, taken: Container[str]) -> Shape:
        """Return the shape of an input of no declared rank. An axis that has varied is dynamic."""
        before = self._seen.get((name, len(actual)), actual)
        shape = self._seen[name, len(actual)] = tuple(
            old if old == new else _fresh_symbol(name, axis, taken)
            for axis, (old, new) in enumerate(zip(before, actual, strict=True))
        )
        return shape


def symbol_sizes(shapes: Mapping[str, Shape], actual: Mapping[str, Sizes]) -> dict[str, int]:
    pairs = (pair for name, x in shapes.items() for pair in zip(x, actual[name], strict=True))
    return {symbol: n for size, n in pairs if not isinstance(size, int) for symbol in size.symbols}


def _ambiguous(shapes: Mapping[str, Shape], actual: Mapping[str, Sizes]) -> set[Index]:
    first: dict[Index, int] = {}
    pairs = (pair for name, x in shapes.items() for pair in zip(x, actual[name], strict=True))
    return {size for size, n in pairs if first.setdefault(size, n) != n}


def _fresh_symbol(name: str, axis: int, taken: Container[str]) -> Index:
    symbol = f"{name}_{axis}"
    while symbol in taken:
        symbol += "_"
    return index.symbol(symbol)
