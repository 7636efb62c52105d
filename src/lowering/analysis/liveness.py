"""When each buffer of a program holds data that may still be read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import loop


class Handover(NamedTuple):
    """A call that is the first to use its result, and the last to use one of its operands."""

    call: loop.CallOp
    dying: SSAValue
    born: SSAValue


class Liveness:
    """Numbers the ops in the order in which they finish, so a loop comes after its body.

    A use in a loop or a branch is one by the whole of it. An input lives from the program's start,
    and an output or a published buffer lives to its end.
    """

    def __init__(self, program: loop.ProgramOp) -> None:
        self.numbers = numbers = {op: n for n, op in enumerate(program.walk(region_first=True))}
        self._homes: dict[SSAValue, Block | None]
        self._homes = {op.result: op.parent for op in numbers if isinstance(op, loop.AllocOp)}
        self._homes |= dict.fromkeys(program.args, program.body.block)
        count, end = len(program.inputs.value), numbers[program]
        self._first = dict.fromkeys(program.args[:count], -1)
        last = self._first | dict.fromkeys(program.args[count:], end)
        for op in numbers:
            for buffer in map(loop.underlying, op.operands):
                if (home := self._homes.get(buffer)) is None:
                    continue
                user = home.find_ancestor_op_in_block(op) or op
                if buffer not in self._first and not isinstance(op, loop.ViewOp):
                    self._first[buffer] = numbers[next(user.walk(region_first=True))]
                stop = end if isinstance(op, loop.PublishOp) else numbers[user]
                last[buffer] = max(last.get(buffer, stop), stop)
        self.ranges: dict[SSAValue, range] = {}
        """The allocations come first, in the program's order, and then the arguments."""
        for buffer in self._homes:
            owner = buffer.owner
            start = numbers[owner] if isinstance(owner, Operation) else self._first.get(buffer, end)
            self.ranges[buffer] = range(start, last.get(buffer, start) + 1)

    def handovers(self) -> Iterator[Handover]:
        for call, number in self.numbers.items():
            if not isinstance(call, loop.CallOp) or not call.args:
                continue
            *operands, born = map(loop.underlying, call.args)
            if born in operands or not self._is_beside(born, call) or self._first[born] != number:
                continue
            for dying in dict.fromkeys(operands):
                if self._is_beside(dying, call) and self.ranges[dying].stop == number + 1:
                    yield Handover(call, dying, born)

    def _is_beside(self, buffer: SSAValue, op: Operation) -> bool:
        """A buffer from outside a loop may be used again in the next iteration."""
        return self._homes.get(buffer) is op.parent
