"""Emitting two neighbouring halfwords of a microkernel's inputs from one word of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects.dots import I8, WORD, PairWidening
from nnopt.dialects.microkernels import FLIPPED_BITS
from nnopt.lowering.analysis.microkernels import MIXED_PAIR
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.memory import Access
from nnopt.lowering.llvm.types import i32


@dataclass(frozen=True)
class WidenedPair:
    word: Access
    widening: PairWidening | None
    """Without one, the halfwords are the second factors of a scaled microkernel."""

    @staticmethod
    def of(formula: str, loads: Sequence[Access]) -> WidenedPair | None:
        """`loads` has what the formula reads for the low half, and then for the high one."""
        places = [*map(_place_in_word, loads)]
        words = {place[0] for place in places if place is not None}
        if None in places or len(words) != 1:
            return None
        (word,), numbers = words, [place[1] for place in places if place is not None]
        if formula in ("i16(i8)", "i16(ui8)") and numbers in ([0, 2], [1, 3]):
            return WidenedPair(word, PairWidening(loads[0].dtype == I8, numbers[0]))
        return WidenedPair(word, None) if (formula, numbers) == (MIXED_PAIR, [1, 0, 3, 2]) else None

    def emit(self, indices: Indices, word: Value) -> Value:
        if self.widening is None:
            return indices.function.binary(
                "xor", word, indices.function.constant(FLIPPED_BITS, i32)
            )
        return indices.function.call(indices.linkage.widened_pair(self.widening), [word], i32)


def _place_in_word(byte: Access) -> tuple[Access, int] | None:
    """Finds the word of its row that a byte lies in. The row may start at any address."""
    if byte.dtype.itemsize != 1 or not byte.at or len(byte.at) - 1 in byte.padded:
        return None
    if isinstance(last := byte.at[-1], Value) or byte.shape[-1] % WORD != 0:
        return None
    number = last % WORD
    word = byte.in_words(WORD)._replace(is_aligned=False)
    return (word, number) if isinstance(number, int) else None
