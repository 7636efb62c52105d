"""Constant data as an attribute. Small arrays print inline; large ones print only a name."""

from __future__ import annotations

import io
import math
from abc import ABC
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition, prop_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from nnopt.dialects import syntax
from nnopt.dialects.dtypes import Array, DType, Number
from nnopt.dialects.operation import DialectOp
from nnopt.errors import ModelError

INLINE_LIMIT = 16
"""Arrays of at most this many elements are written in the IR itself."""


@dataclass(eq=False)
class Blob:
    """An array that is compared by identity, so that no pass ever hashes a weight."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    contents: Array | None = None
    """The array is None after parsing a name, until the weights file has been attached."""
    inline: bool = False

    @staticmethod
    def of(array: Array, name: str = "constant") -> Blob:
        frozen = array.view()
        frozen.flags.writeable = False
        return Blob(name, array.dtype, array.shape, frozen, inline=array.size <= INLINE_LIMIT)

    @property
    def array(self) -> Array:
        if self.contents is None:
            raise ModelError(
                f"the IR names the weights '{self.name}' but does not hold them; "
                "write it with -o FILE.mlir, which stores them beside it"
            )
        return self.contents


def read_block(file: io.BufferedIOBase, offset: int, size: int) -> Array:
    """Bytes of a file as a read-only array, which is short if the file ends sooner."""
    block = np.empty(max(min(size, file.seek(0, io.SEEK_END) - offset), 0), np.uint8)
    if block.size:
        file.seek(offset)
        block = block[: file.readinto(block.data)]
    block.flags.writeable = False
    return block


@irdl_attr_definition
class BlobAttr(Data[Blob]):
    """`[1.0, 2.0] : f32[2]` or `"conv1.weight" : f32[64, 3, 7, 7]`."""

    name = "nn.blob"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Blob:
        with parser.in_angle_brackets():
            return parse_blob(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_blob(printer, self.data)


class BlobOp(DialectOp, ABC):
    """An op that holds a constant."""

    value = prop_def(BlobAttr)

    def drop_all_references(self) -> None:
        # An erased op lingers in a reference cycle, which must not keep the weights in memory.
        super().drop_all_references()
        self.properties.clear()


def print_blob(printer: Printer, blob: Blob) -> None:
    if blob.inline:
        numbers = (syntax.format_number(x, blob.dtype) for x in blob.array.ravel().tolist())
        printer.print_string(syntax.listed(numbers))
    else:
        printer.print_string_literal(blob.name)
    printer.print_string(f" : {syntax.Shaped(blob.dtype, blob.shape)}")


def _parse_element(parser: AttrParser) -> Number:
    start = parser.pos
    if parser.parse_optional_punctuation("["):
        message = "a constant of any rank is one flat list, as in [1, 2, 3, 4] : i32[2, 2]"
        parser.raise_error(message, start)
    return syntax.parse_number(parser)


def parse_blob(parser: AttrParser) -> Blob:
    name = parser.parse_optional_str_literal()
    values = syntax.parse_list(parser, lambda: _parse_element(parser)) if name is None else ()
    parser.parse_punctuation(":")
    shaped = syntax.parse_shaped(parser)
    shape = tuple(size for size in shaped.shape if isinstance(size, int))
    if shape != shaped.shape:
        parser.raise_error("a constant has a static shape")
    if name is not None:
        return Blob(name, shaped.dtype, shape)
    if len(values) != math.prod(shape):
        parser.raise_error(f"{shaped} needs {math.prod(shape)} values, not {len(values)}")
    for value in values:
        syntax.check_number(parser, value, shaped.dtype)
    blob = Blob.of(np.array(values, shaped.dtype).reshape(shape))
    blob.inline = True
    return blob
