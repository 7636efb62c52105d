"""The table of converters, and the view of a node that a converter gets.

A converter's signature mirrors the operator's specification. Its positional parameters are the
node's inputs, and its keyword-only parameters are the attributes. A first parameter called
`node` receives the `Node`. An operator with no converter is inlined from its ONNX function body.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import NodeView
from nnopt.importers.nodes import Takes as Takes
from nnopt.importers.onnx.values import Value

Results = Value | Sequence[Value]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Node(NodeView):
    opset: int
    outputs: tuple[str, ...]
    precedes_layer: bool
    """Whether a convolution or a matrix product may depend on its results."""

    @property
    def output_count(self) -> int:
        return len(self.outputs)


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Results]
    since: int
    takes: Takes

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(
        self, node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[Value]:
        parameters = self.signature.parameters
        args = [node, *inputs] if "node" in parameters else list(inputs)
        if unknown := sorted(attributes.keys() - parameters.keys()):
            raise UnsupportedError(f"the attribute '{unknown[0]}' is not supported")
        try:
            bound = self.signature.bind(*args, **attributes)
        except TypeError as error:
            raise ModelError(f"the inputs or attributes are wrong: {error}") from None
        for name, given in bound.arguments.items():
            absent = any(x is None for x in given) if isinstance(given, tuple) else given is None
            if absent and parameters[name].default is not inspect.Parameter.empty:
                bound.arguments[name] = parameters[name].default
            elif absent and not _accepts_none(parameters[name]):
                raise ModelError(f"the input '{name}' is missing")
        results = self.function(*bound.args, **bound.kwargs)
        return results if isinstance(results, Sequence) else [results]


def _accepts_none(parameter: inspect.Parameter) -> bool:
    """A plugin may annotate a parameter with a type, with a string, or not at all."""
    if parameter.annotation is parameter.empty:
        return True
    return re.search(r"\b(None|Optional|Any|object)\b", str(parameter.annotation)) is not None


CONVERTERS: dict[str, list[Converter]] = {}


def converts(
    *op_types: str, since: int = 1, takes: Takes = Takes.WIDE
) -> Callable[[Function], Function]:
    """Register a converter for the operators as they are from opset `since` on.

    Outside the standard domain, an operator is named as in "com.microsoft.QGemm".
    """

    def register(function: Function) -> Function:
        for op_type in op_types:
            CONVERTERS.setdefault(op_type, []).append(Converter(function, since, takes))
        return function

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    candidates = (c for c in CONVERTERS.get(op_type, ()) if c.since <= opset)
    return max(candidates, key=lambda converter: converter.since, default=None)
