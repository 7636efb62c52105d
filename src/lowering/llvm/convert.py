"""The conversion of kernels and of the program to LLVM functions, as `nnopt.abi` lays them down."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context as DialectContext
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.kernel_stream import kernels_of
from nnopt.lowering.llvm.code import Definition, Function
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.program import LibraryPlaces, ProgramEmitter
from nnopt.lowering.llvm.tasks import kernel_functions
from nnopt.lowering.llvm.transfers import default_hooks
from nnopt.lowering.manifest import record_manifest
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass
from nnopt.lowering.standalone import StandaloneKernel


@dataclass(frozen=True)
class LoopToLlvmPass(StagePass):
    """Unroll, vectorise and emit the llvm dialect."""

    name = "loop-to-llvm"
    stage: ClassVar[Stage] = Stage.LOOP
    converts: ClassVar[bool] = True

    timed: bool = False
    """Whether to add an entry that measures each call of a kernel."""

    def requires(self) -> Sequence[StagePass]:
        return ApplySchedulesPass(), ExpandMathPass(), PlanMemoryPass()

    def apply(self, ctx: DialectContext, op: ModuleOp) -> None:
        conversion, linkage = Conversion(op, self.timed), Linkage()
        conversion.replace_ops(linkage.completed(conversion.functions(linkage)))


class Conversion:
    """Converts a module whose memory is planned, as a whole or in parts that compile apart.

    The code of a library shows its results to `abi.OBSERVE`.
    """

    def __init__(
        self,
        module: ModuleOp,
        timed: bool = False,
        library: LibraryPlaces | None = None,
        ready: Mapping[str, StandaloneKernel] | None = None,
    ) -> None:
        """`ready` has, by name, the kernels that stand alone already."""
        self._module, self._library, ready = module, library, ready or {}
        self._manifest = record_manifest(module, timed)
        named = ((op.sym_name.data, op) for op in kernels_of(module))
        self._by_name = {name: ready.get(name) or StandaloneKernel.of(op) for name, op in named}
        self.kernels: dict[str, StandaloneKernel] = {}
        """The first kernel with each key."""
        for kernel in self._by_name.values():
            self.kernels.setdefault(kernel.key, kernel)

    def functions(self, linkage: Linkage) -> list[Function]:
        """Emit the whole module. The prefix keeps a kernel `exp` apart from the C library's."""
        names = {key: f"kernel.{x.op.sym_name.data}" for key, x in self.kernels.items()}
        return [
            *(
                function
                for key, kernel in self.kernels.items()
                for function in kernel_functions(kernel, names[key], linkage, exported=False)
            ),
            *self._program(linkage, names),
            *_hooks(self.kernels.values(), linkage),
        ]

    def replace_ops(self, definitions: Sequence[Definition]) -> None:
        """Put the module at the llvm stage."""
        from nnopt.lowering.llvm.to_dialect import ops_of  # Object code is made without it.

        for op in list(self._module.ops):
            if isinstance(op, loop.KernelOp | loop.ProgramOp):
                Rewriter.erase_op(op)
        self._module.body.block.add_ops(ops_of(definitions))

    def program_alone(self) -> list[Definition]:
        linkage, names = Linkage(), {key: _exported_name(key) for key in self.kernels}
        return linkage.completed(self._program(linkage, names))

    def _program(self, linkage: Linkage, names: dict[str, str]) -> list[Function]:
        program = loop.ProgramOp.within(self._module)
        return ProgramEmitter(
            program, linkage, self._manifest, self._by_name, names, self._library
        ).emit()


def kernel_alone(kernel: StandaloneKernel) -> list[Definition]:
    """Emit code that follows from the key alone, and so can serve any model."""
    linkage = Linkage()
    functions = kernel_functions(kernel, _exported_name(kernel.key), linkage, exported=True)
    return linkage.completed([*functions, *_hooks([kernel], linkage)])


def _exported_name(key: str) -> str:
    return f"kernel.{key[:32]}"


def _hooks(kernels: Iterable[StandaloneKernel], linkage: Linkage) -> list[Function]:
    return default_hooks(linkage.size_type) if any(x.op.is_tiled for x in kernels) else []
