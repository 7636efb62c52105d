"""Pruned weights, which a file stores without their zeros."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnopt.dialects.dtypes import Array
from nnopt.errors import ModelError
from nnopt.importers.tflite.schema import FIELDS
from nnopt.importers.tflite.tables import Table

_INDEX_TYPES = {1: "i", 2: "H", 3: "B"}


@dataclass(frozen=True, eq=False)
class Level:
    """An axis. It has every position up to `size`, or lists some as compressed sparse rows do."""

    size: int
    rows: tuple[Array, Array] | None
    """The CSR arrays: where each row of the level above starts, and the positions."""

    @staticmethod
    def read(table: Table) -> Level:
        def indices(name: str) -> Array:
            if (vector := table.child(name, ["values"])) is None:
                raise LookupError("a sparse axis lacks its positions")
            code = _INDEX_TYPES[table.scalar(f"{name}_type", "B")]
            return vector.vector("values", code).astype(np.int64)

        is_sparse = table.scalar("format", "B")
        rows = (indices("array_segments"), indices("array_indices")) if is_sparse else None
        return Level(table.scalar("dense_size", "i"), rows)


@dataclass(frozen=True, eq=False)
class Sparsity:
    order: tuple[int, ...]
    """The axis of each level. Those past the tensor's rank run within a block."""
    blocked_axes: tuple[int, ...]
    levels: tuple[Level, ...]

    @staticmethod
    def read(table: Table) -> Sparsity:
        levels = map(Level.read, table.children("dim_metadata", FIELDS["DimensionMetadata"]))
        return Sparsity(table.ints("traversal_order"), table.ints("block_map"), tuple(levels))

    def dense(self, values: Array, shape: tuple[int, ...]) -> Array:
        result = np.zeros(shape, values.dtype)
        at = dict(zip(self.order, self._positions(result.size), strict=True))
        for inner, axis in enumerate(self.blocked_axes, len(shape)):
            at[axis] = at[axis] * self.levels[self.order.index(inner)].size + at[inner]
        result[tuple(at[axis] for axis in range(len(shape)))] = values
        return result

    def _positions(self, most: int) -> list[Array]:
        """Return the position of every stored value, on each level."""
        found: list[Array] = []
        for level in self.levels:
            above = found[0].size if found else 1
            counts = np.full(above, level.size) if level.rows is None else np.diff(level.rows[0])
            if counts.sum() > most:
                raise ModelError("a sparse tensor has more values than its shape has room for")
            own = np.tile(np.arange(level.size), above) if level.rows is None else level.rows[1]
            found = [*(np.repeat(outer, counts) for outer in found), own]
        return found
