"""Code generation: a module at its target's last stage becomes a program, or text.

The generators for boards and GPUs are imported only for those targets.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.stages import Stage
from nnopt.passes.instrumentation import Observer, timing
from nnopt.passes.manager import run_passes
from nnopt.passes.pipelines import codegen_passes
from nnopt.runtime.program import Program
from nnopt.targets.boards.target import LibraryTarget, as_library
from nnopt.targets.cpu import Cpu
from nnopt.targets.cpu_backend import ObjectStore, cpu_program, cpu_program_of_loops, cpu_text
from nnopt.targets.target import Target


def make_program(
    module: ModuleOp,
    target: Target,
    observers: Sequence[Observer] = (),
    timed: bool = False,
    cache: ObjectStore | None = None,
) -> Program:
    """The module is used up: its weights move into the program.

    For a CPU it may still be at the loop stage, as `Pipeline.for_code` leaves it. Only then do the
    last two arguments matter.
    """
    if isinstance(target, Cpu) and Stage.of(module) == Stage.LOOP:
        return cpu_program_of_loops(module, target, timed, cache, lambda x: timing(x, observers))
    with generating_code(module, target, observers):
        if isinstance(target, Cpu):
            return cpu_program(module, target)
        if isinstance(target, LibraryTarget):
            from nnopt.targets.c.project import emulated_program

            return emulated_program(module, target)
        from nnopt.targets.gpu.backends import cuda_program, opencl_program
        from nnopt.targets.gpu.devices import Cuda, OpenCl

        if isinstance(target, Cuda):
            return cuda_program(module, target)
        assert isinstance(target, OpenCl)
        return opencl_program(module, target)


def text_forms(target: Target) -> tuple[str, ...]:
    """List the choices of `--emit` that are not stages."""
    from nnopt.targets.gpu.devices import Cuda, OpenCl

    if isinstance(target, OpenCl):
        return ("opencl",)
    return ("llvm-ir", "ptx", "asm") if isinstance(target, Cuda) else ("llvm-ir", "asm")


def make_text(
    module: ModuleOp, target: Target, form: str, observers: Sequence[Observer] = ()
) -> str:
    from nnopt.targets.gpu.backends import cuda_text
    from nnopt.targets.gpu.devices import Cuda, OpenCl
    from nnopt.targets.opencl_c import opencl_text

    with generating_code(module, target, observers):
        if isinstance(target, OpenCl):
            return opencl_text(module)
        if isinstance(target, Cuda):
            return cuda_text(module, target, form)
        library = as_library(target)
        return cpu_text(module, library.cpu, form, library.is_bare)


@contextmanager
def generating_code(
    module: ModuleOp, target: Target, observers: Sequence[Observer]
) -> Iterator[None]:
    """Run the passes that a code generator needs, and then time it."""
    run_passes(codegen_passes(target), module, observers)
    with timing("code generation", observers):
        yield
