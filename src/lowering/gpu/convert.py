"""The conversion of kernels to `gpu.func`s, and of their calls to launches."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Region
from xdsl.pattern_rewriter import PatternRewriteWalker
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import gpux, index, loop
from nnopt.dialects.parameters import Int
from nnopt.dialects.stages import StagePass
from nnopt.errors import UnsupportedError, UsageError
from nnopt.lowering.analysis.softmax_kernels import SoftmaxKernels
from nnopt.lowering.gpu.launches import cut_into_parts, pass_scratch
from nnopt.lowering.gpu.threads import ThreadProgram
from nnopt.lowering.llvm.indices import index_type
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
    """Make each outermost loop a launch, and write out one thread's code with its barriers."""

    name = "loop-to-gpu"
    converts: ClassVar[bool] = True

    def requires(self) -> Sequence[StagePass]:
        threads = ApplySchedulesPass(), BindThreadsPass()
        return *threads, ExpandGpuMathPass(), PassScratchPass(), PlanMemoryPass()

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        raise UsageError(
            "the module was scheduled for a CPU; lower it to loops again with a GPU as the target"
        )

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        numbers = {call: n for n, call in enumerate(loop.ProgramOp.within(module).calls)}
        record_manifest(module)
        calls, functions = calls_by_kernel(module), dict[str, gpu.FuncOp]()
        for kernel in [op for op in module.ops if isinstance(op, loop.KernelOp)]:
            name, parts = kernel.sym_name.data, cut_into_parts(kernel)
            for number, part in enumerate(parts):
                try:
                    program = ThreadProgram(part.body, machine)
                except UnsupportedError as error:
                    raise UnsupportedError(f"kernel {name}: {error}") from None
                callee = _unused_name(name if len(parts) == 1 else f"{name}_{number}", functions)
                functions[callee] = _function(callee, part.body, (program.block, program.thread))
                entry = gpux.KernelEntry(functions[callee])
                for call in calls[name]:
                    buffers = [call.args[position] for position in part.buffers]
                    launch = entry.launch(buffers, program.blocks, numbers[call])
                    Rewriter.insert_op(launch, InsertPoint.before(call))
            for op in (*calls[name], kernel):
                Rewriter.erase_op(op)
        kernels = gpu.ModuleOp.create(
            properties={"sym_name": StringAttr("kernels")},
            regions=[Region(Block(functions.values()))],
        )
        module.body.block.insert_op_before(kernels, loop.ProgramOp.within(module))


class ExpandMathForGpu(ExpandMath):
    def expands(self, op: loop.ComputeOp) -> bool:
        """An OpenCL device may lack float64. PTX calls those formulas as functions."""
        return op.function.data not in USING_FLOAT64


def _unused_name(stem: str, taken: Container[str]) -> str:
    """The name ends in a number, as no keyword or function of OpenCL C or of PTX does."""
    stem = re.sub(r"^(?![a-z])", "k", re.sub(r"[^a-z0-9_]", "_", stem.lower()))
    return loop.unused_name(stem if re.search(r"_\d+$", stem) else f"{stem}_0", taken)


def _function(name: str, body: Block, axes: Sequence[loop.Axis]) -> gpu.FuncOp:
    """`body` is one thread's code, in terms of the block's axis and the thread's."""
    used = [x for op in body.walk() if isinstance(op, loop.IndexedOp) for x in op.indices]
    used += [size for buffer in body.args for size in loop.buffer_type(buffer).shape]
    names = sorted(index.symbols(*used, *(axis.extent for axis in axes)))
    across = gpu.DimensionAttr(gpu.DimensionEnum.X)
    ids = gpu.BlockIdOp(across), gpu.ThreadIdOp(across)
    inside = Region(Block([body.detach_op(op) for op in list(body.ops)]))
    scope = gpux.IdsOp.of(axes, [x.result for x in ids], [*map(index.symbol, names)], 64, inside)
    body.add_ops([*ids, scope, gpu.ReturnOp([])])
    whole = loop.KernelOp.of(name, body)
    if not names:
        scope.bits = Int(index_type(whole, 32).bits)
    function = gpu.FuncOp(name, (body.arg_types, ()), Region(whole.body.detach_block(0)))
    function.attributes[gpux.KERNEL_ATTRIBUTE] = UnitAttr()
    return function
