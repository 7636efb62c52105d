"""The types and attributes of the `loop` dialect."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import MISSING, dataclass, fields
from enum import StrEnum
from typing import Any, TypeAlias

from xdsl.context import Context
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import dtypes, syntax
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Parameter
from nnopt.machine import GpuMachine, Machine


@irdl_attr_definition
class BufferType(syntax.ShapedType):
    """`!loop.buffer<f32[56, 56, 64]>`: dense, row-major memory."""

    name = "loop.buffer"

    @property
    def bytes(self) -> Index:
        return self.size * self.dtype.itemsize


def buffer_type(value: SSAValue) -> BufferType:
    if not isinstance(value.type, BufferType):
        raise VerifyException(f"expected a buffer, not {value.type}")
    return value.type


SCALAR_TYPES = {dtype: Parser(Context(), name).parse_type() for dtype, name in dtypes.NAMES.items()}
_DTYPES = {scalar: dtype for dtype, scalar in SCALAR_TYPES.items()}


def dtype_of(value: SSAValue) -> DType:
    if value.type not in _DTYPES:
        raise VerifyException(f"expected a scalar, not {value.type}")
    return _DTYPES[value.type]


class AxisKind(StrEnum):
    """How the iterations of an axis run. Only an `ordered` one may see the others' stores.

    `microkernel` means what `plain` does, and asks for one call in place of the whole loop.
    Those from `block` on are for GPUs, and are plain loops on a CPU.
    """

    PLAIN = "plain"
    ORDERED = "ordered"
    PARALLEL = "parallel"
    UNROLL = "unroll"
    VECTOR = "vector"
    DOT = "dot"
    DOT16 = "dot16"
    SLIDE = "slide"
    MICROKERNEL = "microkernel"
    BLOCK = "block"
    TEAM = "team"
    THREAD = "thread"
    INLINE = "inline"
    MMA = "mma"


_COUNTED = (AxisKind.VECTOR, AxisKind.SLIDE)
"""A number follows these kinds."""


@dataclass(frozen=True)
class Axis:
    """A loop variable, written `name < extent kind`."""

    name: str
    extent: Index
    kind: AxisKind = AxisKind.PLAIN
    lanes: int = 1
    """One register holds this many iterations of a vector axis, and one trip of a slide."""

    @property
    def in_registers(self) -> bool:
        """Whether all the iterations run side by side, as part of a register tile."""
        return self.kind in (AxisKind.UNROLL, AxisKind.VECTOR) or self.is_dot

    @property
    def is_dot(self) -> bool:
        """Whether one instruction may add all its products to a sum. It means what `unroll` does.

        `dot16` also promises that two neighbouring products sum to a number that fits in i16.
        """
        return self.kind in (AxisKind.DOT, AxisKind.DOT16)

    def __str__(self) -> str:
        kind = "" if self.kind == AxisKind.PLAIN else f" {self.kind}"
        lanes = f" {self.lanes}" if self.kind in _COUNTED else ""
        return f"{self.name} < {self.extent}{kind}{lanes}"


def unused_name(stem: str, taken: Container[str]) -> str:
    """A name for an axis: `stem`, or else `stem_2`, `stem_3` and so on."""
    name, copies = stem, 1
    while name in taken:
        copies += 1
        name = f"{stem}_{copies}"
    return name


@irdl_attr_definition
class AxesAttr(Parameter[tuple[Axis, ...]]):
    """In generic form an axis is `name : extent`, since upstream pairs each `<` with a `>`."""

    name = "loop.axes"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> tuple[Axis, ...]:
        def parse_axis() -> Axis:
            name = parser.parse_identifier()
            if not parser.parse_optional_punctuation(":"):
                parser.parse_punctuation("<")
            extent = syntax.parse_index(parser)
            kind = AxisKind(parser.parse_optional_keyword_in(set(AxisKind)) or AxisKind.PLAIN)
            lanes = parser.parse_integer() if kind in _COUNTED else 1
            return Axis(name, extent, kind, lanes)

        return syntax.parse_list(parser, parse_axis)

    def print_parameter(self, printer: Printer) -> None:
        axes = (str(axis).replace("<", ":", 1) for axis in self.data)
        printer.print_string(f"<{syntax.listed(axes)}>")

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@dataclass(frozen=True)
class Position:
    """The index on one axis of a buffer."""

    index: Index | None
    """The index is None when an operand gives it."""
    padded: bool = False
    """Whether it may fall outside the buffer; written with a `?` after it."""

    def __str__(self) -> str:
        return ("_" if self.index is None else str(self.index)) + (" ?" if self.padded else "")


def parse_position(parser: AttrParser) -> Position:
    if parser.parse_optional_keyword("_"):
        return Position(None)
    return Position(syntax.parse_index(parser), parser.parse_optional_punctuation("?") is not None)


@irdl_attr_definition
class PositionsAttr(Parameter[tuple[Position, ...]]):
    name = "loop.positions"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> tuple[Position, ...]:
        return syntax.parse_list(parser, lambda: parse_position(parser))

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@dataclass(frozen=True)
class Step:
    """One scheduling primitive with its arguments, such as `split(c, 64, panel, lane)`."""

    primitive: str
    args: tuple[str | int, ...]

    def __str__(self) -> str:
        return f"{self.primitive}({', '.join(map(str, self.args))})"


Schedule: TypeAlias = tuple[Step, ...]


@irdl_attr_definition
class ScheduleAttr(Parameter[Schedule]):
    name = "loop.schedule"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Schedule:
        def parse_argument() -> str | int:
            return parser.parse_optional_identifier() or parser.parse_integer()

        def parse_step() -> Step:
            name = parser.parse_identifier()
            args = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
            return Step(name, tuple(args))

        return syntax.parse_list(parser, parse_step)

    @property
    def text(self) -> str:
        return syntax.listed(self.data)


@irdl_attr_definition
class MachineAttr(Parameter[Machine | GpuMachine]):
    """The figures of a CPU or of a GPU. The name of the first one tells which."""

    name = "loop.machine"

    @classmethod
    def parse_value(cls, parser: AttrParser) -> Machine | GpuMachine:
        def parse_figure() -> tuple[str, Any]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            if name in ("dot", "precision"):
                return name, parser.parse_identifier()
            flag = parser.parse_optional_boolean()
            return name, parser.parse_integer(allow_negative=False) if flag is None else flag

        figures = dict(parser.parse_comma_separated_list(parser.Delimiter.NONE, parse_figure))
        kind = GpuMachine if "processors" in figures else Machine
        try:
            machine = kind(**figures)
        except TypeError:
            parser.raise_error(f"expected the figures {', '.join(x.name for x in fields(kind))}")
        if any(x.default is MISSING and figures[x.name] < 1 for x in fields(kind)):
            parser.raise_error("every figure of a machine is at least 1")
        return machine

    @property
    def text(self) -> str:
        figures = ((field, getattr(self.data, field.name)) for field in fields(self.data))
        stated = (f"{x.name} = {value}" for x, value in figures if value != x.default)
        return ", ".join(stated).lower()
