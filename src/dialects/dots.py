"""The table of matrix instructions: those that multiply and add, from FMA to tensor cores.

A row says what an instruction computes and what LLVM calls it. Graph passes choose operand types by
the rows that a machine has, schedules size their tiles and pack their weights by them, and the
emitters take their names. A new instruction of a known form is a new row here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar

from nnopt.dialects.dtypes import BY_NAME, F32, I32, U8, Array, DType
from nnopt.machine import GpuMachine, Machine

I8, I16, F16 = BY_NAME["i8"], BY_NAME["i16"], BY_NAME["f16"]

DOT_TYPES = (I8, U8, I16)
"""The operands of a widening product have these types, in any combination."""

WORD = 4
"""The bytes of one lane."""

SMALL_WEIGHT = 64
"""Two products of an unsigned byte and a weight of this size still sum to an i16."""


@dataclass(frozen=True)
class Dot:
    """`total[m, n] += sum(input[m, k] * weights[k, n])` for `rows` by `columns` by `depth`.

    On a CPU the columns are a vector's lanes, and each lane holds its `depth` weights side by side.
    Weights are packed so, and the inputs are one word that is broadcast.
    """

    name: str
    input: DType
    weights: DType
    total: DType
    depth: int
    rows: int = 1
    columns: int | None = None
    """None stands for as many as a register has lanes."""
    intrinsics: Mapping[int, str] = field(default_factory=dict, compare=False)
    """LLVM's names, by the bytes of a register. With none, LLVM finds it in plain arithmetic."""
    accumulates: bool = True
    """Otherwise it gives only the sums of its products, and an addition follows."""
    saturates: bool = False
    """Whether it sums pairs of products in i16, and so is exact only for small weights."""
    spare_registers: int = 0
    """These registers hold products that are not summed at once, or operands loaded ahead."""
    speed: float = 1
    """A register tile of it does this many times the multiply-adds of one of float32 FMA."""
    across: bool = False
    """Whether it sums across a whole vector, into a scalar register."""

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


def _x86(*names: str) -> dict[int, str]:
    return {size: f"x86.{name}" for size, name in zip((16, 32, 64), names, strict=True)}


def _vnni(name: str) -> dict[int, str]:
    return _x86(*(f"avx512.{name}.{bits}" for bits in (128, 256, 512)))


def _dp4a(x: DType, w: DType) -> Dot:
    name = "nvvm.idp4a." + ".".join("s" if dtype == I8 else "u" for dtype in (x, w))
    return Dot("dp4a", x, w, I32, 4, columns=1, intrinsics={WORD: name}, speed=4)


def _mma(name: str, dtype: DType, depth: int, types: str) -> Dot:
    intrinsic = f"nvvm.mma.m16n8k{depth}.row.col.{types}"
    return Dot(name, dtype, dtype, F32, depth, rows=16, columns=8, intrinsics={WORD: intrinsic})


def _vmladava(dtype: DType) -> Dot:
    depth = 16 // dtype.itemsize
    intrinsic = f"arm.mve.vmldava.v{depth}i{8 * dtype.itemsize}"
    return Dot("vmladava", dtype, dtype, I32, depth, 1, 1, {16: intrinsic}, across=True)


FMA = Dot("fma", F32, F32, F32, 1)
PMADDWD = Dot(
    "pmaddwd",
    I16,
    I16,
    I32,
    depth=2,
    intrinsics=_x86("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    accumulates=False,
    spare_registers=1,
    speed=1.6,
)
PMADDUBSW = Dot(
    "pmaddubsw",
    U8,
    I8,
    I32,
    depth=4,
    intrinsics=_x86("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    accumulates=False,
    saturates=True,
    spare_registers=1,
    speed=2,
)
VPDPWSSD = Dot("vpdpwssd", I16, I16, I32, 2, intrinsics=_vnni("vpdpwssd"), speed=2)
VPDPBUSD = Dot("vpdpbusd", U8, I8, I32, 4, intrinsics=_vnni("vpdpbusd"), speed=4)
SMLAL = Dot("smlal", I16, I16, I32, 1, spare_registers=4)
SDOT = Dot("sdot", I8, I8, I32, 4, intrinsics={16: "aarch64.neon.sdot.v4i32.v16i8"}, speed=4)
UDOT = Dot("udot", U8, U8, I32, 4, intrinsics={16: "aarch64.neon.udot.v4i32.v16i8"}, speed=4)
SMLAD = Dot("smlad", I16, I16, I32, 2, columns=1, intrinsics={WORD: "arm.smlad"})
"""Arm's DSP extension has it. Its operands stay bytes in memory: see `microkernels.py`."""
MMA_F16 = _mma("mma.f16", F16, 16, "f32.f32")
MMA_TF32 = _mma("mma.tf32", F32, 8, "tf32")
"""It rounds its operands to 10 bits of fraction, so a machine has it only at high precision."""

SCALAR = "scalar"
"""The family of a core with no vectors. Its one multiplier takes any integers."""

HELIUM = "helium"
"""The family of a core that is scalar but for the loops that `schedules/cpu/helium.py` takes."""

FAMILIES: dict[str, tuple[Dot, ...]] = {
    "pmadd": (PMADDUBSW, PMADDWD),
    "vnni": (VPDPBUSD, VPDPWSSD, PMADDWD),
    "smlal": (SMLAL,),
    "sdot": (SDOT, UDOT, SMLAL),
    SCALAR: (),
    "dsp": (SMLAD,),
    HELIUM: (*map(_vmladava, (I8, U8, I16, I32)), SMLAD),
    "dp4a": tuple(_dp4a(x, w) for x in (I8, U8) for w in (I8, U8)),
}
"""A machine names its family of integer instructions. All are exact, and the fastest come first."""


def dots_of(family: str) -> tuple[Dot, ...]:
    """Lists the rows that keep a sum in each lane."""
    return tuple(x for x in FAMILIES.get(family, ()) if not x.across)


def across_dots_of(family: str) -> tuple[Dot, ...]:
    return tuple(x for x in FAMILIES.get(family, ()) if x.across)


def vector_dots_of(family: str) -> tuple[Dot, ...]:
    """Leaves out a scalar core's instructions, for which no tensor is converted or rearranged."""
    return tuple(dot for dot in dots_of(family) if dot != SMLAD)


def instructions_of(machine: Machine | GpuMachine) -> tuple[Dot, ...]:
    """Lists a machine's rows. Of those that take the same types, the fastest comes first."""
    if isinstance(machine, GpuMachine) and machine.tensor_cores:
        return (MMA_F16, *[MMA_TF32] * machine.tf32, *dots_of(machine.dot), FMA)
    return (*vector_dots_of(machine.dot), FMA)


def fastest(machine: Machine | GpuMachine, a: DType, b: DType) -> Dot | None:
    """Returns the machine's best instruction that is exact for any operands of these types."""
    return next((x for x in instructions_of(machine) if x.takes(a, b) and not x.saturates), None)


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


class PairFunction(StrEnum):
    """A function on the two halfwords of 32-bit words, named after its instruction in Arm's DSP.

    Like a `DotFunction`, it is plain arithmetic until `select-dots` finds that instruction.
    """

    ADD = "sadd16"
    SUBTRACT = "ssub16"
    SIGNED_EVEN = "sxtb16"
    SIGNED_ODD = "sxtb16.odd"
    UNSIGNED_EVEN = "uxtb16"
    UNSIGNED_ODD = "uxtb16.odd"

    @staticmethod
    def widening(is_signed: bool, first: int) -> PairFunction:
        """Gives the function that widens the bytes `first` and `first + 2`."""
        return PairFunction(("sxtb16" if is_signed else "uxtb16") + ".odd" * first)

    @staticmethod
    def named(symbol: str) -> PairFunction | None:
        return next((x for x in PairFunction if x.symbol == symbol), None)

    @property
    def symbol(self) -> str:
        return f"nnopt.pairs.{self}"

    @property
    def instruction(self) -> str:
        return self.removesuffix(".odd")

    @property
    def takes_odd_bytes(self) -> bool:
        return self != self.instruction
