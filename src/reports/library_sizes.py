"""The lines in which `nnopt build` tells how much memory a C library takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nnopt.compilation.c_library import CLibrary
from nnopt.targets.c.footprint import Footprint


def library_sizes(library: CLibrary) -> Iterator[str]:
    line = f"weights: {library.weight_bytes:,} bytes; arena: {library.arena_bytes:,} bytes"
    if library.shared_arena_bytes is not None:
        line += f", or {library.shared_arena_bytes:,} shared with the inputs and outputs"
    yield line
    if library.state_bytes is not None:
        yield f"state: {library.state_bytes:,} bytes"
    if library.l1_bytes is not None:
        yield f"L1: {library.l1_bytes:,} bytes; L2, with the tensors: {library.l2_bytes:,} bytes"
    if library.footprint is not None:
        yield from _totals(library.footprint)


def _totals(x: Footprint) -> Iterator[str]:
    flash = {"weights": x.weights, "code": x.code, "tables": x.tables, "padding": x.padding}
    rest = {"state": x.state, "L1": x.l1, "variables": x.variables, "stack": x.stack or 0}
    apart = {"arena": x.arena, "inputs": x.inputs, "outputs": x.outputs}
    yield f"flash: {_sum(flash)}"
    yield f"RAM:   {_sum({'shared arena': x.shared_arena} | rest)}"
    yield f"  or   {_sum(apart | rest)}"
    if x.stack is None:
        yield "not counted: the stack, since a function realigns it"
    if x.routines:
        yield f"not counted: {', '.join(x.routines)}, from the firmware's libraries"


def _sum(parts: Mapping[str, int]) -> str:
    terms = " + ".join(f"{size:,} {name}" for name, size in parts.items() if size)
    return f"{sum(parts.values()):,} bytes = {terms}"
