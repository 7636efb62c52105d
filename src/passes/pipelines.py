"""The pass order of every target. A model goes through these four lists, from top to bottom.

`-O` chooses among the optimization passes, and `-p` replaces them. The other lists always run, as
far as the stage that is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.gpu.convert import (
    BindThreadsPass,
    ExpandGpuMathPass,
    LoopToGpuPass,
    PassScratchPass,
)
from nnopt.lowering.gpu.to_llvm import GpuToLlvmPass
from nnopt.lowering.llvm.convert import LoopToLlvmPass
from nnopt.lowering.llvm.library import LoopToLibraryPass
from nnopt.lowering.llvm.select_dots import SelectDotsPass
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.math.integer_rounding import IntegerRoundingPass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass
from nnopt.lowering.schedules.choose import SchedulePass
from nnopt.lowering.tile_and_fuse.chain_pass import ChainPass
from nnopt.machine import GpuMachine
from nnopt.sources.sniff import Format
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.gpu.devices import Cuda, OpenCl
from nnopt.targets.target import Target
from nnopt.transforms.canonicalize import CanonicalizePass
from nnopt.transforms.dot_operands import DotOperandsPass
from nnopt.transforms.fold import FoldPass
from nnopt.transforms.fuse import FusePass
from nnopt.transforms.half_products import HalfProductsPass
from nnopt.transforms.integer.layers import IntegerLayersPass, is_quantized
from nnopt.transforms.keep_float32 import KeepFloat32Pass, computes_in_16_bits
from nnopt.transforms.layout import LayoutPass
from nnopt.transforms.raising.raise_pass import RaiseGenericsPass
from nnopt.transforms.recognize import RecognizePass
from nnopt.transforms.winograd import WinogradPass

FOR_CACHES = (WinogradPass.name, ChainPass.name)
"""These spend flash and RAM to save multiplications and cache misses, so a budget drops them."""


def import_passes(format: Format, module: ModuleOp) -> Iterator[StagePass]:
    """Finish a module that an importer has just built. These are the same for every target."""
    if format == Format.MLIR:
        yield RaiseGenericsPass()
    if computes_in_16_bits(module):
        yield KeepFloat32Pass()
    if format in (Format.ONNX, Format.PYTORCH, Format.TFLITE) and is_quantized(module):
        # An int8 TFLite model is meant to run on processors without floating point too.
        yield IntegerLayersPass(fixed_point=format == Format.TFLITE)


def optimization_passes(target: Target, level: int) -> Iterator[StagePass]:
    is_gpu = isinstance(target.machine, GpuMachine)
    is_board = isinstance(target, LibraryTarget) and target.is_bare

    if level >= 1:
        yield FoldPass()
        yield CanonicalizePass()
        yield RecognizePass()
    if level >= 2:
        yield LayoutPass()
        if level >= 3 and not is_gpu and not is_board:
            yield WinogradPass()
        yield HalfProductsPass() if is_gpu else DotOperandsPass()
    if level >= 1:
        yield FusePass()

    # The passes from here on work on loops, so `nn-to-loop` runs first.
    if level >= 2:
        if not is_board:
            yield ChainPass()
        if isinstance(target, LibraryTarget) and not target.has_fpu:
            yield IntegerRoundingPass()
        # Here `--memory` inserts `tile-memory`, and `--schedule` inserts `set-schedule`.
        yield SchedulePass()
        yield ApplySchedulesPass()


def lowering_passes(target: Target, timed: bool = False) -> Iterator[StagePass]:
    """Lead from `nn` to the last stage. With `timed`, the program can measure each kernel."""
    yield NnToLoopPass()
    yield ApplySchedulesPass()
    if isinstance(target.machine, GpuMachine):  # The device's events time any program.
        yield BindThreadsPass()
        yield ExpandGpuMathPass()
        yield PassScratchPass()
        yield PlanMemoryPass()
        yield LoopToGpuPass()
        if isinstance(target, Cuda):
            yield GpuToLlvmPass()
    elif isinstance(target, LibraryTarget):  # Its observer sees each layer start and end.
        yield ExpandMathPass()
        yield PlanMemoryPass(target.alignment)
        yield LoopToLibraryPass(target.pointer_bits, target.alignment, target.threads)
    else:
        yield ExpandMathPass()
        yield PlanMemoryPass()
        yield LoopToLlvmPass(timed=timed)


def codegen_passes(target: Target) -> Iterator[StagePass]:
    """Tie the last stage to one processor. No stored IR has been through these."""
    if not isinstance(target.machine, GpuMachine):
        yield SelectDotsPass().for_machine(target.machine)


def last_stage(target: Target) -> Stage:
    return Stage.GPU if isinstance(target, OpenCl) else Stage.LLVM
