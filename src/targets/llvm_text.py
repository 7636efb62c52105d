"""Printing the `llvm` dialect as LLVM assembly, which llvmlite then parses.

xDSL's own back end drops linkage and attributes, and is three times slower than this table.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from xdsl.dialects import builtin, llvm
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, IntegerType, ModuleOp, VectorType
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from nnopt.dialects import llvmx, nvvmx
from nnopt.dialects.index import quoted
from nnopt.errors import ModelError, UnsupportedError

_BINARY = "add sub mul udiv sdiv urem srem and or xor shl lshr ashr fadd fsub fmul fdiv frem"
_CASTS = "trunc zext sext bitcast sitofp uitofp fpext fptrunc"
_LISTS = "fneg select insertelement extractelement"
"""These instructions are just a list of typed operands."""

_OPERAND_ONLY = (
    *(llvm.ConstantOp, llvm.UndefOp, llvmx.PoisonOp, llvm.ZeroOp),
    *(llvm.AddressOfOp, llvmx.AddrSpaceCastOp),
)


def module_text(module: ModuleOp) -> str:
    return assembly_of(module.ops)


def assembly_of(ops: Iterable[Operation]) -> str:
    declarations: dict[str, str] = {}
    parts = []
    for op in ops:
        if isinstance(op, llvm.FuncOp):
            parts.append(_FunctionPrinter(op, declarations).text())
        elif isinstance(op, llvm.GlobalOp):
            parts.append(_global(op))
        else:
            raise UnsupportedError(f"{op.name} cannot be compiled to machine code")
    return "\n\n".join([*parts, "\n".join(declarations.values())]) + "\n"


@cache
def _type(kind: Attribute) -> str:
    match kind:
        case VectorType():
            return f"<{kind.get_shape()[0]} x {_type(kind.element_type)}>"
        case IntegerType():
            return f"i{kind.bitwidth}"
        case builtin.Float16Type():
            return "half"
        case builtin.Float32Type():
            return "float"
        case builtin.Float64Type():
            return "double"
        case llvm.LLVMPointerType():
            space = kind.addr_space
            return f"ptr addrspace({space.data})" if isinstance(space, builtin.IntAttr) else "ptr"
        case llvm.LLVMArrayType():
            return f"[{kind.size.data} x {_type(kind.type)}]"
        case llvm.LLVMStructType():
            return f"{{{', '.join(map(_type, kind.types))}}}"
        case llvm.LLVMVoidType():
            return "void"
    raise UnsupportedError(f"the type {kind} cannot be compiled to machine code")


def _number(value: float, kind: Attribute) -> str:
    if isinstance(kind, IntegerType):
        return str(bool(value)).lower() if kind.bitwidth == 1 else str(int(value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _items(value: DenseIntOrFPElementsAttr[Any]) -> list[str]:
    element = value.get_element_type()
    return [f"{_type(element)} {_number(item, element)}" for item in value.get_values()]


def _constant(value: Any, kind: Attribute) -> str:
    if not isinstance(value, DenseIntOrFPElementsAttr):
        return _number(value.value.data, kind)
    items = _items(value)
    return f"splat ({items[0]})" if len(set(items)) == 1 else f"<{', '.join(items)}>"


def _symbol(name: str) -> str:
    return f"@{quoted(name)}"


def _global(op: llvm.GlobalOp) -> str:
    if op.body.blocks or op.linkage.linkage.data not in ("internal", "private"):
        raise UnsupportedError(f"the global @{op.sym_name.data} cannot be compiled to machine code")
    contents = "undef" if op.value is None else _array(op.value)
    kind = f"addrspace({op.addr_space.value.data}) {'constant' if op.constant else 'global'}"
    definition = f"{op.linkage.linkage.data} {kind} {_type(op.global_type)} {contents}"
    return f"{_symbol(op.sym_name.data)} = {definition}{_align(op)}"


def _array(value: Attribute) -> str:
    if not isinstance(value, DenseIntOrFPElementsAttr):
        raise UnsupportedError(f"a global of {value} cannot be compiled to machine code")
    return f"[{', '.join(_items(value))}]" if any(value.data.data) else "zeroinitializer"


def _edges(op: Operation | None) -> Iterator[tuple[Block, Sequence[SSAValue]]]:
    if isinstance(op, llvm.BrOp):
        yield op.successor, op.arguments
    elif isinstance(op, llvm.CondBrOp):
        yield op.then_block, op.then_arguments
        yield op.else_block, op.else_arguments


class _FunctionPrinter:
    def __init__(self, function: llvm.FuncOp, declarations: dict[str, str]) -> None:
        self.function, self.declarations = function, declarations
        self.labels = {block: f"b{n}" for n, block in enumerate(function.body.blocks)}
        self.names: dict[SSAValue, str] = {}
        self.instructions: dict[str, Callable[[Any], str]] = {
            **dict.fromkeys(_BINARY.split(), self.binary),
            **dict.fromkeys(_CASTS.split(), self.cast),
            **dict.fromkeys(_LISTS.split(), self.operand_list),
            "alloca": lambda op: (
                f"alloca {_type(op.elem_type)}, {self.typed(op.operands)}{_align(op)}"
            ),
            "br": lambda op: f"br label %{self.labels[op.successor]}",
            "call": lambda op: (
                self.call(op, op.callee.string_value()) if op.callee else self.call_indirect(op)
            ),
            "call_intrinsic": self.call_intrinsic,
            "cmpxchg": lambda op: f"cmpxchg {self.typed(op.operands)} monotonic monotonic",
            "cond_br": self.conditional_branch,
            "extractvalue": lambda op: (
                f"{self.operand_list(op)}, {', '.join(map(str, op.position.iter_values()))}"
            ),
            "fcmp": lambda op: self.binary(op, op.condition),
            "getelementptr": self.element_pointer,
            "icmp": lambda op: self.binary(
                op, llvm.ICmpPredicateFlag.from_int(op.predicate.value.data)
            ),
            "load": lambda op: (
                f"load {_type(op.results[0].type)}, {self.typed(op.operands)}{_align(op)}"
            ),
            "return": lambda op: f"ret {self.typed(op.operands) or 'void'}",
            "shufflevector": self.shuffle,
            "store": lambda op: f"store {self.typed(op.operands)}{_align(op)}",
        }

    def text(self) -> str:
        function, signature = self.function, self.function.function_type
        name = f"{_type(signature.output)} {_symbol(function.sym_name.data)}"
        if not self.labels:
            return f"declare {name}({', '.join(map(_type, signature.inputs))})"
        self.name_values()
        entry = function.body.blocks[0]
        prefix = "internal " if function.linkage.linkage.data == "internal" else ""
        suffix = "nounwind"
        if nvvmx.KERNEL in function.attributes:
            prefix = "ptx_kernel "
        if isinstance(size := function.attributes.get(nvvmx.BLOCK_SIZE), builtin.DenseArrayBase):
            suffix += f' "{nvvmx.BLOCK_SIZE}"="{",".join(map(str, size.get_values()))}"'
        if isinstance(count := function.attributes.get(nvvmx.RESIDENT_BLOCKS), builtin.IntegerAttr):
            suffix += f' "{nvvmx.RESIDENT_BLOCKS}"="{count.value.data}"'
        lines = [f"define {prefix}{name}({', '.join(map(self.parameter, entry.args))}) {suffix} {{"]
        incoming: dict[SSAValue, list[str]] = defaultdict(list)
        for block, label in self.labels.items():
            for target, values in _edges(block.last_op):
                if len(values) != len(target.args):
                    raise ModelError("a branch passes the wrong number of values to its block")
                for arg, value in zip(target.args, values, strict=True):
                    incoming[arg].append(f"[{self.names[value]}, %{label}]")
        for block, label in self.labels.items():
            lines.append(f"{label}:")
            for arg in block.args if block is not entry else ():
                lines.append(
                    f"  {self.names[arg]} = phi {_type(arg.type)} {', '.join(incoming[arg])}"
                )
            lines += filter(None, map(self.line, block.ops))
        return "\n".join([*lines, "}"])

    def parameter(self, arg: BlockArgument) -> str:
        described = self.function.arg_attrs
        words = [_type(arg.type)]
        for key, value in described.data[arg.index].data.items() if described else ():
            words.append(key.removeprefix("llvm."))
            words += [str(value.value.data)] if isinstance(value, builtin.IntegerAttr) else []
        return " ".join([*words, self.names[arg]])

    def name_values(self) -> None:
        """Constants have no instruction of their own: their name is their value."""
        for block in self.labels:
            for value in (*block.args, *(result for op in block.ops for result in op.results)):
                match op := value.owner:
                    case llvm.ConstantOp():
                        self.names[value] = _constant(op.value, value.type)
                    case llvm.UndefOp():
                        self.names[value] = "undef"
                    case llvm.ZeroOp():
                        self.names[value] = "zeroinitializer"
                    case llvmx.PoisonOp():
                        self.names[value] = "poison"
                    case llvmx.AddrSpaceCastOp():  # Its operand is the address of a global.
                        cast = f"{self.typed(op.operands)} to {_type(value.type)}"
                        self.names[value] = f"addrspacecast ({cast})"
                    case llvm.AddressOfOp():
                        self.names[value] = _symbol(op.global_name.string_value())
                    case _:
                        self.names[value] = f"%v{len(self.names)}"

    def line(self, op: Operation) -> str:
        if isinstance(op, _OPERAND_ONLY):
            return ""
        instruction = self.instructions.get(_mnemonic(op))
        if instruction is None or not op.name.startswith("llvm."):
            raise UnsupportedError(f"{op.name} cannot be compiled to machine code")
        return (
            f"  {self.names[op.results[0]]} = {instruction(op)}"
            if op.results
            else f"  {instruction(op)}"
        )

    def typed(self, values: Iterable[SSAValue]) -> str:
        return ", ".join(f"{_type(value.type)} {self.names[value]}" for value in values)

    def binary(self, op: Operation, predicate: str = "") -> str:
        a, b = op.operands
        instruction = f"{_mnemonic(op)} {predicate}".rstrip()
        return f"{instruction} {self.typed([a])}, {self.names[b]}"

    def cast(self, op: Operation) -> str:
        return f"{_mnemonic(op)} {self.typed(op.operands)} to {_type(op.results[0].type)}"

    def operand_list(self, op: Operation) -> str:
        return f"{_mnemonic(op)} {self.typed(op.operands)}"

    def conditional_branch(self, op: llvm.CondBrOp) -> str:
        targets = (self.labels[op.then_block], self.labels[op.else_block])
        return f"br {self.typed([op.cond])}, label %{targets[0]}, label %{targets[1]}"

    def element_pointer(self, op: llvmx.GEPOp) -> str:
        given = iter(op.offsets)
        indices = (
            self.typed([next(given)]) if raw == llvm.GEP_USE_SSA_VAL else f"i32 {raw}"
            for raw in op.rawConstantIndices.iter_values()
        )
        return (
            f"getelementptr {_type(op.elem_type)}, {self.typed([op.pointer])}, {', '.join(indices)}"
        )

    def shuffle(self, op: llvm.ShuffleVectorOp) -> str:
        lanes = [f"i32 {lane}" for lane in op.mask.get_values()]
        return f"shufflevector {self.typed(op.operands)}, <{len(lanes)} x i32> <{', '.join(lanes)}>"

    def call(self, op: Operation, name: str) -> str:
        return f"call {_result_type(op)} {_symbol(name)}({self.typed(op.operands)})"

    def call_indirect(self, op: llvm.CallOp) -> str:
        callee, *args = op.operands
        return f"call {_result_type(op)} {self.names[callee]}({self.typed(args)})"

    def call_intrinsic(self, op: llvm.CallIntrinsicOp) -> str:
        name = op.intrin.data
        if name not in self.declarations:
            parameters = ", ".join(map(_type, op.operand_types))
            self.declarations[name] = f"declare {_result_type(op)} {_symbol(name)}({parameters})"
        return self.call(op, name)


def _mnemonic(op: Operation) -> str:
    return op.name.partition(".")[2]


def _result_type(op: Operation) -> str:
    return _type(op.results[0].type) if op.results else "void"


def _align(op: llvm.AllocaOp | llvm.GlobalOp | llvm.LoadOp | llvm.StoreOp) -> str:
    return "" if op.alignment is None else f", align {op.alignment.value.data}"
