"""Printing code as LLVM assembly, which llvmlite then parses."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from nnopt.dialects.dtypes import Number
from nnopt.dialects.index import quoted
from nnopt.errors import ModelError
from nnopt.lowering.llvm import code
from nnopt.lowering.llvm.code import Definition, Function, Global, Value
from nnopt.lowering.llvm.types import VOID, Type, i16


def assembly_of(definitions: Iterable[Definition]) -> str:
    intrinsics: dict[str, Function] = {}
    parts = [_global(x) if isinstance(x, Global) else _function(x, intrinsics) for x in definitions]
    return "\n\n".join([*parts, *(_function(x, {}) for x in intrinsics.values())]) + "\n"


def _number(value: Number, kind: Type) -> str:
    if kind.is_integer:
        return str(bool(value)).lower() if kind.bits == 1 else str(code.signed(value, kind))
    with np.errstate(over="ignore"):  # LLVM takes a double, which the type must hold exactly.
        rounded = np.dtype(f"f{kind.bits // 8}").type(value)
    return "0x" + struct.pack(">d", rounded).hex().upper()


def _items(values: Sequence[Number], element: Type) -> list[str]:
    return [f"{element.text} {_number(value, element)}" for value in values]


def _constant(value: Value) -> str:
    match value.opcode:
        case "constant" if value.type.lanes is None:
            return _number(value.detail, value.type)
        case "constant" if len(set(map(repr, value.detail))) == 1:
            return f"splat ({_items(value.detail[:1], value.type.element)[0]})"
        case "constant":
            return f"<{', '.join(_items(value.detail, value.type.element))}>"
        case "addressof":
            return _symbol(value.detail)
        case "addrspacecast":  # Its operand is the address of a global.
            (address,) = value.operands
            return f"addrspacecast ({address.type.text} {_constant(address)} to {value.type.text})"
    return "zeroinitializer" if value.opcode == "zero" else value.opcode


@lru_cache(maxsize=1024)
def _symbol(name: str) -> str:
    return f"@{quoted(name)}"


def _global(array: Global) -> str:
    contents = "undef"
    if array.contents is not None:
        (element,) = array.type.members
        items = _items(array.contents, element)
        if set(items) <= {*_items([0], element)}:
            contents = "zeroinitializer"
        else:
            contents = f"[{', '.join(items * ((array.type.length or 0) // len(items)))}]"
    kind = f"addrspace({array.space}) {'constant' if array.is_constant else 'global'}"
    definition = f"internal {kind} {array.type.text} {contents}{_align(array.alignment)}"
    return f"{_symbol(array.name)} = {definition}"


def _function(function: Function, intrinsics: dict[str, Function]) -> str:
    if not function.blocks:
        parameters = ", ".join(kind.text for kind in function.parameters)
        return f"declare {function.result.text} {_symbol(function.name)}({parameters})"
    _name_values(function, intrinsics)
    if function.machine_code:
        return "\n".join([_header(function), "  unreachable", "}"])
    labels = {block: f"b{number}" for number, block in enumerate(function.blocks)}
    incoming: dict[Value, list[str]] = defaultdict(list)
    ends = []
    for block, label in labels.items():
        end = block.terminator
        assert end is not None
        for target, args in end.detail or ():
            if len(args) != len(target.args):
                raise ModelError("a branch passes the wrong number of values to its block")
            for arg, value in zip(target.args, args, strict=True):
                incoming[arg].append(f"[{value.name}, %{label}]")
        parts = [_typed(end.operands), *(f"label %{labels[x.target]}" for x in end.detail or ())]
        ends.append(f"  {'br' if end.detail else 'ret'} {', '.join(filter(None, parts)) or 'void'}")
    lines = [_header(function)]
    for (block, label), last in zip(labels.items(), ends, strict=True):
        lines.append(f"{label}:")
        for arg in block.args if block is not function.blocks[0] else ():
            lines.append(f"  {arg.name} = phi {arg.type.text} {', '.join(incoming[arg])}")
        lines += [
            f"  {spell(x)}" if x.type is VOID else f"  {x.name} = {spell(x)}"
            for x in block.instructions
            if (spell := _INSTRUCTIONS.get(x.opcode))
        ]
        lines.append(last)
    return "\n".join([*lines, "}"])


def _name_values(function: Function, intrinsics: dict[str, Function]) -> None:
    """Also declares the intrinsics that the function calls."""
    values = (x for block in function.blocks for x in (*block.args, *block.instructions))
    for number, value in enumerate(values):
        value.name = _constant(value) if value.opcode in code.CONSTANTS else f"%v{number}"
        if value.opcode == "call_intrinsic" and (name := value.detail) not in intrinsics:
            intrinsics[name] = Function(name, [x.type for x in value.operands], value.type)


def _header(function: Function) -> str:
    parameters = []
    for number, arg in enumerate(function.blocks[0].args):
        described = function.parameter_attributes[number] if function.parameter_attributes else {}
        words = (word if size is None else f"{word} {size}" for word, size in described.items())
        parameters.append(" ".join([arg.type.text, *words, arg.name]))
    prefix = "ptx_kernel " if function.is_gpu_kernel else "" if function.exported else "internal "
    suffix = "nounwind"
    if function.block_size:
        suffix += f' "nvvm.reqntid"="{",".join(map(str, function.block_size))}"'
    if function.resident_blocks is not None:
        suffix += f' "nvvm.minctasm"="{function.resident_blocks}"'
    if halfwords := function.machine_code:  # LLVM copies a prologue to the function's start.
        suffix += f" naked prologue [{len(halfwords)} x i16] [{', '.join(_items(halfwords, i16))}]"
    name = f"{function.result.text} {_symbol(function.name)}"
    return f"define {prefix}{name}({', '.join(parameters)}) {suffix} {{"


def _typed(values: Iterable[Value]) -> str:
    return ", ".join([f"{value.type.text} {value.name}" for value in values])


def _align(alignment: int | None) -> str:
    return "" if alignment is None else f", align {alignment}"


def _pair(x: Value) -> str:
    a, b = x.operands
    return f"{a.type.text} {a.name}, {b.name}"


def _element_pointer(x: Value) -> str:
    element, indices = x.detail
    given = iter(x.operands)
    parts = [_typed([next(given)]) if n is None else f"i32 {n}" for n in (None, *indices)]
    return f"getelementptr {element.text}, {', '.join(parts)}"


@lru_cache(maxsize=256)
def _mask(lanes: tuple[int, ...]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _call(x: Value) -> str:
    if x.detail is None:
        return f"call {x.type.text} {x.operands[0].name}({_typed(x.operands[1:])})"
    return f"call {x.type.text} {_symbol(x.detail)}({_typed(x.operands)})"


_INSTRUCTIONS: dict[str, Callable[[Value], str]] = {
    **dict.fromkeys(code.BINARY, lambda x: f"{x.opcode} {_pair(x)}"),
    **dict.fromkeys(code.CASTS, lambda x: f"{x.opcode} {_typed(x.operands)} to {x.type.text}"),
    **dict.fromkeys(("icmp", "fcmp"), lambda x: f"{x.opcode} {x.detail} {_pair(x)}"),
    **dict.fromkeys(
        ("fneg", "freeze", "select", "insertelement", "extractelement"),
        lambda x: f"{x.opcode} {_typed(x.operands)}",
    ),
    "alloca": lambda x: f"alloca {x.detail[0].text}, {_typed(x.operands)}{_align(x.detail[1])}",
    "call": _call,
    "call_intrinsic": _call,
    "cmpxchg": lambda x: f"cmpxchg {_typed(x.operands)} monotonic monotonic",
    "extractvalue": lambda x: f"extractvalue {_typed(x.operands)}, {', '.join(map(str, x.detail))}",
    "getelementptr": _element_pointer,
    "load": lambda x: f"load {x.type.text}, {_typed(x.operands)}{_align(x.detail)}",
    "shufflevector": lambda x: f"shufflevector {_typed(x.operands)}, {_mask(x.detail)}",
    "store": lambda x: f"store {_typed(x.operands)}{_align(x.detail)}",
}

OPCODES = frozenset([*_INSTRUCTIONS, *code.CONSTANTS, "br", "cond_br", "return"])
