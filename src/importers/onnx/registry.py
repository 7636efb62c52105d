"""The table of converters, and the view of a node that a converter gets.

A converter's signature mirrors the operator's specification. Its positional parameters are the
node's inputs, and its keyword-only parameters are the attributes. A first parameter called
`node` receives the `Node`. An operator with no converter is inlined from its ONNX function body.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, constant, maximum, minimum
from nnopt.dialects.nn.control_builder import as_size
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.knowledge import Knowledge
from nnopt.importers.onnx.values import Value

Results = Value | Sequence[Value]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    opset: int
    outputs: tuple[str, ...]
    knowledge: Knowledge
    iterations: tuple[Tensor, ...]
    """The counters of the loops around the node."""

    def peek(self, tensor: Tensor) -> Array | None:
        """The tensor's value if it is a constant."""
        value = self.knowledge.values[tensor.value]
        return None if value is None or value.dtype == object else value

    def value(self, tensor: Tensor, role: str) -> Array:
        """The value of an input that decides a rank, an axis or the like.

        If it comes from the model's inputs, the model is compiled again for each value. So
        never ask for data, or for what `sizes` can give.
        """
        value = self.peek(tensor)
        if value is None:
            self.knowledge.demand(role, tensor.value)
        return value

    def ints(self, given: Tensor | Sequence[int], role: str) -> list[int]:
        """Like `value`, for an input of integers or its older attribute form."""
        if not isinstance(given, Tensor):
            return list(given)
        _require_integers(given, role)
        return [] if given.size == 0 else list(self.value(given, role).ravel().tolist())

    def static(self, sizes: Sequence[Index], role: str) -> list[int]:
        """Sizes as numbers. If they are symbolic, the model is compiled again for each shape."""
        if symbols := index.symbols(*sizes):
            self.knowledge.demand(role, symbols=symbols)
        return [index.nominal(size) for size in sizes]

    def entries(self, given: Tensor | Sequence[int], role: str) -> list[Index | Tensor]:
        """Each element as an index expression if that is known, and otherwise as a scalar."""
        if not isinstance(given, Tensor):
            return list(given)
        _require_integers(given, role)
        if (known := self.knowledge.values[given.value]) is not None:
            return list(known.ravel().tolist())
        if isinstance(joined := given.value.owner, nn.ConcatOp) and given.rank == 1:
            return [entry for part in joined.inputs for entry in self.entries(Tensor(part), role)]
        (count,) = self.static([given.size], f"length of the {role}")
        if count > 4 * nn.MAX_RANK and count > len(self.outputs):
            raise ModelError(f"the {role} cannot have {count} entries")
        flat = given.reshape([count]).cast(I64)
        return [flat.take(constant(position, I64)) for position in range(count)]

    def sizes(self, given: Tensor | Sequence[int], role: str, signed: bool = False) -> list[Index]:
        """Integers as index expressions. Those that come from data get symbols of their own.

        Unless they are `signed`, a negative one is an error when the model runs.
        """

        def bind(entry: Tensor) -> Index:
            if not signed:
                return as_size(entry, "size")
            above = minimum(maximum(entry, 0), MAX_ELEMENTS)
            below = -maximum(minimum(entry, 0), -MAX_ELEMENTS)
            return as_size(above, "above") - as_size(below, "below")

        return [bind(x) if isinstance(x, Tensor) else x for x in self.entries(given, role)]


def _require_integers(tensor: Tensor, role: str) -> None:
    if tensor.dtype.kind not in "iu":
        raise ModelError(f"the {role} must be integers")


class Takes(Enum):
    """What a converter is prepared to be given."""

    WIDE = auto()
    """Tensors, with narrow types such as float16 widened. The results are narrowed again."""
    NARROW = auto()
    """Tensors of any element type, as they are."""
    ANYTHING = auto()
    """Sequences and optionals too."""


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
            if absent and "None" not in parameters[name].annotation:
                raise ModelError(f"the input '{name}' is missing")
        results = self.function(*args, **attributes)
        return results if isinstance(results, Sequence) else [results]


CONVERTERS: dict[str, list[Converter]] = {}


def converts(
    *op_types: str, since: int = 1, takes: Takes = Takes.WIDE
) -> Callable[[Function], Function]:
    """Register a converter for the operators as they are from opset `since` on."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            CONVERTERS.setdefault(op_type, []).append(Converter(function, since, takes))
        return function

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    candidates = (c for c in CONVERTERS.get(op_type, ()) if c.since <= opset)
    return max(candidates, key=lambda converter: converter.since, default=None)
