"""LLVM's code generator, which turns assembly into object code.

llvmlite holds one lock around LLVM, so only processes can use it side by side. This file is also
the program that those workers run, and so imports nothing of nnopt. See `workers.py`.
"""

from __future__ import annotations

import marshal
import os
import struct
import sys
import threading
import time
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

TICKET = struct.Struct("qq")
"""A ticket holds a job's position and length in the file of jobs. A length of 0 means to stop."""

_SECONDS_BETWEEN_LOOKS = 0.05


class CodeGenerator(NamedTuple):
    """What LLVM rejects raises `RuntimeError`."""

    triple: str
    cpu: str
    features: str
    level: int = 2

    def parse(self, text: str) -> llvm.ModuleRef:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self.triple, str(target_machine(self).target_data)
        module.verify()
        return module

    def object_code(self, text: str) -> bytes:
        return bytes(target_machine(self).emit_object(self.parse(text)))


@cache
def target_machine(generator: CodeGenerator) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(generator.triple).create_target_machine(
        generator.cpu, generator.features, opt=generator.level, reloc="pic", codemodel="small"
    )


def take_job(tickets: int, jobs: int) -> tuple[int, bytes] | None:
    """Do the next job that no other process has taken, and give its position and its object."""
    position, length = TICKET.unpack(os.read(tickets, TICKET.size) or bytes(TICKET.size))
    if length == 0:
        return None
    generator, text = marshal.loads(os.pread(jobs, length, position))
    return position, CodeGenerator(*generator).object_code(text)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def _work(parent: int, tickets: int, jobs: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    marshal.dump(dict(iter(lambda: take_job(tickets, jobs), None)), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # The parent is waiting, and has no use for an orderly teardown of LLVM.


if __name__ == "__main__":
    _work(*map(int, sys.argv[1:]))
