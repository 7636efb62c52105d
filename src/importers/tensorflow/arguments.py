"""Reading the small inputs that give an op its axes, counts and paddings."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node

Ints = Sequence[int]


def require_rank(x: Tensor, rank: int, role: str = "input") -> None:
    if x.rank != rank:
        raise ModelError(f"the {role} must have rank {rank}, not the shape {listed(x.shape)}")


def one_int(node: Node, given: Tensor, role: str) -> int:
    return node.ints(_single(given, role), role)[0]


def one_axis(node: Node, x: Tensor, axis: Tensor) -> int:
    return x.axis(one_int(node, axis, "axis"))


def one_size(node: Node, given: Tensor, role: str) -> Index:
    return node.sizes(_single(given, role), role)[0]


def paired_sizes(node: Node, given: Tensor, count: int, role: str) -> Shape:
    """A matrix with a row for each axis, as `nn.pad` lists it: the starts, and then the ends."""
    entries = node.sizes(with_shape(given, [count, 2], role), role)
    if any(index.at_most(entry, -1) for entry in entries):
        raise ModelError(f"the {role} cannot be negative")
    return (*entries[::2], *entries[1::2])


def _single(given: Tensor, role: str) -> Tensor:
    nn.Requirements().equal(given.size, 1, f"the {role} must be a single number")
    return given.reshape(())
