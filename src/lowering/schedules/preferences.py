"""The judgement calls in the schedule rules, which `--tune` makes by measurement instead."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Preferences:
    tile_rank: int = 0
    """Which register tile to take, counting from the one with the fewest estimated cycles."""
    block_scale: float = 1
    """A factor on the number of cache blocks."""
    chunk_scale: float = 1
    """A factor on the number of chunks in a long sum."""
    unrolled_fmas: int = 48
    """The size of a loop body that makes the loop's own cost negligible."""
    prefetches: bool = True
    vectors: int = 4
    """Registers in flight along one axis: enough independent work to hide an FMA's latency."""
    registers: int = 32
    """The most vector registers that a register tile may take."""


COMPACT = Preferences(chunk_scale=0, unrolled_fmas=1, prefetches=False, registers=15)
"""These suit a kernel that seldom runs. It is a little slower, and compiles much sooner."""

VARIATIONS: tuple[dict[str, float], ...] = (
    {"tile_rank": 1},
    {"block_scale": 0.25},
    {"block_scale": 4},
    {"tile_rank": 2},
    {"unrolled_fmas": 96, "vectors": 8},
    {"prefetches": False},
    {"tile_rank": 3},
    {"unrolled_fmas": 1, "vectors": 2},
    {"chunk_scale": 4},
    {"chunk_scale": 0},
    {"tile_rank": 4},
    {"block_scale": 0.5},
    {"block_scale": 2},
    {"tile_rank": 5},
)
"""The changes worth trying, the likeliest to gain first."""
