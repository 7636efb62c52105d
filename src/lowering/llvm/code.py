"""LLVM code as the emitters build it: plain objects, which cost a tenth of what xDSL's ops do.

It has two sinks: `assembly.py` prints it for LLVM, and `to_dialect.py` makes the `llvm` stage.
`from_dialect.py` reads that stage back, so a stored module takes the same way to machine code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnopt.dialects.dtypes import Number
from nnopt.lowering.llvm.types import VOID, Type

BINARY = (
    *("add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "and", "or", "xor", "shl", "lshr"),
    *("ashr", "fadd", "fsub", "fmul", "fdiv", "frem"),
)
CASTS = ("trunc", "zext", "sext", "bitcast", "sitofp", "uitofp", "fpext", "fptrunc")
CONSTANTS = ("constant", "undef", "poison", "zero", "addressof", "addrspacecast")
"""These are not instructions, and are spelled out wherever they are used."""


class Value:
    """An instruction, a constant or a block's argument. The opcodes are those of MLIR's dialect.

    | Opcode | `detail` |
    |---|---|
    | `constant` | A number, or a tuple of them for a vector |
    | `addressof`, `call` | A name. A call without one takes a pointer as its first operand. |
    | `icmp`, `fcmp` | The predicate |
    | `load`, `store` | The alignment |
    | `alloca` | The element type and the alignment |
    | `getelementptr` | The element type and the indices, in which None stands for an operand |
    | `shufflevector`, `extractvalue` | The positions |
    | `br`, `cond_br` | An `Edge` for each successor |
    """

    __slots__ = ("detail", "name", "opcode", "operands", "type")

    def __init__(
        self, opcode: str, kind: Type = VOID, operands: Sequence[Value] = (), detail: Any = None
    ) -> None:
        self.opcode, self.type, self.operands, self.detail = opcode, kind, operands, detail
        self.name = ""
        """The printer fills this in."""


@dataclass(eq=False)
class Block:
    args: list[Value] = field(default_factory=list)
    instructions: list[Value] = field(default_factory=list)
    terminator: Value | None = None

    @staticmethod
    def taking(types: Sequence[Type]) -> Block:
        return Block([Value("argument", kind) for kind in types])


class Edge(NamedTuple):
    target: Block
    args: Sequence[Value] = ()


@dataclass(eq=False)
class Function:
    """One without blocks is a declaration."""

    name: str
    parameters: Sequence[Type]
    result: Type = VOID
    exported: bool = True
    blocks: list[Block] = field(default_factory=list)
    parameter_attributes: Sequence[Mapping[str, int | None]] = ()
    """These are words such as `noalias`, each with its number if it takes one."""
    block_size: tuple[int, ...] = ()
    """A GPU's kernel runs in blocks of this many threads."""
    resident_blocks: int | None = None
    """ptxas must leave registers for this many blocks on a multiprocessor."""
    is_gpu_kernel: bool = False
    machine_code: tuple[int, ...] = ()
    """These halfwords do what the blocks do, and go into the object file in their place."""


@dataclass(frozen=True)
class Global:
    name: str
    type: Type
    alignment: int | None
    contents: tuple[Number, ...] | None = None
    """These are an array's elements, or one for them all. Without any, it is not initialized."""
    is_constant: bool = False
    space: int = 0


Definition = Function | Global


def lanes_of(*values: Value) -> int | None:
    """The number of lanes, or None if all the values are scalars."""
    for value in values:
        if value.type.lanes is not None:
            return value.type.lanes
    return None


def signed(number: Number, kind: Type) -> int:
    """Wrap an integer into the signed range of its type."""
    half = 1 << kind.bits - 1
    return (int(number) + half) % (2 * half) - half
