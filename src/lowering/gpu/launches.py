"""Cutting a kernel into launches. Blocks cannot wait for each other, but a launch waits for all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop


@dataclass(frozen=True)
class Part:
    """The ops of one launch, copied into a block whose arguments are the buffers that they use."""

    body: Block
    buffers: tuple[int, ...]
    """The position of each among the kernel's arguments."""


def pass_scratch(kernel: loop.KernelOp, calls: Sequence[loop.CallOp]) -> None:
    """Memory outside all of a kernel's loops outlives a launch, so the program must supply it.

    It goes before the last argument, which stays the kernel's result.
    """
    block = kernel.body.block
    for alloc in [op for op in block.ops if isinstance(op, loop.AllocOp)]:
        argument = block.insert_arg(alloc.result.type, len(block.args) - 1)
        argument.name_hint = alloc.result.name_hint or "scratch"
        alloc.result.replace_all_uses_with(argument)
        block.erase_op(alloc)
        for call in calls:
            scratch = loop.AllocOp.of(loop.buffer_type(argument))
            Rewriter.insert_op(scratch, InsertPoint.before(call))
            call.operands = [*call.operands[:-1], scratch.result, call.operands[-1]]


def cut_into_parts(kernel: loop.KernelOp) -> list[Part]:
    """Makes a launch of each outermost loop or run of stores, with the values that it needs."""
    ops = list(kernel.body.block.ops)
    runs: list[list[Operation]] = []
    for op in ops:
        if isinstance(op, loop.StoreOp) and runs and isinstance(runs[-1][-1], loop.StoreOp):
            runs[-1].append(op)
        elif _stored_by([op]):
            runs.append([op])
    groups = [_with_operands(run, ops) for run in runs]
    if any(_reads_too_late(group, ops) for group in groups):
        return [_copied(kernel, ops)]
    return [_copied(kernel, group) for group in groups]


def _stored_by(ops: Iterable[Operation]) -> set[SSAValue]:
    return {x.buffer for op in ops for x in op.walk() if isinstance(x, loop.StoreOp)}


def _operands(ops: Iterable[Operation]) -> set[SSAValue]:
    return {value for op in ops for inner in op.walk() for value in inner.operands}


def _with_operands(run: Sequence[Operation], ops: Sequence[Operation]) -> list[Operation]:
    chosen, needed = set(run), _operands(run)
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            chosen.add(op)
            needed |= _operands([op])
    return [op for op in ops if op in chosen]


def _reads_too_late(group: Sequence[Operation], ops: Sequence[Operation]) -> bool:
    """Whether a value of the group comes from memory that has changed before its launch ends.

    Such a kernel stays whole, and runs in one block.
    """
    end = ops.index(group[-1]) + 1
    readers = (op for op in group if op.results and isinstance(op, loop.LoadOp | loop.ReduceOp))
    return any(_operands([op]) & _stored_by(ops[ops.index(op) : end]) for op in readers)


def _copied(kernel: loop.KernelOp, ops: Sequence[Operation]) -> Part:
    used = _operands(ops)
    buffers = {position: arg for position, arg in enumerate(kernel.args) if arg in used}
    body = Block(arg_types=[arg.type for arg in buffers.values()])
    copies: dict[SSAValue, SSAValue] = dict(zip(buffers.values(), body.args, strict=True))
    for original, copy in copies.items():
        copy.name_hint = original.name_hint
    body.add_ops(op.clone(copies) for op in ops)
    return Part(body, tuple(buffers))
