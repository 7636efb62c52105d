"""Pattern matching on graphs, written as expressions: `x * match(nn.SigmoidOp, x)`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.known_values import scalar_constant
from nnopt.errors import UsageError
from nnopt.transforms.matching import either_order, is_about

Part: TypeAlias = "Pattern | float"
"""A number stands for a constant of one element that has that value."""


@dataclass(frozen=True)
class Match:
    named: Mapping[str, Any] = field(default_factory=dict)
    """This holds a `Tensor` for each capture, and the op for each `match` that has a name."""
    ops: tuple[nn.TensorOp, ...] = ()
    """These are the matched ops, with the root first."""

    def is_closed(self) -> bool:
        """Tell whether nothing else reads the ops below the root, so that they die with it."""
        return all(use.operation in self.ops for op in self.ops[1:] for use in op.result.uses)


class Pattern(ABC):
    @abstractmethod
    def extend(self, found: Match, value: SSAValue) -> Iterator[Match]:
        """Yield each way in which `value` fits, given what has been matched so far."""

    @abstractmethod
    def names(self) -> set[str]: ...

    def find(self, value: SSAValue) -> Mapping[str, Any] | None:
        """Return the named values of the first match, whoever else reads its ops."""
        return next((found.named for found in self.extend(Match(), value)), None)

    def __add__(self, other: Part) -> OpPattern:
        return match(nn.AddOp, self, other)

    def __radd__(self, other: Part) -> OpPattern:
        return match(nn.AddOp, other, self)

    def __sub__(self, other: Part) -> OpPattern:
        return match(nn.SubOp, self, other)

    def __rsub__(self, other: Part) -> OpPattern:
        return match(nn.SubOp, other, self)

    def __mul__(self, other: Part) -> OpPattern:
        return match(nn.MulOp, self, other)

    def __rmul__(self, other: Part) -> OpPattern:
        return match(nn.MulOp, other, self)

    def __truediv__(self, other: Part) -> OpPattern:
        return match(nn.DivOp, self, other)

    def __rtruediv__(self, other: Part) -> OpPattern:
        return match(nn.DivOp, other, self)

    def __neg__(self) -> OpPattern:
        return match(nn.NegOp, self)


@dataclass(frozen=True)
class _Capture(Pattern):
    name: str
    where: Callable[[Tensor], object] | None

    def extend(self, found: Match, value: SSAValue) -> Iterator[Match]:
        earlier = found.named.get(self.name)
        is_free = earlier is None or earlier.value is value
        if is_free and (self.where is None or self.where(Tensor(value))):
            yield Match({**found.named, self.name: Tensor(value)}, found.ops)

    def names(self) -> set[str]:
        return {self.name}


@dataclass(frozen=True)
class _Number(Pattern):
    number: float

    def extend(self, found: Match, value: SSAValue) -> Iterator[Match]:
        actual = scalar_constant(value)
        if actual == self.number or (self.number % 1 and is_about(actual, self.number)):
            yield found

    def names(self) -> set[str]:
        return set()


@dataclass(frozen=True)
class OpPattern(Pattern):
    kind: type[nn.TensorOp]
    operands: tuple[Pattern, ...]
    name: str | None
    parameters: Mapping[str, Any]

    def extend(self, found: Match, value: SSAValue) -> Iterator[Match]:
        op = value.owner
        if not isinstance(op, self.kind) or len(op.operands) != len(self.operands):
            return
        if any(op.parameters.get(key) != wanted for key, wanted in self.parameters.items()):
            return
        if self.name is not None and found.named.get(self.name, op) is not op:
            return
        named = found.named if self.name is None else {**found.named, self.name: op}
        for values in either_order(op) if isinstance(op, nn.BinaryOp) else [op.operands]:
            yield from _extend_all(Match(named, (*found.ops, op)), self.operands, list(values))

    def names(self) -> set[str]:
        return {self.name or ""}.union(*(x.names() for x in self.operands)) - {""}


def _extend_all(
    found: Match, patterns: Sequence[Pattern], values: Sequence[SSAValue]
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for further in patterns[0].extend(found, values[0]):
        yield from _extend_all(further, patterns[1:], values[1:])


def capture(name: str, where: Callable[[Tensor], object] | None = None) -> Pattern:
    """Match any tensor for which `where` holds. A name that occurs twice stands for one tensor."""
    return _Capture(name, where)


def match(
    kind: type[nn.TensorOp], /, *operands: Part, name: str | None = None, **parameters: Any
) -> OpPattern:
    """Match an op with just these operands, in either order if it adds or multiplies."""
    is_family = "get_irdl_definition" not in vars(kind)  # A base such as `nn.WindowOp`.
    known = parameters if is_family else kind.get_irdl_definition().properties
    if unknown := sorted(parameters.keys() - known.keys()):  # It would never match.
        listed = ", ".join(known) or "none"
        raise UsageError(f"{kind.name} has no parameter '{unknown[0]}'; it has {listed}")
    parts = tuple(x if isinstance(x, Pattern) else _Number(x) for x in operands)
    plain = {key: tuple(x) if isinstance(x, list) else x for key, x in parameters.items()}
    return OpPattern(kind, parts, name, plain)
