"""The table of converters, and the view of a node that a converter gets.

A converter's signature mirrors the op's definition in `tf.raw_ops`. Its positional parameters are
the inputs, where a list of inputs such as ConcatV2's `values` is one parameter. Its keyword-only
parameters are the attributes that it wants, with TensorFlow's defaults filled in. A first
parameter called `node` receives the `Node`. Results are cast to the types that the node declares.

A converter may leave out the attributes that give types and counts, and those it `ignores`. Any
other that it leaves out must have its default value, or else the node is refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from nnopt.importers.nodes import NodeView
from nnopt.importers.nodes import Takes as Takes
from nnopt.importers.tensorflow.values import Value

Results = Value | Sequence[Value]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Node(NodeView):
    declared_outputs: int
    used_outputs: frozenset[int]
    """The positions of the outputs that are read. A converter may stop after the last of them."""

    @property
    def output_count(self) -> int:
        return self.declared_outputs


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Results]
    takes: Takes
    ignores: Collection[str]

    def __call__(
        self, node: Node, inputs: Sequence[object], attributes: Mapping[str, object]
    ) -> Sequence[Value]:
        results = self.function(*([node, *inputs] if self.takes_node else inputs), **attributes)
        return results if isinstance(results, Sequence) else [results]

    @cached_property
    def takes_node(self) -> bool:
        return "node" in inspect.signature(self.function).parameters

    @cached_property
    def attributes(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return frozenset(x.name for x in parameters if x.kind == x.KEYWORD_ONLY)


CONVERTERS: dict[str, Converter] = {}


def converts(
    *op_types: str, takes: Takes = Takes.WIDE, ignores: Collection[str] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function, takes, ignores)))
        return function

    return register
