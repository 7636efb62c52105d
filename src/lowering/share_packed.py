"""Letting lookups read the packed copy of a constant, so that the model holds it only once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Checked, Known, apply
from nnopt.dialects.index import Index
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.schedules.apply import calls_by_kernel, constant_arguments
from nnopt.lowering.schedules.primitives.packing import Digit, PackedBlob


@dataclass(frozen=True)
class SharePackedPass(StagePass):
    """Look elements up in a constant's packed copy, where another kernel has made one."""

    name = "share-packed"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        held = ((x, x.value.data) for x in op.walk() if isinstance(x, loop.ConstantOp))
        copies = {blob.original(): x for x, blob in held if isinstance(blob, PackedBlob)}
        calls = calls_by_kernel(op) if copies else {}
        for kernel in (x for x in op.ops if isinstance(x, loop.KernelOp) and x.schedule is None):
            own = calls.get(kernel.sym_name.data, [])
            for position, (table, *_) in constant_arguments(own).items():
                if table in copies and len({call.args[position] for call in own}) == 1:
                    _share(kernel.body.block.args[position], own, copies[table])


def _share(table: BlockArgument, calls: Sequence[loop.CallOp], copy: loop.ConstantOp) -> None:
    packed, plain = copy.value.data, calls[0].args[table.index].owner
    assert isinstance(packed, PackedBlob) and isinstance(plain, loop.ConstantOp)
    readers = [use.operation for use in table.uses]
    loads = [op for op in readers if isinstance(op, loop.LoadOp) and not op.is_padded]
    if len(loads) < len(readers) or not all(load.lookups for load in loads):
        return
    if (digits := packed.packing.digits(plain.value.data.shape)) is None:
        return
    # `repack` has put the copy just before the original, so it precedes these calls too.
    argument = Rewriter.replace_value_with_new_type(table, copy.result.type)
    for load in loads:
        _redirect(load, argument, digits)
    for call in calls:
        call.operands[table.index] = copy.result
    if plain.result.first_use is None:
        Rewriter.erase_op(plain)


def _redirect(load: loop.LoadOp, packed: SSAValue, digits: Sequence[Digit]) -> None:
    lookups, writer = iter(load.lookups), FormulaWriter(block := Block(), {})
    places = [next(lookups) if p.index is None else p.index for p in load.at.data]

    def position(digit: Digit) -> Index | SSAValue:
        place = places[digit.axis]
        if digit.extent == 1:
            return 0
        if not isinstance(place, SSAValue):
            return place // digit.step % digit.extent
        number = apply("rem", apply("div", Known(I64, place), digit.step), digit.extent)
        return writer.value(Checked(I64, number, digit.extent))

    block.add_op(moved := loop.LoadOp.of(packed, [*map(position, digits)]))
    Rewriter.inline_block(block, InsertPoint.before(load))
    Rewriter.replace_op(load, [], [moved.result])
