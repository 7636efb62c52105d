"""The conversion of kernels to `gpu.func`s, and of their calls to launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriteWalker
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import loop
from nnopt.dialects.stages import StagePass
from nnopt.errors import UnsupportedError, UsageError
from nnopt.lowering.analysis.softmax_kernels import SoftmaxKernels
from nnopt.lowering.gpu.functions import Functions
from nnopt.lowering.gpu.joining import join_launches
from nnopt.lowering.gpu.launches import cut_into_parts, pass_scratch
from nnopt.lowering.gpu.threads import ThreadProgram
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.manifest import record_manifest
from nnopt.lowering.math.expand_math import ExpandMath
from nnopt.lowering.math.functions import USING_FLOAT64
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass, calls_by_kernel
from nnopt.lowering.schedules.gpu.fallback import bind_threads


class _GpuPass(MachinePass):
    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        """A module for a CPU is left as it is."""


@dataclass(frozen=True)
class BindThreadsPass(_GpuPass):
    """On a GPU, give a thread to each outer iteration of the kernels that have no threads yet."""

    name = "bind-threads"

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        bind_threads(module, machine)


@dataclass(frozen=True)
class ExpandGpuMathPass(_GpuPass):
    """On a GPU, do as expand-math does, but keep the f16 casts that the hardware has."""

    name = "expand-gpu-math"

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        expansion = ExpandMathForGpu(SoftmaxKernels.of(module), keeps_half_casts=True)
        PatternRewriteWalker(expansion, apply_recursively=False).rewrite_module(module)


@dataclass(frozen=True)
class PassScratchPass(_GpuPass):
    """On a GPU, make arguments of the buffers that must outlive one of a kernel's launches."""

    name = "pass-scratch"

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        calls = calls_by_kernel(module)
        for kernel in module.ops:
            if isinstance(kernel, loop.KernelOp):
                pass_scratch(kernel, calls[kernel.sym_name.data])


@dataclass(frozen=True)
class LoopToGpuPass(MachinePass):
    """Make each outermost loop a launch, write out one thread's code, and join small launches."""

    name = "loop-to-gpu"
    converts: ClassVar[bool] = True

    def requires(self) -> Sequence[StagePass]:
        threads = ApplySchedulesPass(), BindThreadsPass()
        return *threads, ExpandGpuMathPass(), PassScratchPass(), PlanMemoryPass(slots=True)

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        raise UsageError(
            "the module was scheduled for a CPU; lower it to loops again with a GPU as the target"
        )

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        main = loop.ProgramOp.within(module)
        numbers = {call: n for n, call in enumerate(main.calls)}
        concats = {n for call, n in numbers.items() if _is_concat(call)}
        record_manifest(module)
        calls, functions = calls_by_kernel(module), Functions()
        for kernel in [op for op in module.ops if isinstance(op, loop.KernelOp)]:
            name, parts = kernel.sym_name.data, cut_into_parts(kernel)
            for number, part in enumerate(parts):
                try:
                    program = ThreadProgram(part.body, machine)
                except UnsupportedError as error:
                    raise UnsupportedError(f"kernel {name}: {error}") from None
                stem = name if len(parts) == 1 else f"{name}_{number}"
                entry = functions.add(stem, part.body, (program.block, program.thread))
                for call in calls[name]:
                    buffers = [call.args[position] for position in part.buffers]
                    launch = entry.launch(buffers, program.blocks, numbers[call])
                    Rewriter.insert_op(launch, InsertPoint.before(call))
            for op in (*calls[name], kernel):
                Rewriter.erase_op(op)
        join_launches(main, functions, concats)
        module.body.block.insert_op_before(functions.as_module(), main)


def _is_concat(call: loop.CallOp) -> bool:
    return [op.get("op") for op in call.ops.value][-1:] == ["concat"]


class ExpandMathForGpu(ExpandMath):
    def expands(self, op: loop.ComputeOp) -> bool:
        """An OpenCL device may lack float64. PTX calls those formulas as functions."""
        return op.function.data not in USING_FLOAT64
