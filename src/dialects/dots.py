"""The instructions that add several products of small integers to each i32 lane of a sum.

All of them are exact. A machine names the family that it has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from nnopt.dialects.dtypes import BY_NAME, U8, Array, DType

I8, I16 = BY_NAME["i8"], BY_NAME["i16"]

DOT_TYPES = (I8, U8, I16)
"""The operands of a widening product have these types, in any combination."""

WORD = 4
"""The bytes of one lane."""

SMALL_WEIGHT = 64
"""Two products of an unsigned byte and a weight of this size still sum to an i16."""


@dataclass(frozen=True)
class Dot:
    name: str
    input: DType
    weights: DType
    depth: int
    """The products that it adds to one lane."""
    spare_registers: int = 0
    """These registers hold products that are not summed at once, or operands loaded ahead."""
    saturates: bool = False
    """Whether it sums pairs of products in i16, and so is exact only for small weights."""

    def takes(self, a: DType, b: DType) -> bool:
        """Whether the instruction takes these types, in either order. Bytes serve as i16 too."""
        wanted = (self.input, self.weights)
        return wanted in ((a, b), (b, a)) or (wanted == (I16, I16) and {a, b} <= {*DOT_TYPES})

    def is_exact_for(self, weights: Sequence[Array]) -> bool:
        """`weights` are all the values that the operand has, or none if it is not a constant."""
        return not self.saturates or are_small(weights)


def are_small(weights: Sequence[Array]) -> bool:
    return bool(weights) and all(
        array.min(initial=0) >= -SMALL_WEIGHT and array.max(initial=0) <= SMALL_WEIGHT
        for array in weights
    )


PMADDWD = Dot("pmaddwd", I16, I16, 2, spare_registers=1)
PMADDUBSW = Dot("pmaddubsw", U8, I8, 4, spare_registers=1, saturates=True)
VPDPBUSD = Dot("vpdpbusd", U8, I8, 4)
SMLAL = Dot("smlal", I16, I16, 1, spare_registers=4)
SDOT = Dot("sdot", I8, I8, 4)
UDOT = Dot("udot", U8, U8, 4)

FAMILIES: dict[str, tuple[Dot, ...]] = {
    "pmadd": (PMADDUBSW, PMADDWD),
    "vnni": (VPDPBUSD, PMADDWD),
    "smlal": (SMLAL,),
    "sdot": (SDOT, UDOT, SMLAL),
    "dp4a": tuple(Dot("dp4a", x, w, 4) for x in (I8, U8) for w in (I8, U8)),
}
"""The fastest of each family comes first."""


def dots_of(family: str) -> tuple[Dot, ...]:
    return FAMILIES.get(family, ())


@dataclass(frozen=True)
class DotFunction:
    """A function that adds to each i32 lane of a total its share of two vectors' products.

    The module defines it in plain arithmetic, and `select-dots` replaces its calls with the
    processor's instructions. Its name says all that this needs.
    """

    factors: tuple[str, ...]
    """The element types of the two vectors, such as `ui8` and `i8`."""
    short_pairs: bool
    """Whether two neighbouring products always sum to an i16."""

    PREFIX: ClassVar = "nnopt.dot."

    def symbol(self, total: str, lhs: str) -> str:
        """It takes two types, as the names of intrinsics spell them."""
        promise = ["short_pairs"] * self.short_pairs
        return self.PREFIX + ".".join([*self.factors, *promise, total, lhs])

    @staticmethod
    def named(symbol: str) -> DotFunction | None:
        if not symbol.startswith(DotFunction.PREFIX):
            return None
        words = symbol.removeprefix(DotFunction.PREFIX).split(".")
        return DotFunction(tuple(words[:2]), "short_pairs" in words)
