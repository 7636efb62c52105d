"""Computing two neighbouring halfwords of scratch memory at once, in one scalar register.

That is how a microkernel's inputs are prepared: widened from a word of bytes, and for Winograd
added and subtracted. Any other formula is left to the emitter's usual way, a halfword at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from nnopt.dialects import loop
from nnopt.dialects.dots import I8, I16, WORD, PairFunction
from nnopt.dialects.index import Index
from nnopt.dialects.microkernels import FLIPPED_BITS
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.analysis.microkernels import MIXED_PAIR, Formula
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.memory import Access, MemoryEmitter
from nnopt.lowering.llvm.register_tiles import Point
from nnopt.lowering.llvm.types import i32

Pending = Callable[[], Value]
"""Nothing is emitted until all the formulas of a store are known to fit."""

_ARITHMETIC = {"add": PairFunction.ADD, "sub": PairFunction.SUBTRACT}


@dataclass(frozen=True)
class PairEmitter:
    memory: MemoryEmitter
    dataflow: Dataflow
    access: Callable[[loop.AccessOp, Point], Access]
    resolve: Callable[[Index, Point], Index]

    def store(self, op: loop.StoreOp, halves: Sequence[tuple[Point, Point]]) -> bool:
        """Emits a store for these pairs of points, or else nothing."""
        if loop.dtype_of(op.value) != I16 or not isinstance(op.buffer.owner, loop.AllocOp):
            return False
        words = [word for points in halves if (word := self._pair(op.value, points))]
        if len(words) < len(halves):
            return False
        for (low, _), word in zip(halves, words, strict=True):
            self.memory.store(self.access(op, low).in_words(2), word())
        return True

    def _pair(self, value: SSAValue, points: tuple[Point, Point]) -> Pending | None:
        value, other = (self._chosen(value, point) for point in points)
        if value is not other:
            return None
        if isinstance(op := value.owner, loop.ComputeOp) and op.function.data in _ARITHMETIC:
            a, b = (self._pair(x, points) for x in op.args)
            if a and b:
                return partial(self._call, _ARITHMETIC[op.function.data], a, b)
        return self._loaded(Formula.of(value), points)

    def _chosen(self, value: SSAValue, point: Point) -> SSAValue:
        """Sees through a choice that the point settles."""
        if isinstance(op := value.owner, loop.ChooseOp):
            position = self.resolve(op.position.data, point)
            if isinstance(position, int) and 0 <= position < len(op.options):
                return op.options[position]
        return value

    def _loaded(self, formula: Formula, points: tuple[Point, Point]) -> Pending | None:
        """Matches the formulas that read a single word."""
        if formula.text not in ("i16", "i16(i8)", "i16(ui8)", MIXED_PAIR):
            return None
        scopes = {self.dataflow.settled_within(load) for load in formula.loads}
        places = [_place_in_word(self.access(x, point)) for point in points for x in formula.loads]
        found = [place for place in places if place is not None]
        if None in scopes or None in places or len({word for word, _ in found}) != 1:
            return None
        function, first, numbers = self.memory.function, formula.loads[0], [n for _, n in found]
        source = found[0][0]._replace(is_aligned=isinstance(first.buffer.owner, loop.AllocOp))
        word = partial(function.once, (*scopes, source), partial(self.memory.load, source))
        if formula.text == "i16":
            return word if numbers == [0, 1] else None
        if formula.text == MIXED_PAIR:
            bits = function.constant(FLIPPED_BITS, i32)
            return (
                (lambda: function.binary("xor", word(), bits)) if numbers == [1, 0, 3, 2] else None
            )
        if numbers not in ([0, 2], [1, 3]):
            return None
        widening = PairFunction.widening(loop.dtype_of(first.result) == I8, numbers[0])
        return partial(self._call, widening, word)

    def _call(self, pairwise: PairFunction, *operands: Pending) -> Value:
        function, args = self.memory.function, [operand() for operand in operands]
        name = self.memory.indices.linkage.pairwise(pairwise)
        return function.once((name, *args), partial(function.call, name, args, i32))


def _place_in_word(element: Access) -> tuple[Access, int] | None:
    """Finds the word of its row that an element lies in."""
    count = WORD // element.dtype.itemsize
    if not element.at or len(element.at) - 1 in element.padded:
        return None
    if isinstance(last := element.at[-1], Value) or element.shape[-1] % count != 0:
        return None
    return (element.in_words(count), number) if isinstance(number := last % count, int) else None
