"""Upstream's `llvm` dialect: xDSL's, with the ops that it lacks or has only for scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects import llvm
from xdsl.dialects.builtin import (
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntAttr,
    IntegerAttr,
    TensorType,
    VectorType,
    i1,
    i32,
    i64,
)
from xdsl.dialects.utils import parse_dynamic_index_list_without_types, print_dynamic_index_list
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    ParsePropInAttrDict,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from nnopt.dialects import syntax

MACHINE_CODE = "nnopt.machine_code"
"""This attribute of a function holds halfwords, which are emitted in place of its body."""

POINTER = llvm.LLVMPointerType()

_NO_FLAGS, _STRICT = IntegerAttr(0, i32), llvm.FastMathAttr(None)
MONOTONIC = IntegerAttr(2, i64)


@irdl_op_definition
class FCmpOp(IRDLOperation):
    name = "llvm.fcmp"
    T: ClassVar = VarConstraint("T", AnyAttr())
    predicate = prop_def(IntegerAttr)
    fastmathFlags = prop_def(llvm.FastMathAttr, default_value=_STRICT)
    lhs = operand_def(T)
    rhs = operand_def(T)
    result = result_def()
    traits = traits_def(Pure())

    @property
    def condition(self) -> str:
        return llvm.FCmpPredicateFlag.from_int(self.predicate.value.data)

    def print(self, printer: Printer) -> None:
        printer.print_string(f' "{self.condition}" ')
        printer.print_list(self.operands, printer.print_ssa_value)
        printer.print_string(f" : {self.lhs.type}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        code = llvm.FCmpPredicateFlag(parser.parse_str_literal()).to_int()
        names = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_unresolved_operand
        )
        parser.parse_punctuation(":")
        kind = parser.parse_type()
        return cls.create(
            operands=parser.resolve_operands(names, [kind, kind], parser.pos),
            result_types=[VectorType(i1, kind.shape) if isinstance(kind, VectorType) else i1],
            properties={"predicate": IntegerAttr(code, i64)},
        )


@irdl_op_definition
class SelectOp(IRDLOperation):
    name = "llvm.select"
    T: ClassVar = VarConstraint("T", AnyAttr())
    fastmathFlags = prop_def(llvm.FastMathAttr, default_value=_STRICT)
    condition = operand_def()
    if_true = operand_def(T)
    if_false = operand_def(T)
    result = result_def(T)
    traits = traits_def(Pure())
    irdl_options = (ParsePropInAttrDict(),)
    assembly_format = (
        "$condition `,` $if_true `,` $if_false attr-dict `:` type($condition) `,` type($result)"
    )


@irdl_op_definition
class UIToFPOp(llvm.GenericCastOp):
    name = "llvm.uitofp"


@irdl_op_definition
class AddrSpaceCastOp(llvm.GenericCastOp):
    name = "llvm.addrspacecast"


@irdl_op_definition
class TruncOp(llvm.GenericCastOp):
    """xDSL gives the flags a type that upstream no longer does."""

    name = "llvm.trunc"
    overflowFlags = prop_def(IntegerAttr, default_value=_NO_FLAGS)
    irdl_options = (ParsePropInAttrDict(),)


@irdl_op_definition
class ExtractElementOp(IRDLOperation):
    name = "llvm.extractelement"
    T: ClassVar = VarConstraint("T", AnyAttr())
    vector = operand_def(VectorType.constr(T))
    position = operand_def()
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = "$vector `[` $position `:` type($position) `]` attr-dict `:` type($vector)"


@irdl_op_definition
class GEPOp(IRDLOperation):
    """With a vector of offsets, it gives a vector of pointers."""

    name = "llvm.getelementptr"
    elem_type = prop_def()
    rawConstantIndices = prop_def(DenseArrayBase.constr(i32))
    noWrapFlags = prop_def(IntegerAttr, default_value=_NO_FLAGS)
    pointer = operand_def()
    offsets = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    BY_ONE_OPERAND: ClassVar = DenseArrayBase.from_list(i32, [llvm.GEP_USE_SSA_VAL])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.pointer)
        constants = self.rawConstantIndices.iter_values()
        print_dynamic_index_list(printer, llvm.GEP_USE_SSA_VAL, self.offsets, constants)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)
        printer.print_string(", ")
        printer.print_attribute(self.elem_type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        pointer = parser.parse_unresolved_operand()
        offsets, constants = parse_dynamic_index_list_without_types(parser, llvm.GEP_USE_SSA_VAL)
        parser.parse_punctuation(":")
        types = parser.parse_function_type()
        parser.parse_punctuation(",")
        return cls.create(
            operands=parser.resolve_operands([pointer, *offsets], types.inputs.data, parser.pos),
            result_types=types.outputs.data,
            properties={
                "elem_type": parser.parse_type(),
                "rawConstantIndices": DenseArrayBase.from_list(i32, constants),
            },
        )


@irdl_op_definition
class CompareExchangeOp(IRDLOperation):
    """A relaxed `cmpxchg`. It gives the old value, and whether it stored the new one."""

    name = "llvm.cmpxchg"
    success_ordering = prop_def(MONOTONIC)
    failure_ordering = prop_def(MONOTONIC)
    pointer = operand_def(llvm.LLVMPointerType)
    expected = operand_def()
    replacement = operand_def()
    result = result_def(llvm.LLVMStructType)

    @classmethod
    def of(cls, operands: Sequence[SSAValue]) -> Self:
        return cls.create(
            operands=operands,
            result_types=[llvm.LLVMStructType.from_type_list([operands[-1].type, i1])],
            properties={"success_ordering": MONOTONIC, "failure_ordering": MONOTONIC},
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)
        printer.print_string(f" monotonic monotonic : {self.pointer.type}, {self.expected.type}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = syntax.parse_values(parser)
        for text in ("monotonic", "monotonic", ":"):
            parser.parse_characters(text)
        parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls.of(operands)


@irdl_op_definition
class PoisonOp(IRDLOperation):
    name = "llvm.mlir.poison"
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "attr-dict `:` type($result)"


_OURS: Sequence[type[Operation]] = (
    *(FCmpOp, SelectOp, UIToFPOp, AddrSpaceCastOp, TruncOp),
    *(ExtractElementOp, GEPOp, CompareExchangeOp, PoisonOp),
)
LLVM = Dialect(
    "llvm",
    list({op.name: op for op in (*llvm.LLVM.operations, *_OURS)}.values()),
    list(llvm.LLVM.attributes),
)


def type_suffix(kind: Attribute) -> str:
    """How a type appears in the name of an intrinsic."""
    if isinstance(kind, VectorType):
        return f"v{kind.get_shape()[0]}{type_suffix(kind.element_type)}"
    return "p0" if kind == POINTER else str(kind)


def call_pointer(callee: SSAValue, args: Sequence[SSAValue], result: Attribute) -> llvm.CallOp:
    segments = DenseArrayBase.from_list(i32, [1 + len(args), 0])
    return llvm.CallOp.create(
        operands=[callee, *args],
        result_types=[result],
        properties={"operandSegmentSizes": segments},
    )


def filled_array(name: str, value: IntegerAttr | FloatAttr, count: int) -> llvm.GlobalOp:
    """Make a constant global array with one value throughout."""
    kind = TensorType(value.type, [count])
    contents = DenseIntOrFPElementsAttr.from_list(kind, [value.value.data])  # type: ignore[type-var]
    array = llvm.LLVMArrayType(IntAttr(count), value.type)
    return llvm.GlobalOp(array, name, "internal", constant=True, value=contents, alignment=64)
