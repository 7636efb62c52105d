"""Philox4x32-10, the generator of Salmon, Moraes, Dror and Shaw's "Parallel random numbers".

Each 32-bit word is held in 64 bits, where its products fit.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index
from nnopt.dialects.dtypes import U32, U64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, iota, stack
from nnopt.dialects.nn.control_builder import repeat

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def philox(key: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    """Four words for each 128-bit counter, which is given as its `low` and `high` halves."""

    def mix(step: Tensor, *words: Tensor) -> Sequence[Tensor]:
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        keys = [
            (half + step.cast(U64) * increment) & _WORD
            for half, increment in zip(_halves(key), _KEY_STEPS, strict=True)
        ]
        return (
            (second >> 32) ^ words[1] ^ keys[0],
            second & _WORD,
            (first >> 32) ^ words[3] ^ keys[1],
            first & _WORD,
        )

    return repeat(_ROUNDS, [*_halves(low), *_halves(high)], mix)


def philox_stream(key: Tensor, low: Tensor, high: Tensor, count: Index) -> Tensor:
    """The first `count` words from a counter on, as uint32."""
    blocks = index.ceil_div(count, 4)
    lows = low + iota(blocks).cast(U64)
    words = philox(key, lows, high + (lows < low).cast(U64))
    return stack([word.cast(U32) for word in words], 1).reshape([4 * blocks]).narrow(0, 0, count)


def _halves(x: Tensor) -> list[Tensor]:
    return [x & _WORD, x >> 32]
