"""Computing index expressions with NumPy, at many points at once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import numpy as np

from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.index import Atom, Index, interpret, variables

_FUNCTIONS = {"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


def evaluate(index: Index, points: Mapping[str, Array], sizes: Mapping[str, int]) -> Array:
    """Compute an index at many points at once. The arrays of the variables broadcast."""

    def atom_value(atom: Atom) -> Array | int:
        if not atom.args:
            return (sizes if atom.kind == "symbol" else points)[atom.name]
        return reduce(_FUNCTIONS[atom.kind], (evaluate(x, points, sizes) for x in atom.args))

    return np.asarray(interpret(index, atom_value), I64)


def on_grid(index: Index, extents: Mapping[str, int], sizes: Mapping[str, int]) -> Array:
    """Compute an index at every point of some loops, with one array axis for each of them."""
    points = {
        name: np.arange(extents[name]).reshape([-1 if x == name else 1 for x in extents])
        for name in variables(index)
    }
    return np.array(evaluate(index, points, sizes), ndmin=len(extents))
