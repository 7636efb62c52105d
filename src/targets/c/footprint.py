"""All the flash and RAM that a C library takes on a board."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.abi import Manifest, TensorSpec
from nnopt.lowering.llvm.library import LibraryLayout
from nnopt.lowering.llvm.linkage import PADDING_PREFIX
from nnopt.targets.c import elf

_WRITABLE, _LOADED, _EXECUTABLE = 1, 2, 4
"""These are flags of a section."""
_WITHOUT_CONTENTS = 8
"""A section of this kind, such as `.bss`, starts as zeros."""


@dataclass(frozen=True)
class Footprint:
    """Every figure is in bytes."""

    code: int
    weights: int
    """These include the biases, the scales and the tables of lookups."""
    padding: int
    """A window reads these where it leaves its image."""
    tables: int
    """These are the other constants, the unwinding index and the variables' first values."""
    arena: int
    """It includes the kernels' scratch memory."""
    shared_arena: int
    """An arena of this size holds the inputs and the outputs too."""
    inputs: int
    outputs: int
    state: int
    l1: int
    variables: int
    stack: int | None
    """This is None if the object does not tell."""
    routines: tuple[str, ...]
    """The object calls these, whose flash and stack depend on the firmware's own libraries."""

    @property
    def flash_bytes(self) -> int:
        return self.code + self.weights + self.padding + self.tables

    @property
    def ram_bytes(self) -> int:
        """The total with the inputs and the outputs in the arena."""
        return self.shared_arena + self.state + self.l1 + self.variables + (self.stack or 0)

    @property
    def unshared_ram_bytes(self) -> int:
        """The total with the inputs and the outputs in buffers of their own."""
        return self.ram_bytes - self.shared_arena + self.arena + self.inputs + self.outputs


def footprint_of(
    code: bytes, stack: int | None, library: LibraryLayout, manifest: Manifest
) -> Footprint:
    def size(specs: tuple[TensorSpec, ...]) -> int:
        return sum(math.prod(map(int, x.shape)) * x.dtype.itemsize for x in specs)

    loaded = [x for x in elf.sections(code).values() if x.flags & _LOADED]
    in_flash = sum(x.size for x in loaded if x.kind != _WITHOUT_CONTENTS)
    instructions = sum(x.size for x in loaded if x.flags & _EXECUTABLE)
    padding = sum(x.size for x in elf.symbols(code) if x.name.startswith(PADDING_PREFIX))
    shown = manifest.without_state()
    inputs, outputs = size(shown.inputs), size(shown.outputs)
    return Footprint(
        code=instructions,
        weights=library.weight_bytes,
        padding=padding,
        tables=in_flash - instructions - library.weight_bytes - padding,
        arena=library.arena_bytes,
        shared_arena=library.shared_arena_bytes or library.arena_bytes + inputs + outputs,
        inputs=inputs,
        outputs=outputs,
        state=library.state_bytes,
        l1=library.l1_bytes,
        variables=sum(x.size for x in loaded if x.flags & _WRITABLE),
        stack=stack,
        routines=tuple(sorted(elf.undefined_symbols(code))),
    )
