"""Defines the tensor type, and the base class of every `nn` op.

An op states two things: `infer`, its result type and what it requires of its operands, and
`element`, the formula for one element of the result. Verification, reference evaluation, fusion
and lowering all follow from those.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, Self

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    BaseAttr,
    OptionalDef,
    VariadicDef,
    irdl_attr_definition,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index, syntax
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F32, NAMES, DType, kind_of
from nnopt.dialects.formula import Scalar, Source, Write, fresh_axes
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.operation import DialectOp
from nnopt.dialects.parameters import Parameter
from nnopt.errors import ModelError, UsageError
from nnopt.support.memo import Memo

MAX_RANK = 32
MAX_TERM = 256 * MAX_ELEMENTS


@irdl_attr_definition
class TensorType(syntax.ShapedType):
    """`!nn.tensor<f32[@batch, 3, 224, 224]>`. The rank is static; sizes may be symbolic."""

    name = "nn.tensor"


def type_of(value: SSAValue) -> TensorType:
    if not isinstance(kind := value.type, TensorType):
        raise ModelError(f"expected an !nn.tensor, not {kind}")
    return kind


@dataclass(frozen=True)
class Condition:
    """`zero == 0` must hold once the symbols have values."""

    zero: Index
    message: str


@dataclass
class Requirements:
    """Checks an op's operands. What depends on a symbol is kept to be checked at run time."""

    deferred: list[Condition] = field(default_factory=list)

    def that(self, holds: bool, message: str) -> None:
        if not holds:
            raise ModelError(message)

    def equal(self, a: Index, b: Index, message: str) -> None:
        if a != b:
            gap = index.bounds(a - b)
            self.that(gap.low <= 0 <= gap.high, message)
            self.deferred.append(Condition(a - b, message))

    def at_most(self, a: Index, b: Index, message: str) -> None:
        if not index.at_most(a, b):
            self.equal(index.minimum(b - a, 0), 0, message)

    def computable(self, *indices: Index) -> None:
        """Generated code works in 64 bits, where a huge term would wrap and slip past a check."""
        largest = max(map(index.largest_number, indices), default=0)
        self.that(largest <= MAX_TERM, f"{largest:,} is too large for a size or an offset")

    def axis(self, axis: int, rank: int) -> None:
        message = f"axis {axis} does not exist in a tensor of rank {rank}"
        self.that(axis >= 0, f"{message}; an op counts its axes from 0, and not from the end")
        self.that(axis < rank, message)

    def same_dtype(self, *types: TensorType, kinds: str = "fiubn") -> DType:
        names = " and ".join(dict.fromkeys(NAMES[t.dtype] for t in types))
        one = len({t.dtype for t in types}) == 1
        self.that(one, f"the operands must have one element type, but are {names}")
        self.that(kind_of(types[0].dtype) in kinds, f"the element type cannot be {names}")
        return types[0].dtype

    def broadcasts_to(self, shape: Shape, wide: Shape, message: str = "") -> None:
        message = message or (
            f"shape {syntax.listed(shape)} does not broadcast to {syntax.listed(wide)}"
        )
        self.that(len(shape) <= len(wide), message)
        for size, full in zip(reversed(shape), reversed(wide), strict=False):
            self.equal((size - 1) * (size - full), 0, message)

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that all of `shapes` broadcast to."""
        rank = max(map(len, shapes))
        result: list[Index] = []
        for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            wide = [size for size in sizes if size != 1]
            static = [size for size in wide if isinstance(size, int)]
            result.append(static[0] if static else _broadcast_size(wide))
        message = f"shapes {' and '.join(map(syntax.listed, shapes))} do not broadcast together"
        for shape in shapes:
            self.broadcasts_to(shape, tuple(result), message)
        return tuple(result)


def _broadcast_size(sizes: Sequence[Index]) -> Index:
    """The largest of some symbolic sizes, unless one is 0: that broadcasts with 1 to give 0."""
    distinct = list(dict.fromkeys(part for size in sizes for part in _broadcast_parts(size)))
    return _largest_or_zero(distinct) if len(distinct) > 1 else index.product(distinct)


def _largest_or_zero(sizes: Sequence[Index]) -> Index:
    present: Index = 1
    return reduce(index.maximum, sizes) * reduce(index.minimum, sizes, present)


def _broadcast_parts(size: Index) -> Sequence[Index]:
    """The sizes that one was broadcast from, so that broadcasting again changes nothing."""
    lists = ([x for x in atom.args if x != 1] for atom in index.atoms(size) if atom.kind == "max")
    return next((parts for parts in lists if parts and _largest_or_zero(parts) == size), [size])


class TensorOp(DialectOp, ABC):
    """An op with one tensor result, written `nn.name %a, %b {parameter = ...} : f32[...]`."""

    result = result_def(TensorType)
    traits = traits_def(Pure())

    @abstractmethod
    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        """Check the operands and give the result's type."""

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        """The formula for `result[at]`. An op that has none overrides `writes` instead."""
        raise NotImplementedError

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        """The assignments that together fill the result."""
        axes, at = fresh_axes(axis_names, self.type.shape)
        return [Write(axes, at, self.element(at, operands))]

    def tied_operand(self) -> SSAValue | None:
        """The operand whose memory the result may take over, as in destination-passing style.

        The op's first write must do no more than copy it, element for element from the start,
        and no other write may read it in that role. In place, that write is left out.
        """
        return None

    def axis_names(self) -> list[str]:
        """Names the loops over the result."""
        return [f"i{axis}" for axis in range(len(self.type.shape))]

    def has_element_formula(self) -> bool:
        return type(self).element is not TensorOp.element

    @property
    def type(self) -> TensorType:
        return type_of(self.result)

    @property
    def parameters(self) -> dict[str, Any]:
        """The properties as plain values, in the form that `of` takes."""
        return {
            name: value.data
            for name, value in self.properties.items()
            if isinstance(value, Parameter)
        }

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the source model's nodes that the op stands for."""
        return provenance.sources(self)

    @classmethod
    def of(cls, *operands: SSAValue, **parameters: Any) -> Self:
        """Create the op from plain parameter values, inferring its result type."""
        properties = _properties(cls, parameters)
        _check_operand_count(cls, len(operands))

        def infer() -> _Inferred:
            op = cls.create(operands=operands, result_types=[_UNTYPED], properties=properties)
            try:
                return op._infer()
            finally:
                op.erase()

        inferred, _ = _inferences.recall(_signature(cls, operands, properties), infer)
        return cls.create(operands=operands, result_types=[inferred], properties=properties)

    @property
    def signature(self) -> Hashable | None:
        """A key that is equal for ops with the same type and formula. Not every op has one.

        Work on an op that recurs in every block of a model is done once, under this key.
        """
        return None if self.regions else _signature(type(self), self.operands, self.properties)

    def _infer(self) -> _Inferred:
        require = Requirements()
        return self.check(require), tuple(require.deferred)

    def check(self, require: Requirements) -> TensorType:
        inferred = self.infer(require, [type_of(operand) for operand in self.operands])
        require.that(len(inferred.shape) <= MAX_RANK, f"the limit on rank is {MAX_RANK}")
        count = index.product(size for size in inferred.shape if isinstance(size, int) and size)
        require.that(
            index.at_most(count, MAX_ELEMENTS),
            f"{inferred.data} is over the limit of {MAX_ELEMENTS:,} elements",
        )
        for size in inferred.shape:
            require.that(not index.variables(size), "a size cannot hold a loop variable")
            require.at_most(0, size, f"the result would have the shape {inferred.data}")
        require.computable(*inferred.shape, *(condition.zero for condition in require.deferred))
        return inferred

    def conditions(self) -> Sequence[Condition]:
        """Lists the conditions on dynamic shapes that must be checked at run time."""
        return _inferences.recall(self.signature, self._infer)[1]

    def verify_(self) -> None:
        try:
            inferred = self.check(Requirements())
        except ModelError as error:
            raise VerifyException(str(error)) from error
        if inferred != self.type:
            raise VerifyException(f"the result is {inferred.data}, not {self.type.data}")

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        if shown := self.parameters_text():
            printer.print_string(f" {shown}")
        printer.print_string(f" : {self.type.data}")
        syntax.print_location(printer, self)

    def parameters_text(self) -> str:
        defaults = _defaults(type(self))
        shown = [
            f"{name} = {value.text}"
            for name in _parameter_kinds(type(self))
            if isinstance(value := self.properties[name], Parameter) and value != defaults.get(name)
        ]
        return f"{{{', '.join(shown)}}}" if shown else ""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_optional_undelimited_comma_separated_list(
            lambda: syntax.parse_optional_value(parser), lambda: syntax.parse_value(parser)
        )
        kinds = _parameter_kinds(cls)

        def parse_parameter() -> tuple[str, Attribute]:
            name = parser.parse_identifier()
            if name not in kinds:
                parser.raise_error(f"{cls.name} has no parameter '{name}'")
            parser.parse_punctuation("=")
            return name, kinds[name](kinds[name].parse_value(parser))

        given = parser.parse_optional_comma_separated_list(parser.Delimiter.BRACES, parse_parameter)
        parser.parse_punctuation(":")
        return cls.create(
            operands=operands or (),
            result_types=[TensorType(syntax.parse_shaped(parser))],
            properties=_defaults(cls) | dict(given or ()),
        )


_UNTYPED = TensorType.of(F32, ())

_Inferred = tuple[TensorType, Sequence[Condition]]
_inferences = Memo[_Inferred]()


def _signature(
    kind: type[TensorOp], operands: Iterable[SSAValue], properties: Mapping[str, Attribute]
) -> Hashable | None:
    """A constant is more than its parameters, and a plugin's op may look at anything."""
    if not kind.name.startswith("nn.") or len(properties) != len(_parameter_kinds(kind)):
        return None
    types = [type_of(operand).data for operand in operands]
    return kind, *[(x.dtype, x.shape) for x in types], *properties.items()


def _properties(op: type[TensorOp], parameters: Mapping[str, Any]) -> dict[str, Attribute]:
    kinds, properties = _parameter_kinds(op), {**_defaults(op)}
    for name, value in parameters.items():
        if name not in kinds:
            known = ", ".join(kinds) or "none"
            raise UsageError(f"{op.name} has no parameter '{name}'; it has {known}")
        try:
            properties[name] = kinds[name].of(value)
        except UsageError as error:
            raise UsageError(f"the parameter '{name}' of {op.name}: {error}") from None
    if missing := [name for name in kinds if name not in properties]:
        names = ", ".join(map(repr, missing))
        raise UsageError(f"{op.name} needs the parameter{'s' * (len(missing) > 1)} {names}")
    return properties


def _check_operand_count(op: type[TensorOp], count: int) -> None:
    least, most, spelled = _operand_counts(op)
    if not least <= count <= most:
        raise UsageError(f"{op.name} takes the operands ({spelled}), but got {count}")


@cache
def _operand_counts(op: type[TensorOp]) -> tuple[int, float, str]:
    """The fewest and the most operands, and their names."""
    operands = op.get_irdl_definition().operands
    marks = {
        name: "?" if isinstance(x, OptionalDef) else "..." if isinstance(x, VariadicDef) else ""
        for name, x in operands
    }
    most = math.inf if "..." in marks.values() else len(marks)
    return [*marks.values()].count(""), most, ", ".join(map("".join, marks.items()))


@cache
def _parameter_kinds(op: type[TensorOp]) -> dict[str, type[Parameter[Any]]]:
    return {
        name: definition.constr.attr
        for name, definition in op.get_irdl_definition().properties.items()
        if isinstance(definition.constr, BaseAttr) and issubclass(definition.constr.attr, Parameter)
    }


@cache
def _defaults(op: type[TensorOp]) -> dict[str, Attribute]:
    return {
        name: definition.default_value
        for name, definition in op.get_irdl_definition().properties.items()
        if definition.default_value is not None
    }
