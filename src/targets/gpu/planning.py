"""The launch plan of a program at the gpu stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache

from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import Manifest
from nnopt.abi.gpu import FAULT_WORDS
from nnopt.dialects import gpux, index, loop
from nnopt.dialects.index import Atom, Index
from nnopt.errors import ModelError
from nnopt.lowering.manifest import checked_up_front, is_data_dependent, weights_of
from nnopt.lowering.memory_plan import allocations
from nnopt.runtime.gpu import plan
from nnopt.runtime.gpu.plan import Plan, Step
from nnopt.runtime.gpu.sizes import Size


def plan_of(program: loop.ProgramOp, manifest: Manifest, shared: Mapping[str, int]) -> Plan:
    """`shared` has the dynamic shared memory of the kernels that need any."""
    return _LaunchPlanner(program, manifest, shared).plan()


@lru_cache(maxsize=1 << 12)
def size_of(value: Index) -> Size:
    if isinstance(value, int):
        return value
    terms = [
        _joined("*", [*map(_atom_size, monomial), *([factor] if factor != 1 else [])])
        for monomial, factor in value.terms
    ]
    return _joined("+", [*terms, value.constant] if value.constant else terms)


def _atom_size(atom: Atom) -> Size:
    return (atom.kind, *map(size_of, atom.args)) if atom.args else atom.name


def _joined(operation: str, operands: list[Size]) -> Size:
    return operands[0] if len(operands) == 1 else (operation, *operands)


def _bytes(buffer: SSAValue) -> Index:
    return loop.buffer_type(buffer).bytes


class _LaunchPlanner:
    def __init__(
        self, program: loop.ProgramOp, manifest: Manifest, shared: Mapping[str, int]
    ) -> None:
        self._program, self._manifest, self._shared = program, manifest, shared
        self._numbers: dict[SSAValue, int] = {}
        self._up_front = dict.fromkeys(checked_up_front(program, manifest))

    def plan(self) -> Plan:
        program = self._program
        arena = self._number_arena()
        constants = [op.result for op in weights_of(program)]
        self._numbers.update({x: n for n, x in enumerate(constants, len(arena))})
        heap = {op.result: op.slot.data for op in allocations(program) if op.slot is not None}
        self._numbers.update({x: len(arena) + len(constants) + n for x, n in heap.items()})
        outputs = program.args[len(self._manifest.inputs) :]
        return Plan(
            tuple(map(_require, self._up_front)),
            tuple(arena),
            tuple(index.static_size(_bytes(constant)) for constant in constants),
            max(heap.values(), default=-1) + 1,
            tuple(tuple(map(size_of, loop.buffer_type(x).shape)) for x in outputs),
            self._steps(program.body.block),
        )

    def _number_arena(self) -> list[Size]:
        """Buffers at one offset share a slot. Each device lays the slots out in its own way."""
        slots: dict[object, list[SSAValue]] = {arg: [arg] for arg in self._program.args}
        for alloc in allocations(self._program):
            if alloc.offset is not None:
                slots.setdefault(alloc.offset.data, []).append(alloc.result)
            elif alloc.slot is None:
                raise ModelError("a buffer has no place; memory is planned before the gpu stage")
        sizes: list[Size] = []
        for number, tenants in enumerate(slots.values()):
            self._numbers.update(dict.fromkeys(tenants, number))
            # An output whose size comes from data is published from the heap.
            known = (x for x in map(_bytes, tenants) if not is_data_dependent(self._manifest, x))
            sizes.append(_joined("max", list(dict.fromkeys(map(size_of, known))) or [0]))
        return [*sizes, 8 * FAULT_WORDS]

    def _number(self, buffer: SSAValue) -> int:
        return self._numbers[loop.underlying(buffer)]

    def _steps(self, block: Block) -> tuple[Step, ...]:
        return tuple(step for op in block.ops for step in self._step(op))

    def _step(self, op: Operation) -> Iterator[Step]:
        number = self._number
        match op:
            case gpux.LaunchOp():
                yield plan.Launch(
                    op.callee.data,
                    size_of(op.blocks.data),
                    op.threads.data,
                    tuple(map(number, op.args)),
                    op.symbol_names,
                    op.call.data,
                    op.is_checked,
                    op.also.data,
                    self._shared.get(op.callee.data, 0),
                )
            case loop.CopyOp():
                size, row = size_of(_bytes(op.source)), None if op.row is None else number(op.row)
                yield plan.Copy(number(op.source), number(op.destination), size, row)
            case loop.RequireOp() if op not in self._up_front:
                yield _require(op)
            case loop.BindOp():
                yield plan.Bind(number(op.value), op.sym.data, op.message.data)
            case loop.AllocOp() if op.slot is not None:
                yield plan.Reserve(number(op.result), size_of(_bytes(op.result)))
            case loop.ResizeOp():
                size = size_of(_bytes(op.result))
                yield plan.Reserve(number(op.result), size, keeps_contents=True)
            case loop.AssignOp():
                yield plan.Assign(tuple(op.sizes), tuple(map(size_of, op.sizes.values())))
            case loop.PublishOp():
                yield plan.Publish(
                    number(op.source), number(op.output) - len(self._manifest.inputs)
                )
            case loop.IfOp():
                body, otherwise = (self._steps(region.block) for region in op.regions)
                yield plan.If(number(op.condition), body, otherwise)
            case loop.WhileOp():
                yield plan.While(number(op.condition), self._steps(op.body.block))
            case loop.RepeatOp():
                count = size_of(op.count.data)
                yield plan.Repeat(number(op.counter), count, self._steps(op.body.block))
            case loop.CallOp():
                raise ModelError(f"the call of @{op.callee.data} has not become a launch")


def _require(op: loop.RequireOp) -> plan.Require:
    return plan.Require(size_of(op.zero.data), op.message.data)
