"""Linking object code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cache

import llvmlite.binding as llvm

from nnopt.errors import ModelError
from nnopt.support.forks import hold_during_forks

_serial_numbers = itertools.count()

hold_during_forks(llvm.ffi.lib._lock)  # It surrounds every call into LLVM, whoever makes it.


class Library:
    """Code that stays loaded as long as this object lives. It may call the C library."""

    def __init__(
        self,
        objects: Sequence[bytes],
        exports: Sequence[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        # ORC raises on a damaged object or a missing symbol, where MCJIT would crash.
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._linker = _linker()
        try:
            self._loaded = builder.link(self._linker, f"nnopt{next(_serial_numbers)}")
        except RuntimeError as error:
            raise ModelError(f"cannot load the compiled code: {error}") from error

    def address(self, name: str) -> int:
        return int(self._loaded[name])


def assemble(text: str, triple: str) -> bytes:
    """Compile a little LLVM assembly of the runtime's own to an object file."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    return bytes(machine.emit_object(llvm.parse_assembly(text)))


@cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart. In a large process they can then lie more
    # than 2 GiB from each other, and it aborts. JITLink gives them one block.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
