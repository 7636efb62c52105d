"""Ops that make a tensor out of nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from nnopt.dialects import index, syntax
from nnopt.dialects.blob import Blob, BlobAttr, BlobOp, parse_blob, print_blob
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Scalar, Source, Write, index_value
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.base import Requirements, TensorOp, TensorType
from nnopt.dialects.parameters import Dim, Dims, Ints


@irdl_op_definition
class ConstantOp(TensorOp, BlobOp):
    name = "nn.constant"

    @classmethod
    def holding(cls, blob: Blob) -> Self:
        return cls.create(
            result_types=[TensorType.of(blob.dtype, blob.shape)],
            properties={"value": BlobAttr(blob)},
        )

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        return TensorType.of(self.value.data.dtype, self.value.data.shape)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_blob(printer, self.value.data)
        syntax.print_location(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.holding(parse_blob(parser))


def constant_blob(value: SSAValue) -> Blob | None:
    """Returns the data of an `nn.constant`. `known_values` looks further, through other ops."""
    return value.owner.value.data if isinstance(value.owner, ConstantOp) else None


@irdl_op_definition
class SizesOp(TensorOp):
    """Integers that follow from dimension symbols, such as the shape of a tensor."""

    name = "nn.sizes"
    values = prop_def(Dims)
    shape = prop_def(Ints)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        count = len(self.values.data)
        require.equal(index.product(self.shape.data), count, f"the shape must hold {count} values")
        require.that(not index.variables(*self.values.data), "a size cannot hold a loop variable")
        return TensorType.of(I64, self.shape.data)

    def writes(self, operands: Sequence[Source], axis_names: Sequence[str]) -> list[Write]:
        return [
            Write({}, index.delinearize(offset, self.shape.data), index_value(value))
            for offset, value in enumerate(self.values.data)
        ]


@irdl_op_definition
class IotaOp(TensorOp):
    """0, 1, 2 and so on."""

    name = "nn.iota"
    count = prop_def(Dim)

    def infer(self, require: Requirements, operands: Sequence[TensorType]) -> TensorType:
        return TensorType.of(I64, [self.count.data])

    def element(self, at: Shape, operands: Sequence[Source]) -> Scalar:
        return index_value(at[0])
