"""The table of converters, and the view of a node that a converter gets.

A converter's signature mirrors the operator's specification. Its positional parameters are the
node's inputs, and its keyword-only parameters are the attributes. A first parameter called
`node` receives the `Node`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nnopt.dialects.dtypes import Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.known_values import KnownValues
from nnopt.errors import ModelError, UnsupportedError

Results = Tensor | Sequence[Tensor]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Node:
    op_type: str
    opset: int
    outputs: tuple[str, ...]
    known: KnownValues

    def value(self, tensor: Tensor, role: str) -> Array:
        """The value of an input that decides shapes, and so must be known while compiling."""
        value = self.known[tensor.value]
        if value is None:
            raise UnsupportedError(
                f"the {role} must be known at compile time, but depends on the model's inputs"
            )
        return value

    def sizes(self, given: Tensor | Sequence[int], role: str) -> list[Index]:
        """Integers that may hold symbols, from an input or from its older attribute form."""
        if not isinstance(given, Tensor):
            return list(given)
        if given.dtype.kind not in "iu":
            raise ModelError(f"the {role} must be integers")
        sizes: list[Index] = self.value(given, role).ravel().tolist()
        return sizes

    def ints(self, given: Tensor | Sequence[int], role: str) -> list[int]:
        sizes = self.sizes(given, role)
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) < len(sizes):
            raise UnsupportedError(f"the {role} cannot depend on a symbolic dimension")
        return fixed


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Results]
    since: int

    def __call__(
        self, node: Node, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        parameters = inspect.signature(self.function).parameters
        args = [node, *inputs] if "node" in parameters else list(inputs)
        if unknown := sorted(attributes.keys() - parameters.keys()):
            raise UnsupportedError(f"the attribute '{unknown[0]}' is not supported")
        try:
            bound = inspect.signature(self.function).bind(*args, **attributes)
        except TypeError as error:
            raise ModelError(f"the inputs or attributes are wrong: {error}") from None
        for name, given in bound.arguments.items():
            absent = any(x is None for x in given) if isinstance(given, tuple) else given is None
            if absent and parameters[name].default is not None:
                raise ModelError(f"the input '{name}' is missing")
        results = self.function(*args, **attributes)
        return [results] if isinstance(results, Tensor) else results


CONVERTERS: dict[str, list[Converter]] = {}


def converts(*op_types: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a converter for the operators as they are from opset `since` on."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            CONVERTERS.setdefault(op_type, []).append(Converter(function, since))
        return function

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    candidates = (c for c in CONVERTERS.get(op_type, ()) if c.since <= opset)
    return max(candidates, key=lambda converter: converter.since, default=None)
