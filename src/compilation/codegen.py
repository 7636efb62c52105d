"""Code generation: a module at its target's last stage becomes a program, or text.

The generators for boards and GPUs are imported only for those targets.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage
from nnopt.lowering.kernel_stream import exhaust
from nnopt.passes.instrumentation import Observer, timing
from nnopt.passes.manager import run_passes
from nnopt.passes.pipelines import codegen_passes
from nnopt.runtime.program import Program
from nnopt.targets.boards.target import LibraryTarget, as_library
from nnopt.targets.cpu import Cpu
from nnopt.targets.cpu_backend import (
    KernelCompiler,
    ObjectStore,
    cpu_program,
    cpu_text,
    kernel_compiler,
)
from nnopt.targets.target import Target


def compiler_for(
    module: ModuleOp, target: Target, cache: ObjectStore | None
) -> AbstractContextManager[KernelCompiler | None]:
    """Only a CPU compiles kernel by kernel. Enter this before the passes, to start workers."""
    if isinstance(target, Cpu) and Stage.of(module) <= Stage.LOOP:
        return kernel_compiler(module, target, cache)
    return nullcontext()


def take_kernels(
    module: ModuleOp, kernels: Iterable[loop.KernelOp], compiler: KernelCompiler | None
) -> None:
    """Take all the kernels that `Pipeline.start` yields, and for a CPU start on their code."""
    if compiler and Stage.of(module) == Stage.LOOP:
        compiler.add(module, kernels)
    else:
        exhaust(kernels)


def make_program(
    module: ModuleOp,
    target: Target,
    observers: Sequence[Observer] = (),
    timed: bool = False,
    compiler: KernelCompiler | None = None,
) -> Program:
    """The module is used up: its weights move into the program.

    For a CPU it may still be at the loop stage, as `Pipeline.for_code` leaves it. Only then do the
    last two arguments matter. `compiler` comes from `compiler_for`.
    """
    if isinstance(target, Cpu) and Stage.of(module) == Stage.LOOP:
        with nullcontext(compiler) if compiler else kernel_compiler(module, target) as compiler:
            return compiler.program(module, timed, lambda name: timing(name, observers))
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
