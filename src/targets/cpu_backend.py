"""The code generator for object code that runs in this process."""

from __future__ import annotations

import gc
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Protocol

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.dialects.operation import walk
from nnopt.lowering.kernel_stream import kernels_of
from nnopt.lowering.llvm.assembly import assembly_of
from nnopt.lowering.llvm.convert import Conversion, LoopToLlvmPass, kernel_alone
from nnopt.lowering.llvm.induction import simplify_induction
from nnopt.lowering.llvm.loop_inputs import freeze_far_pointers, freeze_loop_inputs
from nnopt.lowering.llvm.select_dots import SelectDotsPass
from nnopt.lowering.manifest import stored_manifest, take_weights
from nnopt.lowering.standalone import StandaloneKernel
from nnopt.runtime.cpu.native import NativeProgram
from nnopt.runtime.cpu.pool import pool_code
from nnopt.runtime.memory import Weights
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_backend import CodeGenerator
from nnopt.targets.workers import CodeQueue, compile_processes

BYTES_PER_KERNEL = 8 << 10
"""A modest guess at a kernel's assembly, by which a worker starts before there is much to do."""

FEW_KERNELS = 12
"""Each kernel leaves half a megabyte of drafts and code in cycles, while the collector is paused.
After this many, the young objects are collected, so that later kernels reuse their memory."""

MANY_OPS = 64
"""A graph with more ops than this is all but sure to keep a worker busy."""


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
    pool = pool_code(cpu.triple)
    return NativeProgram(stored_manifest(module), weights(), (code,), pool, cpu.threads)


class KernelCompiler:
    """Compiles a module that is ready for `loop-to-llvm`, kernel by kernel, with no llvm stage."""

    def __init__(self, cpu: Cpu, queue: CodeQueue, cache: ObjectStore | None = None) -> None:
        self._cpu, self._queue, self._cache = cpu, queue, cache
        self._dots = SelectDotsPass().for_machine(cpu.machine)
        self._kernels: dict[str, StandaloneKernel] = {}
        self._known: dict[str, bytes] = {}
        self._submitted: dict[str, None] = {}

    def add(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> None:
        """Start on some kernels, while the passes may still be at work on the others."""
        self._queue.expect(BYTES_PER_KERNEL * len(kernels_of(module)))
        for number, op in enumerate(kernels):
            kernel = self._kernels[op.sym_name.data] = StandaloneKernel.of(op)
            self._compile_kernel(kernel)
            if number >= FEW_KERNELS:
                gc.collect(0)

    def program(
        self, module: ModuleOp, timed: bool, step: Callable[[str], AbstractContextManager[object]]
    ) -> NativeProgram:
        """`step` surrounds each of the two steps, given its name. Workers compile during both."""
        with ExitStack() as background:
            with step(LoopToLlvmPass.name):
                conversion = Conversion(module, timed, ready=self._kernels)
                weights = background.enter_context(_placing_weights(module))
                for kernel in conversion.kernels.values():
                    self._compile_kernel(kernel)
                program = assembly_of(conversion.program_alone())
                if self._is_new(entry := hashlib.sha256(program.encode()).hexdigest()):
                    # It only makes calls, so LLVM's quickest code serves.
                    self._submit(entry, self._cpu.generator._replace(level=0), program)
            with step("code generation"):
                manifest, pool = stored_manifest(module), pool_code(self._cpu.triple)
                made = dict(zip(self._submitted, self._queue.results(), strict=True))
                if self._cache:
                    self._cache.store(made)
                objects = map((self._known | made).__getitem__, (entry, *conversion.kernels))
                return NativeProgram(manifest, weights(), tuple(objects), pool, self._cpu.threads)

    def _compile_kernel(self, kernel: StandaloneKernel) -> None:
        if self._is_new(kernel.key):
            code = freeze_loop_inputs(self._dots.select(kernel_alone(kernel)))
            self._submit(kernel.key, self._cpu.generator, assembly_of(code))

    def _is_new(self, key: str) -> bool:
        if key in self._submitted or key in self._known:
            return False
        self._known |= self._cache.load([key]) if self._cache else {}
        return key not in self._known

    def _submit(self, key: str, generator: CodeGenerator, text: str) -> None:
        self._queue.submit(generator, text)
        self._submitted[key] = None


@contextmanager
def kernel_compiler(
    module: ModuleOp, cpu: Cpu, cache: ObjectStore | None = None
) -> Iterator[KernelCompiler]:
    """The module may still be a graph. If that is large, a worker starts up during the passes."""
    with CodeQueue() as queue:
        if next(itertools.islice(walk(module), MANY_OPS, None), None) is not None:
            queue.prepare()
        yield KernelCompiler(cpu, queue, cache)


@contextmanager
def _placing_weights(module: ModuleOp) -> Iterator[Callable[[], Weights]]:
    """Yield a function that waits for the weights, to be called once."""
    place = partial(Weights.place, take_weights(module), compile_processes())
    with ThreadPoolExecutor(1) as background:  # Copying releases the GIL.
        try:
            wait: Callable[[], Weights] = background.submit(place).result
        except RuntimeError:  # There is no thread to be had, or the main one has ended.
            wait = place
        yield wait


def _assembly(module: ModuleOp, is_bare: bool = False) -> str:
    """A board has few registers and small kernels, so there LLVM may regroup most addresses."""
    from nnopt.lowering.llvm.from_dialect import definitions_of  # It loads the llvm dialect.

    definitions = definitions_of(module.ops)
    if is_bare:
        return assembly_of(freeze_far_pointers(simplify_induction(definitions)))
    return assembly_of(freeze_loop_inputs(definitions))
