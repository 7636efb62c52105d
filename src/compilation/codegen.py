"""Code generation: a module at its target's last stage becomes a program, or text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp

from nnopt.passes.instrumentation import Observer, timing
from nnopt.passes.manager import run_passes
from nnopt.passes.pipelines import codegen_passes
from nnopt.runtime.program import Program
from nnopt.targets.backend import TargetBackend
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.c.backend import LibraryBackend
from nnopt.targets.cpu import Cpu
from nnopt.targets.cpu_backend import CpuBackend
from nnopt.targets.gpu.backends import CudaBackend, OpenClBackend
from nnopt.targets.gpu.devices import Cuda, OpenCl
from nnopt.targets.target import Target


def backend_of(target: Target) -> TargetBackend:
    match target:
        case Cpu():
            return CpuBackend(target)
        case LibraryTarget():
            return LibraryBackend(target)
        case Cuda():
            return CudaBackend(target)
    assert isinstance(target, OpenCl)
    return OpenClBackend(target)


def make_program(module: ModuleOp, target: Target, observers: Sequence[Observer] = ()) -> Program:
    with generating_code(module, target, observers):
        return backend_of(target).program(module)


def make_text(
    module: ModuleOp, target: Target, form: str, observers: Sequence[Observer] = ()
) -> str:
    with generating_code(module, target, observers):
        return backend_of(target).text(module, form)


@contextmanager
def generating_code(
    module: ModuleOp, target: Target, observers: Sequence[Observer]
) -> Iterator[None]:
    """Run the passes that a code generator needs, and then time it."""
    run_passes(codegen_passes(target), module, observers)
    with timing("code generation", observers):
        yield
