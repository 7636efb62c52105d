"""The calls of a program: which of them feed which, and making one call of several."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop
from nnopt.lowering.kernel_names import merged_stem, unique_name
from nnopt.lowering.tile_and_fuse.stages import ChainStage

MAX_DISTANCE = 64
"""At most this many ops of the program lie between a chain's first call and its last."""

_HARMLESS = (loop.AllocOp, loop.CallOp, loop.ConstantOp, loop.RequireOp, loop.ViewOp)
"""The ops that a call can be moved past, if they leave its operands alone."""


class CallGraph:
    def __init__(self, module: ModuleOp) -> None:
        self.program = loop.ProgramOp.within(module)
        self.kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, loop.KernelOp)}
        self._merged_names: set[str] = set()
        self._stage_of = cache(ChainStage.of)
        self._merged: dict[Hashable, str] = {}

    def merge(self, calls: Sequence[loop.CallOp], build: Callable[[str], loop.KernelOp]) -> None:
        """Call a kernel that takes the operands from outside the chain, then its result.

        `build` makes it, given a name, unless an equal chain has one already.
        """
        name = self.derived_kernel(key_of(calls), calls, build)
        operands = outside_operands(calls)
        ops = [op for call in calls for op in call.ops.value]
        self.replace(calls, [loop.CallOp.of(name, [*operands, calls[-1].args[-1]], ops)])

    def derived_kernel(
        self, key: Hashable, calls: Sequence[loop.CallOp], build: Callable[[str], loop.KernelOp]
    ) -> str:
        """Returns the name of a kernel that does the work of `calls`, built once for each key."""
        if key not in self._merged:
            name = self._merged[key] = unique_name(merged_stem(calls), self.kernels)
            self.kernels[name] = build(name)
            first = self.kernels[calls[0].callee.data]
            self.kernels[name].cold = first.cold  # The calls stand in one arm of any branch.
            Rewriter.insert_op(self.kernels[name], InsertPoint.before(first))
            self._merged_names.update(call.callee.data for call in calls)
        return self._merged[key]

    def replace(self, calls: Sequence[loop.CallOp], steps: Sequence[Operation]) -> None:
        """Puts new steps in the place of a chain's last call, and drops its inner buffers."""
        Rewriter.insert_op(steps, InsertPoint.after(calls[-1]))
        for op in (*calls, *(call.args[-1].owner for call in calls[:-1])):
            assert isinstance(op, Operation)
            Rewriter.erase_op(op)

    def erase_merged_kernels(self) -> None:
        """Erases the kernels that were merged into others, and that nothing calls any more."""
        for name in self._merged_names - {call.callee.data for call in self.program.calls}:
            Rewriter.erase_op(self.kernels[name])

    def kernel_of(self, call: loop.CallOp) -> loop.KernelOp:
        return self.kernels[call.callee.data]

    def stage(self, call: loop.CallOp) -> ChainStage | None:
        return self._stage_of(self.kernel_of(call))

    def feeders(self, call: loop.CallOp) -> Iterator[loop.CallOp]:
        """Yields the calls whose results only this one reads."""
        for buffer in call.args[:-1]:
            if not isinstance(buffer.owner, loop.AllocOp):
                continue
            match [use.operation for use in buffer.uses if use.operation is not call]:
                case [loop.CallOp() as feeder] if feeder.args[-1] is buffer:
                    if call.args.count(buffer) == 1 and self.stage(call) and self._may_feed(feeder):
                        yield feeder

    def _may_feed(self, call: loop.CallOp) -> bool:
        """A feeder computes only what is read, so it could miss an index that is out of range."""
        stage = self.stage(call)
        return bool(stage and not any(isinstance(op, loop.CheckOp) for op in stage.kernel.walk()))

    def may_run_together(self, calls: Sequence[loop.CallOp]) -> bool:
        """Whether the calls can all move to the last, past nothing that changes their operands."""
        passed = _ops_between(calls[0], calls[-1])
        if passed is None or not all(isinstance(op, _HARMLESS) for op in passed):
            return False
        written_later = set(self._written_by(calls[-1]))
        for op in (calls[-1], *reversed(passed), calls[0]):
            if not isinstance(op, loop.CallOp):
                continue
            if op not in calls:
                written_later.update(self._written_by(op))
            elif not written_later.isdisjoint(map(loop.underlying, op.args[:-1])):
                return False
        return True

    def _written_by(self, call: loop.CallOp) -> Iterator[SSAValue]:
        for buffer, arg in zip(call.args, self.kernel_of(call).args, strict=True):
            if any(isinstance(use.operation, loop.StoreOp) for use in arg.uses):
                yield loop.underlying(buffer)


def _ops_between(first: Operation, last: Operation) -> list[Operation] | None:
    """Returns the ops between two calls, or None unless `last` follows soon in the same block."""
    ops: list[Operation] = []
    op = first.next_op
    while op is not None and op is not last and len(ops) < MAX_DISTANCE:
        ops.append(op)
        op = op.next_op
    return ops if op is last else None


def outside_operands(calls: Sequence[loop.CallOp]) -> list[SSAValue]:
    between = [call.args[-1] for call in calls[:-1]]
    return [x for call in calls for x in call.args[:-1] if x not in between]


def links_of(calls: Sequence[loop.CallOp]) -> list[int]:
    return [later.args.index(call.args[-1]) for call, later in pairwise(calls)]


def key_of(calls: Sequence[loop.CallOp]) -> Hashable:
    return (*(call.callee.data for call in calls), *links_of(calls))
