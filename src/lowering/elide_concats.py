"""The pass `elide-concats`: the pieces of a concat live in its result, so nothing is copied.

The kernels that write or read a piece get the whole buffer in its place, with their indices moved
to the piece's corner. Later concats go first, so a concat of concats ends up as one buffer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.abi.assumptions import claim_in
from nnopt.dialects import index, loop
from nnopt.dialects.index import Shape
from nnopt.dialects.records import RecordAttr
from nnopt.lowering.kernel_names import unique_name
from nnopt.lowering.machine_pass import MachinePass

MAX_DISTANCE = 1024
"""At most this many ops of the program lie between a piece's first use and its concat."""


@dataclass(frozen=True)
class ElideConcatsPass(MachinePass):
    """Compute the pieces of a concat straight into its result."""

    name = "elide-concats"

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        program = loop.ProgramOp.within(module)
        concats = [x for x in program.calls if [op["op"] for op in x.ops.value[-1:]] == ["concat"]]
        if concats:
            editor = _Editor(module, program)
            for call in reversed(concats):
                editor.elide(call)
            editor.finish()


@dataclass(frozen=True)
class _Piece:
    """A loop nest that writes one box of a kernel's result."""

    start: Shape
    end: Shape
    source: int | None
    """If the nest only copies an argument of the box's shape, this is its position."""

    @staticmethod
    def of(nest: loop.ForOp, kernel: loop.KernelOp) -> _Piece | None:
        ops, extents = list(nest.body.block.ops), {x.name: x.extent for x in nest.axes.data}
        store = ops[-1] if ops else None
        if not isinstance(store, loop.StoreOp) or store.lookups or store.buffer != kernel.args[-1]:
            return None
        at = [position.index or 0 for position in store.at.data]
        start = tuple(index.substitute(x, dict.fromkeys(extents, 0)) for x in at)
        steps = [x - first for x, first in zip(at, start, strict=True)]
        sizes: dict[index.Index, index.Index] = {index.variable(x): n for x, n in extents.items()}
        sizes[0] = 1
        if not sizes.keys() >= {*steps} or sum(x != 0 for x in steps) != len(extents):
            return None
        shape, load = tuple(sizes[x] for x in steps), ops[0]
        end = tuple(first + size for first, size in zip(start, shape, strict=True))
        if not (len(ops) == 2 and isinstance(load, loop.LoadOp) and store.value is load.result):
            return _Piece(start, end, None)
        is_copy = load.at.data == tuple(map(loop.Position, steps)) and load.buffer.has_one_use()
        fits = is_copy and loop.buffer_type(load.buffer).shape == shape
        return _Piece(start, end, kernel.args.index(load.buffer) if fits else None)


def _pieces(kernel: loop.KernelOp) -> list[_Piece]:
    """Describes each nest, if they all write boxes that follow one another along one axis."""
    nests = _nests(kernel)
    pieces = [piece for nest in nests if (piece := _Piece.of(nest, kernel))]
    shape, uses = loop.buffer_type(kernel.args[-1]).shape, list(kernel.args[-1].uses)
    in_order = (
        all(index.at_most(a.end[axis], b.start[axis]) for a, b in pairwise(pieces))
        for axis in range(len(shape))
    )
    return pieces if len(pieces) == len(nests) == len(uses) and any(in_order) else []


def _nests(kernel: loop.KernelOp) -> list[loop.ForOp]:
    return [op for op in kernel.body.block.ops if isinstance(op, loop.ForOp)]


class _Editor:
    def __init__(self, module: ModuleOp, program: loop.ProgramOp) -> None:
        self._program = program
        self._kernels = {x.sym_name.data: x for x in module.ops if isinstance(x, loop.KernelOp)}
        self._variants: dict[Hashable, loop.KernelOp] = {}
        self._originals: dict[str, str] = {}
        """Each variant's name leads to that of the kernel which it started as."""
        checks = (op for op in program.walk() if isinstance(op, loop.RequireOp))
        may_wait = program.data_dependent_symbols or any(claim_in(x.message.data) for x in checks)
        self._checks_first = not may_wait
        """Whether the conditions on sizes at the program's top level are checked before it runs."""

    def elide(self, concat: loop.CallOp) -> None:
        pieces, whole = _pieces(self._kernel(concat)), concat.args[-1]
        definitions, before = self._free_stretch(concat)
        moved: dict[int, _Piece] = {}
        users: dict[loop.CallOp, int] = {}
        for number, piece in enumerate(pieces):
            buffer = None if piece.source is None else concat.args[piece.source]
            if buffer and (calls := self._movable_users(buffer, concat, before)):
                moved[number] = piece
                users |= calls
        if not moved:
            return
        first = next(op for op, distance in before.items() if distance == max(users.values()))
        for op in definitions:
            op.detach()
        Rewriter.insert_op(definitions, InsertPoint.before(first))
        buffers = {concat.args[x.source]: x.start for x in moved.values() if x.source is not None}
        for call in users:
            self._redirect(call, buffers, whole)
        if len(moved) < len(pieces):
            self._drop_nests(concat, moved)
        else:  # The reports find the concat among the ops of the call that completes it.
            last = min((x for x in users if x.args[-1] is whole), key=users.__getitem__)
            last.ops = RecordAttr.of([*last.ops.value, *concat.ops.value])
            Rewriter.erase_op(concat)
        for buffer in buffers:
            assert isinstance(buffer.owner, loop.AllocOp)
            Rewriter.erase_op(buffer.owner)

    def finish(self) -> None:
        """Drops the kernels that are no longer called. A variant takes over its original's name."""
        calls = self._program.calls
        called, renamed = {call.callee.data for call in calls}, dict[str, str]()
        for name in [x for x in self._kernels if x not in called]:
            Rewriter.erase_op(self._kernels.pop(name))
        variants = {x: self._kernels.pop(x) for x in self._originals if x in called}
        for name, kernel in variants.items():
            original = self._originals[name]
            is_taken = original in self._kernels
            renamed[name] = unique_name(original, self._kernels) if is_taken else original
            self._kernels[renamed[name]], kernel.sym_name = kernel, StringAttr(renamed[name])
        for call in calls:
            call.callee = StringAttr(renamed.get(call.callee.data, call.callee.data))

    def _kernel(self, call: loop.CallOp) -> loop.KernelOp:
        return self._kernels[call.callee.data]

    def _free_stretch(self, concat: loop.CallOp) -> tuple[list[Operation], dict[Operation, int]]:
        """Goes back from a concat for as long as its result's memory could be written early.

        It returns the ops there that define that buffer, and the others with their distances.
        """
        definitions: list[Operation] = []
        before: dict[Operation, int] = {}
        buffer, root, op = concat.args[-1], loop.underlying(concat.args[-1]), concat.prev_op
        if root in map(loop.underlying, concat.args[:-1]):
            return [], {}
        while op is not None and len(before) < MAX_DISTANCE:
            if op is buffer.owner and isinstance(op, loop.AllocOp | loop.ViewOp):
                definitions.insert(0, op)
                buffer = op.operands[0] if op.operands else buffer
            elif any(self._is_barrier(inner, root) for inner in op.walk()):
                break
            else:
                before[op] = len(before)
            op = op.prev_op
        return definitions, before

    def _is_barrier(self, op: Operation, root: SSAValue) -> bool:
        """The result's size must be settled and valid wherever it is written."""
        if isinstance(op, loop.RequireOp):
            return not (self._checks_first and op.parent_op() is self._program)
        is_buffer = (x for x in op.operands if isinstance(x.type, loop.BufferType))
        return isinstance(op, loop.BindOp | loop.AssignOp) or root in map(
            loop.underlying, is_buffer
        )

    def _movable_users(
        self, buffer: SSAValue, concat: loop.CallOp, before: dict[Operation, int]
    ) -> dict[loop.CallOp, int]:
        """Gives the calls that use a piece with their distances, if they can all follow it."""
        if not isinstance(buffer.owner, loop.AllocOp) or buffer.owner not in before:
            return {}
        whole, found = loop.buffer_type(concat.args[-1]).shape, {}
        wider = [a != b for a, b in zip(loop.buffer_type(buffer).shape, whole, strict=True)]
        for use in buffer.uses:
            if (call := use.operation) is concat and concat.args.count(buffer) == 1:
                continue
            place = next((op for op in _outwards(call) if op in before), None)
            if place is None or not isinstance(call, loop.CallOp):
                return {}
            kernel = self._kernel(call)
            accesses = (x.operation for x in kernel.args[use.index].uses)
            if (
                kernel.schedule
                or kernel.scheduled
                or not all(_can_move(x, wider) for x in accesses)
            ):
                return {}
            found[call] = before[place]
        return found if any(call.args[-1] is buffer for call in found) else {}

    def _redirect(self, call: loop.CallOp, starts: dict[SSAValue, Shape], whole: SSAValue) -> None:
        moves = tuple((n, starts[x]) for n, x in enumerate(call.args) if x in starts)
        kernel, is_new = self._variant(call, (moves, whole.type))
        for position, start in moves:
            call.operands[position] = whole
            if is_new:
                argument = Rewriter.replace_value_with_new_type(kernel.args[position], whole.type)
                for access in [use.operation for use in argument.uses]:
                    assert isinstance(access, loop.AccessOp)
                    access.at = loop.PositionsAttr(tuple(map(_shifted, access.at.data, start)))

    def _drop_nests(self, concat: loop.CallOp, moved: dict[int, _Piece]) -> None:
        kernel, is_new = self._variant(concat, tuple(moved))
        gone = {piece.source for piece in moved.values()}
        if is_new:
            for nest in [x for number, x in enumerate(_nests(kernel)) if number in moved]:
                Rewriter.erase_op(nest)
            for argument in [x for x in kernel.body.block.args if x.index in gone]:
                kernel.body.block.erase_arg(argument)
        concat.operands = [x for position, x in enumerate(concat.args) if position not in gone]

    def _variant(self, call: loop.CallOp, change: Hashable) -> tuple[loop.KernelOp, bool]:
        """Gives a call the copy of its kernel for a change, and tells if that is yet to be made."""
        old = self._kernel(call)
        if is_new := (key := (old, change)) not in self._variants:
            kernel = self._variants[key] = old.clone()
            kernel.sym_name = StringAttr(name := f"#{len(self._variants)}")
            self._kernels[name] = kernel
            self._originals[name] = self._originals.get(call.callee.data, call.callee.data)
            Rewriter.insert_op(kernel, InsertPoint.after(old))
        call.callee = self._variants[key].sym_name
        return self._variants[key], is_new


def _outwards(op: Operation | None) -> Iterator[Operation]:
    while op is not None:
        yield op
        op = op.parent_op()


def _can_move(access: Operation, wider: Sequence[bool]) -> bool:
    """Padding and indices from data are tested against the buffer's size, so that must stay."""
    if not isinstance(access, loop.AccessOp):
        return False
    tested = (position.padded or position.index is None for position in access.at.data)
    return not any(is_tested and grows for is_tested, grows in zip(tested, wider, strict=True))


def _shifted(position: loop.Position, start: index.Index) -> loop.Position:
    return position if position.index is None else replace(position, index=position.index + start)
