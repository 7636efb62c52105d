"""Replacing each call of a dot product with the instructions of the processor that will run it.

This comes last, and goes by the real target and not by the machine that the loops were scheduled
for. So a module at any stage runs on any processor, at worst through plain vector arithmetic.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block

from nnopt.dialects import dots, loop
from nnopt.dialects.dots import Dot, DotFunction, PairFunction
from nnopt.dialects.dtypes import BY_NAME, I32, DType
from nnopt.dialects.microkernels import Microkernel
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.llvm.code import Definition, Function, Value, lanes_of
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.select_helium import select_helium
from nnopt.lowering.llvm.thumb_microkernel import thumb_code
from nnopt.lowering.llvm.types import Type, f32, i16, i32, scalar_type, vector_type


@dataclass(frozen=True)
class SelectDotsPass(StagePass):
    """Replace each dot product with the processor's instructions, or else with plain arithmetic."""

    name = "select-dots"
    stage: ClassVar[Stage] = Stage.LLVM

    family: str = ""
    vector_bytes: int = 0

    def for_machine(self, machine: loop.Machine | loop.GpuMachine) -> Self:
        if self.vector_bytes or not isinstance(machine, loop.Machine):
            return self
        return replace(self, family=self.family or machine.dot, vector_bytes=machine.vector_bytes)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from nnopt.lowering.llvm.from_dialect import definitions_of
        from nnopt.lowering.llvm.to_dialect import ops_of

        names = (x.properties.get("sym_name") for x in op.ops)
        selects = any(isinstance(name, StringAttr) and self._selects(name.data) for name in names)
        if selects or self.family == dots.HELIUM:
            selected = self.select(definitions_of(op.ops))
            op.body.erase_block(0, safe_erase=False)
            op.body.add_block(Block(ops_of(selected)))

    def _selects(self, name: str) -> bool:
        return bool(self._inlined(name) or Microkernel.named(name))

    def _inlined(self, name: str) -> DotFunction | PairFunction | None:
        return DotFunction.named(name) or (PairFunction.named(name) if self._has_dsp else None)

    @property
    def _has_dsp(self) -> bool:
        return dots.SMLAD in dots.dots_of(self.family)

    def select(self, definitions: Sequence[Definition]) -> list[Definition]:
        """This changes the functions that call dot products, and leaves out the products' own."""
        known = {x.name: dot for x in definitions if (dot := self._inlined(x.name))}
        kept = [x for x in definitions if x.name not in known]
        for function in (x for x in kept if isinstance(x, Function)):
            if kernel := Microkernel.named(function.name):  # It may hold another core's code.
                function.machine_code = thumb_code(kernel) if self._has_dsp else ()
            for block in function.blocks if known else ():
                selector = _Selector(self.family, self.vector_bytes)
                block.instructions = selector.rewrite(block.instructions, known)
            if self.family == dots.HELIUM:
                select_helium(function)
        return kept


def define_dot(dot: DotFunction, parameters: Sequence[Type]) -> Function:
    """Define a dot product in plain arithmetic, for the tools that know nothing of this pass."""
    function = IrBuilder(dot.symbol(*(x.suffix for x in parameters[:2])), parameters, parameters[0])
    total, *vectors = function.args
    return function.finish(_plain(function, total, *_factors(dot, vectors)))


@dataclass(frozen=True)
class _Operand:
    value: Value
    dtype: DType


def _factors(dot: DotFunction, values: Sequence[Value]) -> list[_Operand]:
    return [_Operand(x, BY_NAME[name]) for x, name in zip(values, dot.factors, strict=True)]


@dataclass
class _Selector:
    """Serves one block, in which the dots share their widened operands."""

    family: str
    vector_bytes: int
    code: IrBuilder = field(default_factory=lambda: IrBuilder("", []))
    halves: dict[Value, tuple[Value, Value]] = field(default_factory=dict)

    def rewrite(
        self, instructions: Sequence[Value], known: Mapping[str, DotFunction | PairFunction]
    ) -> list[Value]:
        (block,) = self.code.built.blocks
        for instruction in instructions:
            if instruction.opcode == "call" and instruction.detail in known:
                total = self._replacement(instruction, known[instruction.detail])
                # The call becomes the last of the new instructions, and so keeps its uses.
                last = block.instructions.pop()
                assert last is total
                instruction.opcode, instruction.operands = total.opcode, total.operands
                instruction.detail = total.detail
                if total in self.halves:
                    self.halves[instruction] = self.halves[total]
            block.instructions.append(instruction)
        self.code.finish()
        return block.instructions

    def _replacement(self, call: Value, dot: DotFunction | PairFunction) -> Value:
        if isinstance(dot, PairFunction):
            return self._pairwise(dot, call.operands)
        total, *vectors = call.operands
        a, b = _factors(dot, vectors)
        if b.dtype.kind == "u":  # The instructions that mix the two take the unsigned one first.
            a, b = b, a
        return self._sum(dot, total, a, b)

    def _pairwise(self, function: PairFunction, words: Sequence[Value]) -> Value:
        if function.takes_odd_bytes:  # LLVM folds the rotation into the instruction.
            words = [
                self.code.uniform_intrinsic("fshr", *words, *words, self.code.constant(8, i32))
            ]
        return self.code.intrinsic(f"arm.{function.instruction}", words, i32)

    def _sum(self, dot: DotFunction, total: Value, a: _Operand, b: _Operand) -> Value:
        """LLVM splits its own instructions into registers, but not intrinsics."""
        lanes = lanes_of(total) or 1
        if lanes_of(total) is None and (across := self._across(total, a, b)):
            return across
        if 4 * lanes <= max(self.vector_bytes, 16):
            return self._native(dot, total, a, b) or _plain(self.code, total, a, b)
        parts = zip(*map(self._halves, (total, a.value, b.value)), strict=True)
        low, high = (
            self._sum(dot, t, _Operand(x, a.dtype), _Operand(y, b.dtype)) for t, x, y in parts
        )
        whole = self.code.shuffle(low, range(lanes), high)
        self.halves[whole] = low, high
        return whole

    def _across(self, total: Value, a: _Operand, b: _Operand) -> Value | None:
        """Narrow operands widen to fill a register, which their loads do for free."""
        code, depth = self.code, lanes_of(a.value)
        for row in (x for x in dots.across_dots_of(self.family) if x.depth == depth):
            if row.input == I32 or row.takes(a.dtype, b.dtype):
                # The other two flags ask for subtraction and for exchanged pairs.
                flags = [code.constant(flag, i32) for flag in (int(row.input.kind == "u"), 0, 0)]
                vectors = [_widened(code, x, scalar_type(row.input)) for x in (a, b)]
                return code.intrinsic(row.intrinsics[16], [*flags, total, *vectors], i32)
        return None

    def _halves(self, vector: Value) -> tuple[Value, Value]:
        if vector not in self.halves:
            count = (lanes_of(vector) or 2) // 2
            low = self.code.shuffle(vector, range(count))
            high = low if _repeats(vector) else self.code.shuffle(vector, range(count, 2 * count))
            self.halves[vector] = low, high
        return self.halves[vector]

    def _native(self, dot: DotFunction, total: Value, a: _Operand, b: _Operand) -> Value | None:
        code, lanes = self.code, lanes_of(total) or 1
        depth, size = (lanes_of(a.value) or 1) // lanes, 4 * lanes
        family = [x for x in dots.dots_of(self.family) if x.takes(a.dtype, b.dtype)]
        exact = [x for x in family if dot.short_pairs or not x.saturates]
        usable = [x for x in exact if size in x.intrinsics and size <= self.vector_bytes]
        if row := next((x for x in usable if x.depth == depth), None):
            return self._apply(
                row, total, [_widened(code, x, scalar_type(row.input)) for x in (a, b)]
            )
        if depth == 1 and (row := next((x for x in usable if x.depth == 2), None)):
            # One operand's upper halves are zero, so the second product of each pair is too.
            if a.dtype.kind == "i":
                a, b = _Operand(_widened(code, b, i16), BY_NAME["ui16"]), a
            words = (self._as(_widened(code, x, i32), vector_type(i16, 2 * lanes)) for x in (a, b))
            return self._apply(row, total, [*words])
        return None

    def _apply(self, row: Dot, total: Value, operands: Sequence[Value]) -> Value:
        code, lanes = self.code, lanes_of(total) or 1
        name = row.intrinsics[4 * lanes]
        if row == dots.SMLAD:
            words = [self._as(x, i32) for x in operands]
            if code.number_of(total) == 0:  # This form needs no register for the zero.
                return code.intrinsic("arm.smuad", words, i32)
            return code.intrinsic(name, [*words, total], i32)
        if row.accumulates:
            return code.intrinsic(name, [total, *operands], total.type)
        if row.saturates:  # It leaves sums of two in i16, and products with 1 add those in pairs.
            pairs = code.intrinsic(name, operands, vector_type(i16, 2 * lanes))
            return self._apply(dots.PMADDWD, total, [pairs, code.vector([1] * 2 * lanes, i16)])
        # LLVM would regroup a chain of additions, which takes more registers than a tile leaves.
        # The fence, which only floats can have, stops that and is no instruction.
        sums = code.binary("add", total, code.intrinsic(name, operands, total.type))
        fenced = code.uniform_intrinsic("arithmetic.fence", code.convert("bitcast", sums, f32))
        return code.convert("bitcast", fenced, i32)

    def _as(self, value: Value, kind: Type) -> Value:
        return self.code.once((value, "as"), lambda: self.code.emit("bitcast", [value], kind))


def _plain(code: IrBuilder, total: Value, a: _Operand, b: _Operand) -> Value:
    lanes = lanes_of(total)
    products = code.binary("mul", _widened(code, a, i32), _widened(code, b, i32))
    count = lanes_of(products) or 1
    depth = count // (lanes or 1)
    for first in range(depth):
        if depth == 1:
            part = products
        elif lanes is None:
            part = code.extract(products, first)
        else:
            part = code.shuffle(products, range(first, count, depth))
        total = code.binary("add", total, part)
    return total


def _widened(code: IrBuilder, x: _Operand, element: Type) -> Value:
    if x.value.type.element == element:
        return x.value
    extend = "sext" if x.dtype.kind == "i" else "zext"
    return code.once((x, element), lambda: code.convert(extend, x.value, element))


def _repeats(vector: Value) -> bool:
    """Whether it is one word in every lane."""
    source = vector.operands[0] if vector.opcode == "bitcast" else vector
    return source.opcode == "shufflevector" and not any(source.detail)
