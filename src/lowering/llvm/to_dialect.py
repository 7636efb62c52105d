"""Making ops of the `llvm` dialect from code, for the stage that people and MLIR's tools read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from xdsl import ir
from xdsl.dialects import builtin, llvm
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    DictionaryAttr,
    FloatAttr,
    IntAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
)
from xdsl.ir import Attribute, Operation, SSAValue

from nnopt.dialects import llvmx, nvvmx
from nnopt.dialects.dtypes import Number
from nnopt.lowering.llvm.code import (
    CONSTANTS,
    Block,
    Definition,
    Edge,
    Function,
    Global,
    Value,
    signed,
)
from nnopt.lowering.llvm.types import VOID, Type

_FLOATS = {16: builtin.f16, 32: builtin.f32, 64: builtin.f64}


def ops_of(definitions: Iterable[Definition]) -> list[Operation]:
    return [_global(x) if isinstance(x, Global) else _function(x) for x in definitions]


@cache
def _type(kind: Type) -> Attribute:
    if kind.lanes is not None:
        return builtin.VectorType(_type(kind.element), [kind.lanes])
    if kind.length is not None:
        return llvm.LLVMArrayType(IntAttr(kind.length), _type(kind.members[0]))
    if kind.members:
        return llvm.LLVMStructType.from_type_list([*map(_type, kind.members)])
    if kind.space is not None:
        return llvm.LLVMPointerType(IntAttr(kind.space)) if kind.space else llvmx.POINTER
    if kind is VOID:
        return llvm.LLVMVoidType()
    return builtin.IntegerType(kind.bits) if kind.is_integer else _FLOATS[kind.bits]


def _dense(values: Sequence[Number], element: Type, shaped: Attribute) -> Attribute:
    numbers = [signed(x, element) if element.is_integer else float(x) for x in values]
    dense: Attribute = DenseIntOrFPElementsAttr.from_list(shaped, numbers)  # type: ignore[call-overload]
    return dense


def _global(array: Global) -> Operation:
    (element,), contents = array.type.members, None
    if array.contents is not None:
        shaped = builtin.TensorType(_type(element), [array.type.length or 0])
        contents = _dense(array.contents, element, shaped)
    return llvm.GlobalOp(
        _type(array.type),
        array.name,
        "internal",
        array.space,
        constant=array.is_constant or None,
        value=contents,
        alignment=array.alignment,
    )


def _function(function: Function) -> Operation:
    signature = llvm.LLVMFunctionType([*map(_type, function.parameters)], _type(function.result))
    linkage = llvm.LinkageAttr("external" if function.exported else "internal")
    op = llvm.FuncOp(function.name, signature, linkage, body=_body(function.blocks))
    if function.parameter_attributes:
        op.properties["arg_attrs"] = ArrayAttr(
            DictionaryAttr(
                {f"llvm.{k}": UnitAttr() if n is None else _i64(n) for k, n in x.items()}
            )
            for x in function.parameter_attributes
        )
    if function.machine_code:
        op.attributes[llvmx.MACHINE_CODE] = _i32_array(*function.machine_code)
    if function.is_gpu_kernel:
        op.attributes[nvvmx.KERNEL] = UnitAttr()
    if function.block_size:
        op.attributes[nvvmx.BLOCK_SIZE] = _i32_array(*function.block_size)
    if function.resident_blocks is not None:
        op.attributes[nvvmx.RESIDENT_BLOCKS] = IntegerAttr(function.resident_blocks, builtin.i32)
    return op


def _body(blocks: Sequence[Block]) -> ir.Region:
    made = {block: ir.Block(arg_types=[_type(x.type) for x in block.args]) for block in blocks}
    values: dict[Value, SSAValue] = {}
    ops: list[tuple[Value, Operation]] = []
    for block, into in made.items():
        values.update(zip(block.args, into.args, strict=True))
        assert block.terminator is not None
        for value in (*block.instructions, block.terminator):
            kind, defaults = _op_class(value.opcode)
            op = kind.create(
                result_types=[] if value.type is VOID else [_type(value.type)],
                properties=defaults | _properties(value),
                successors=[made[x.target] for x in _edges(value)],
            )
            into.add_op(op)
            ops.append((value, op))
            values.update((value, result) for result in op.results)
    for value, op in ops:  # A block may use what a later one defines.
        passed = (arg for edge in _edges(value) for arg in edge.args)
        op.operands = [values[x] for x in (*value.operands, *passed)]
    return ir.Region(made.values())


def _edges(value: Value) -> Sequence[Edge]:
    return value.detail if value.opcode in ("br", "cond_br") else ()


@cache
def _op_class(opcode: str) -> tuple[type[Operation], dict[str, Attribute]]:
    """Finds the op, and the default values of its properties."""
    name = f"llvm.mlir.{opcode}" if opcode in CONSTANTS[:-1] else f"llvm.{opcode}"
    kind = next(op for op in llvmx.LLVM.operations if op.name == name)
    definitions = kind.get_irdl_definition().properties.items()  # type: ignore[attr-defined]
    return kind, {key: x.default_value for key, x in definitions if x.default_value is not None}


def _properties(value: Value) -> dict[str, Attribute]:
    detail, kind = value.detail, _type(value.type)
    match value.opcode:
        case "constant" if value.type.lanes is not None:
            return {"value": _dense(detail, value.type.element, kind)}
        case "constant" if isinstance(kind, builtin.IntegerType):
            return {"value": IntegerAttr(int(detail), kind, truncate_bits=True)}
        case "constant":
            return {"value": FloatAttr(float(detail), value.type.bits)}
        case "addressof":
            return {"global_name": SymbolRefAttr(detail)}
        case "call" | "call_intrinsic":
            properties = {"operandSegmentSizes": _i32_array(len(value.operands), 0)}
            if value.opcode == "call_intrinsic":
                return properties | {"intrin": StringAttr(detail)}
            return properties if detail is None else properties | {"callee": SymbolRefAttr(detail)}
        case "icmp":
            return {"predicate": _i64(llvm.ICmpPredicateFlag(detail).to_int())}
        case "fcmp":
            return {"predicate": _i64(llvm.FCmpPredicateFlag(detail).to_int())}
        case "load" | "store" if detail is not None:
            return {"alignment": _i64(detail)}
        case "alloca":
            aligned = {} if detail[1] is None else {"alignment": _i64(detail[1])}
            return {"elem_type": _type(detail[0]), **aligned}
        case "getelementptr":
            indices = (llvm.GEP_USE_SSA_VAL if n is None else n for n in detail[1])
            return {"elem_type": _type(detail[0]), "rawConstantIndices": _i32_array(*indices)}
        case "shufflevector":
            return {"mask": _i32_array(*detail)}
        case "extractvalue":
            return {"position": DenseArrayBase.from_list(builtin.i64, detail)}
        case "cmpxchg":
            return dict.fromkeys(("success_ordering", "failure_ordering"), llvmx.MONOTONIC)
        case "cond_br":
            return {"operandSegmentSizes": _i32_array(1, *(len(edge.args) for edge in detail))}
    return {}


@cache
def _i64(value: int) -> Attribute:
    return IntegerAttr(value, builtin.i64)


@cache
def _i32_array(*values: int) -> Attribute:
    return DenseArrayBase.from_list(builtin.i32, values)
