"""Letting lookups read the packed copy of a constant, so that the model holds it only once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Checked, Known, apply
from nnopt.dialects.index import Index
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.lowering.kernel_stream import StreamingPass
from nnopt.lowering.manifest import weights_of
from nnopt.lowering.schedules.apply import calls_by_kernel, constant_arguments
from nnopt.lowering.schedules.primitives.packing import Digit, PackedBlob


@dataclass(frozen=True)
class SharePackedPass(StreamingPass):
    """Look elements up in a constant's packed copy, where another kernel has made one."""

    name = "share-packed"

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        calls, waiting = calls_by_kernel(module), []
        for kernel in kernels:
            if kernel.schedule is None and any(map(_is_only_looked_up, kernel.args)):
                waiting.append(kernel)  # A later kernel may make the copy.
            else:
                yield kernel
        programs = (op for op in module.ops if waiting and isinstance(op, loop.ProgramOp))
        held = ((x, x.value.data) for program in programs for x in weights_of(program))
        copies = {blob.original(): x for x, blob in held if isinstance(blob, PackedBlob)}
        for kernel in waiting:
            own = calls[kernel.sym_name.data]
            for position, (table, *_) in constant_arguments(own).items():
                if table in copies and len({call.args[position] for call in own}) == 1:
                    _share(kernel.body.block.args[position], own, copies[table])
            yield kernel


def _is_only_looked_up(buffer: SSAValue) -> bool:
    readers = (use.operation for use in buffer.uses)
    return all(isinstance(op, loop.LoadOp) and op.lookups and not op.is_padded for op in readers)


def _share(table: BlockArgument, calls: Sequence[loop.CallOp], copy: loop.ConstantOp) -> None:
    packed, plain = copy.value.data, calls[0].args[table.index].owner
    assert isinstance(packed, PackedBlob) and isinstance(plain, loop.ConstantOp)
    if not _is_only_looked_up(table):
        return
    loads = [use.operation for use in table.uses if isinstance(use.operation, loop.LoadOp)]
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
    writer = FormulaWriter(block := Block(), {})
    places = [x if isinstance(x, SSAValue) else x.index or 0 for x in load.places]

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
