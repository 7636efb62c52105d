"""Reading the `llvm` dialect as code. What the code cannot express is refused by name."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from xdsl import ir
from xdsl.dialects import builtin, llvm
from xdsl.dialects.builtin import DenseArrayBase, DenseIntOrFPElementsAttr, IntegerAttr
from xdsl.ir import Attribute, Operation, SSAValue

from nnopt.dialects import llvmx, nvvmx
from nnopt.errors import UnsupportedError
from nnopt.lowering.llvm import types
from nnopt.lowering.llvm.assembly import OPCODES
from nnopt.lowering.llvm.code import Block, Definition, Edge, Function, Global, Value
from nnopt.lowering.llvm.types import VOID, Type


def definitions_of(ops: Iterable[Operation]) -> list[Definition]:
    return [_global(op) if isinstance(op, llvm.GlobalOp) else function_of(op) for op in ops]


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} cannot be compiled to machine code")


@cache
def type_of(kind: Attribute) -> Type:
    match kind:
        case builtin.VectorType():
            return types.vector_type(type_of(kind.element_type), kind.get_shape()[0])
        case builtin.IntegerType():
            return types.integer_type(kind.bitwidth)
        case builtin.Float16Type() | builtin.Float32Type() | builtin.Float64Type():
            return {16: types.f16, 32: types.f32, 64: types.f64}[kind.bitwidth]
        case llvm.LLVMPointerType(addr_space=space):
            return types.pointer_type(space.data if isinstance(space, builtin.IntAttr) else 0)
        case llvm.LLVMArrayType():
            return types.array_type(type_of(kind.type), kind.size.data)
        case llvm.LLVMStructType():
            return types.struct_type(*map(type_of, kind.types))
        case llvm.LLVMVoidType():
            return VOID
    raise _refusal(f"the type {kind}")


def _global(op: llvm.GlobalOp) -> Global:
    if op.body.blocks or op.linkage.linkage.data not in ("internal", "private"):
        raise _refusal(f"the global @{op.sym_name.data}")
    if not isinstance(op.value, DenseIntOrFPElementsAttr | None):
        raise _refusal(f"a global of {op.value}")
    contents = None if op.value is None else tuple(op.value.get_values())
    kind, space = type_of(op.global_type), op.addr_space.value.data
    return Global(op.sym_name.data, kind, _number(op.alignment), contents, bool(op.constant), space)


def _number(attribute: Attribute | None) -> int | None:
    return attribute.value.data if isinstance(attribute, IntegerAttr) else None


def function_of(op: Operation) -> Function:
    if not isinstance(op, llvm.FuncOp):
        raise _refusal(op.name)
    size, code = op.attributes.get(nvvmx.BLOCK_SIZE), op.attributes.get(llvmx.MACHINE_CODE)
    return Function(
        op.sym_name.data,
        [*map(type_of, op.function_type.inputs)],
        type_of(op.function_type.output),
        exported=op.linkage.linkage.data != "internal",
        blocks=_blocks(op.body),
        parameter_attributes=[
            {key.removeprefix("llvm."): _number(value) for key, value in described.data.items()}
            for described in op.arg_attrs or ()
        ],
        block_size=tuple(size.get_values()) if isinstance(size, DenseArrayBase) else (),
        resident_blocks=_number(op.attributes.get(nvvmx.RESIDENT_BLOCKS)),
        is_gpu_kernel=nvvmx.KERNEL in op.attributes,
        machine_code=tuple(code.get_values()) if isinstance(code, DenseArrayBase) else (),
    )


def _blocks(body: ir.Region) -> list[Block]:
    blocks = {x: Block.taking([*map(type_of, x.arg_types)]) for x in body.blocks}
    values: dict[SSAValue, Value] = {}
    read: list[tuple[Operation, Value]] = []
    for source, block in blocks.items():
        values.update(zip(source.args, block.args, strict=True))
        for op in source.ops:
            opcode = op.name.removeprefix("llvm.").removeprefix("mlir.")
            if opcode not in OPCODES or not op.name.startswith("llvm."):
                raise _refusal(op.name)
            kind = type_of(op.results[0].type) if op.results else VOID
            block.instructions.append(value := Value(opcode, kind, detail=_detail(op)))
            read.append((op, value))
            values.update((result, value) for result in op.results)
        if not isinstance(source.last_op, llvm.BrOp | llvm.CondBrOp | llvm.ReturnOp):
            raise _refusal("a block that does not end in a branch or a return")
        block.terminator = block.instructions.pop()

    def edge(target: ir.Block, args: Iterable[SSAValue]) -> Edge:
        return Edge(blocks[target], [values[x] for x in args])

    for op, value in read:  # A block may use what a later one defines.
        if isinstance(op, llvm.BrOp):
            value.detail = (edge(op.successor, op.arguments),)
        elif isinstance(op, llvm.CondBrOp):
            value.operands = [values[op.cond]]
            value.detail = (
                edge(op.then_block, op.then_arguments),
                edge(op.else_block, op.else_arguments),
            )
        else:
            value.operands = [values[x] for x in op.operands]
    return list(blocks.values())


def _detail(op: Operation) -> Any:
    match op:
        case llvm.ConstantOp(value=DenseIntOrFPElementsAttr() as dense):
            return tuple(dense.get_values())
        case llvm.ConstantOp(value=IntegerAttr() | builtin.FloatAttr() as number):
            return number.value.data
        case llvm.ConstantOp():
            raise _refusal(f"the constant {op.value}")
        case llvm.AddressOfOp():
            return op.global_name.string_value()
        case llvm.CallOp():
            return op.callee and op.callee.string_value()
        case llvm.CallIntrinsicOp():
            return op.intrin.data
        case llvm.ICmpOp():
            return llvm.ICmpPredicateFlag.from_int(op.predicate.value.data).value
        case llvmx.FCmpOp():
            return str(op.condition)
        case llvm.LoadOp() | llvm.StoreOp():
            return _number(op.alignment)
        case llvm.AllocaOp():
            return type_of(op.elem_type), _number(op.alignment)
        case llvmx.GEPOp():
            raw = op.rawConstantIndices.iter_values()
            return type_of(op.elem_type), [None if n == llvm.GEP_USE_SSA_VAL else n for n in raw]
        case llvm.ShuffleVectorOp():
            return tuple(op.mask.get_values())
        case llvm.ExtractValueOp():
            return tuple(op.position.iter_values())
    return None
