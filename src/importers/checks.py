"""A model's own assertions. They are settled while importing if they can be, or else run."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, add
from nnopt.importers.nodes import Node


def assert_all(node: Node, holds: Tensor, message: str) -> None:
    """Stop the run with `message` unless every element of `holds` is true."""
    if holds.size == 0 or ((known := node.peek(holds)) is not None and known.all()):
        return
    every = holds if holds.size == 1 else holds.reduce("min", range(holds.rank))
    add(nn.AssertOp.of(every.reshape(()).value, message))
