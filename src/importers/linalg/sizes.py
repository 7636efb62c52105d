"""Finds the scalars that are index expressions: those made of sizes, loop counters and numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import formula, index
from nnopt.dialects.dtypes import highest, lowest
from nnopt.dialects.formula import Axes, Scalar
from nnopt.dialects.index import Index
from nnopt.dialects.nn.known_values import is_equal, is_less, quotient, remainder

_FUNCTIONS: dict[str, Callable[..., Index | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: index.maximum(a, -a),
    "div": quotient,
    "rem": remainder,
    "min": index.minimum,
    "max": index.maximum,
    "eq": is_equal,
    "lt": is_less,
    "le": lambda a, b: is_less(a, b + 1),
    "cast": lambda a: a,
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def as_index(
    root: Scalar, bound: Mapping[Scalar, Index] = MappingProxyType({}), axes: Axes | None = None
) -> Index | None:
    """Give a scalar as an index, or a condition as 0 or 1.

    `bound` has symbols for some data, and `axes` are the loops that the scalar is computed in.
    """
    found: dict[Scalar, Index | None] = {}
    for node in formula.nodes(root) if root.dtype.kind in "iub" else ():
        value = bound[node] if node in bound else _derive(node, found)
        found[node] = value if value is not None and _fits(value, node, axes or {}) else None
    return found.get(root)


def _derive(node: Scalar, found: Mapping[Scalar, Index | None]) -> Index | None:
    if isinstance(node, formula.IndexValue):
        return node.value
    if isinstance(node, formula.Literal) and node.dtype.kind in "iub":
        return int(node.value)
    if not isinstance(node, formula.Apply):
        return None
    if node.function == "select":
        return _selected(node, found)
    args = [found[arg] for arg in node.args]
    if None in args or (node.function in ("div", "rem") and args[1] == 0):
        return None
    if node.dtype.kind == "b" and node.function in _LOGIC:
        return int(_LOGIC[node.function](*args))
    value = _FUNCTIONS[node.function](*args) if node.function in _FUNCTIONS else None
    return int(value) if isinstance(value, bool) else value


def _selected(node: formula.Apply, found: Mapping[Scalar, Index | None]) -> Index | None:
    condition, a, b = node.args[0], found[node.args[1]], found[node.args[2]]
    if (decided := found[condition]) is not None or a == b:
        return a if decided else b
    is_order = isinstance(condition, formula.Apply) and condition.function in ("lt", "le")
    if a is None or b is None or not is_order:
        return None
    compared = [found[x] for x in condition.children]
    return (
        index.minimum(a, b)
        if compared == [a, b]
        else index.maximum(a, b)
        if compared == [b, a]
        else None
    )


def _fits(value: Index, node: Scalar, axes: Axes) -> bool:
    """Index arithmetic does not wrap, so it stands only for types that hold any size."""
    if node.dtype.kind not in "iub" or index.largest_number(value) > MAX_ELEMENTS:
        return False
    if isinstance(value, int):
        return bool(lowest(node.dtype) <= value <= highest(node.dtype))
    if node.dtype.itemsize < 8 and _may_wrap(value, node, axes):
        return False
    return node.dtype.itemsize >= 4 and (node.dtype.kind == "i" or index.at_most(0, value))


def _may_wrap(value: Index, node: Scalar, axes: Axes) -> bool:
    names = index.variables(value)
    if not names <= axes.keys():
        return True
    if index.symbols(value, *(axes[name] for name in names)):
        return index.largest_number(value) >= 1 << 16  # This is a hash, which is meant to wrap.
    span = index.bounds(value, axes)
    return not lowest(node.dtype) <= span.low <= span.high <= highest(node.dtype)
