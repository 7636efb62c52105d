"""The code generator for object code that runs in this process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from xdsl.dialects.builtin import ModuleOp

from nnopt.lowering.llvm.assembly import assembly_of
from nnopt.lowering.llvm.convert import Conversion, LoopToLlvmPass
from nnopt.lowering.llvm.loop_inputs import freeze_loop_inputs
from nnopt.lowering.llvm.select_dots import SelectDotsPass
from nnopt.lowering.manifest import stored_manifest, take_weights
from nnopt.runtime.cpu.native import NativeProgram
from nnopt.runtime.cpu.pool import pool_code
from nnopt.runtime.memory import Weights
from nnopt.targets.cpu import Cpu
from nnopt.targets.workers import CodeQueue


class ObjectStore(Protocol):
    """Keeps object code from one compilation for the next, for one target."""

    def load(self, keys: Iterable[str]) -> dict[str, bytes]: ...

    def store(self, objects: Mapping[str, bytes]) -> None: ...


def cpu_text(module: ModuleOp, cpu: Cpu, form: str, is_bare: bool) -> str:
    text = _assembly(module, is_bare)
    return cpu.assembly(text) if form == "asm" else str(cpu.parse(text))


def cpu_program(module: ModuleOp, cpu: Cpu) -> NativeProgram:
    """Compile a module at the llvm stage, in one piece."""
    with _placing_weights(module) as weights:
        code = cpu.object_code(_assembly(module))
    return _program(module, cpu, weights.result(), [code])


def cpu_program_of_loops(
    module: ModuleOp,
    cpu: Cpu,
    timed: bool,
    cache: ObjectStore | None,
    step: Callable[[str], AbstractContextManager[object]],
) -> NativeProgram:
    """Compile a module that is ready for `loop-to-llvm`, kernel by kernel, with no llvm stage.

    `step` surrounds each of the two steps, given its name. Workers compile during both.
    """
    dots = SelectDotsPass().for_machine(cpu.machine)
    with CodeQueue() as queue, ExitStack() as background:
        with step(LoopToLlvmPass.name):
            conversion = Conversion(module, timed)
            weights = background.enter_context(_placing_weights(module))
            known = cache.load(conversion.kernels) if cache else {}
            missing = [key for key in conversion.kernels if key not in known]
            for key in missing:
                kernel = freeze_loop_inputs(dots.select(conversion.kernel_alone(key)))
                queue.submit(cpu.generator, assembly_of(kernel))
            program = assembly_of(conversion.program_alone())
            entry = hashlib.sha256(program.encode()).hexdigest()
            known |= cache.load([entry]) if cache else {}
            if entry not in known:  # It only makes calls, so LLVM's quickest code serves.
                queue.submit(cpu.generator._replace(level=0), program)
                missing.append(entry)
        with step("code generation"):
            made = dict(zip(missing, queue.results(), strict=True))
            if cache:
                cache.store(made)
            objects = [known.get(key) or made[key] for key in (entry, *conversion.kernels)]
            return _program(module, cpu, weights.result(), objects)


@contextmanager
def _placing_weights(module: ModuleOp) -> Iterator[Future[Weights]]:
    with ThreadPoolExecutor(1) as background:  # Copying releases the GIL.
        yield background.submit(Weights.place, take_weights(module))


def _program(module: ModuleOp, cpu: Cpu, weights: Weights, objects: list[bytes]) -> NativeProgram:
    pool = pool_code(cpu.triple)
    return NativeProgram(stored_manifest(module), weights, tuple(objects), pool, cpu.threads)


def _assembly(module: ModuleOp, is_bare: bool = False) -> str:
    """A board has few registers and small kernels, so there LLVM may regroup all addresses."""
    from nnopt.lowering.llvm.from_dialect import definitions_of  # It loads the llvm dialect.

    definitions = definitions_of(module.ops)
    return assembly_of(definitions if is_bare else freeze_loop_inputs(definitions))
