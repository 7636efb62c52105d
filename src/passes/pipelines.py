"""The pass order of every target. A model goes through these four lists, from top to bottom.

`-O` chooses among the optimization passes, and `-p` replaces them. The other lists always run, as
far as the stage that is asked for. A pass that only some models or targets need is imported where
it is listed, since importing them all would take longer than compiling a small model.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn
from nnopt.dialects.operation import walk
from nnopt.dialects.stages import Stage, StagePass
from nnopt.lowering.elide_concats import ElideConcatsPass
from nnopt.lowering.llvm.convert import LoopToLlvmPass
from nnopt.lowering.llvm.select_dots import SelectDotsPass
from nnopt.lowering.math.expand_math import ExpandMathPass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.lowering.schedules.apply import ApplySchedulesPass
from nnopt.lowering.schedules.choose import SchedulePass
from nnopt.lowering.share_packed import SharePackedPass
from nnopt.lowering.tile_and_fuse.chain_pass import ChainPass
from nnopt.machine import HIGH, GpuMachine
from nnopt.sources.sniff import Format
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.target import Target
from nnopt.transforms.canonicalize import CanonicalizePass
from nnopt.transforms.dot_operands import DotOperandsPass
from nnopt.transforms.fold import FoldPass
from nnopt.transforms.fuse import FusePass
from nnopt.transforms.keep_float32 import KeepFloat32Pass, computes_in_16_bits
from nnopt.transforms.layout import LayoutPass
from nnopt.transforms.prune_channels import PruneChannelsPass
from nnopt.transforms.recognize import RecognizePass
from nnopt.transforms.separate_pools import SeparatePoolsPass
from nnopt.transforms.shrink_weights import ShrinkWeightsPass
from nnopt.transforms.tie_weights import TieWeightsPass
from nnopt.transforms.winograd import WinogradPass

FOR_CACHES = tuple(
    x.name for x in (SeparatePoolsPass, WinogradPass, TieWeightsPass, ChainPass, ElideConcatsPass)
)
"""These count on caches and ample memory, so a budget drops them."""


def import_passes(format: Format, module: ModuleOp) -> Iterator[StagePass]:
    """Finish a module that an importer has just built. These are the same for every target."""
    if format == Format.MLIR:
        from nnopt.transforms.raising.raise_pass import RaiseGenericsPass

        yield RaiseGenericsPass()
    if computes_in_16_bits(module):
        yield KeepFloat32Pass()
    if format in (Format.ONNX, Format.PYTORCH, Format.TFLITE) and is_quantized(module):
        from nnopt.transforms.integer.layers import IntegerLayersPass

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
        yield PruneChannelsPass()
        if level >= 3 and not is_gpu and not is_board:
            yield SeparatePoolsPass()
        yield LayoutPass()
        if target.machine.precision == HIGH and not is_gpu:
            from nnopt.transforms.int16_products import Int16ProductsPass

            yield Int16ProductsPass()
        if level >= 3 and not is_gpu and not is_board:
            yield WinogradPass()
        if is_board:
            from nnopt.transforms.integer.rescaling import FoldRequantizationPass

            yield FoldRequantizationPass()
        if is_gpu:
            from nnopt.transforms.half_products import HalfProductsPass
            from nnopt.transforms.parallel_scans import ParallelScansPass
            from nnopt.transforms.parallel_scatters import ParallelScattersPass
            from nnopt.transforms.parallel_trees import ParallelTreesPass

            yield HalfProductsPass()
            yield ParallelScattersPass()
            yield ParallelScansPass()
            yield ParallelTreesPass()  # Its scans must stay in order.
        else:
            yield DotOperandsPass()
        if not is_gpu and not is_board:
            yield ShrinkWeightsPass()
            yield TieWeightsPass()
    if level >= 1:
        yield FusePass()

    # The passes from here on work on loops, so `nn-to-loop` runs first.
    if level >= 2:
        if not is_board:
            yield ChainPass()
        if not is_gpu and not isinstance(target, LibraryTarget):  # A self-test sees whole results.
            yield ElideConcatsPass()
        if isinstance(target, LibraryTarget) and not target.has_fpu:
            from nnopt.lowering.math.integer_rounding import IntegerRoundingPass

            yield IntegerRoundingPass()
        # Here `--memory` inserts `tile-memory`, and `--schedule` inserts `set-schedule`.
        yield SchedulePass()
        yield ApplySchedulesPass()
        if is_board:
            from nnopt.lowering.merge_constants import MergeConstantsPass

            yield MergeConstantsPass()
        elif not is_gpu:
            yield SharePackedPass()


def lowering_passes(target: Target, timed: bool = False) -> Iterator[StagePass]:
    """Lead from `nn` to the last stage. With `timed`, the program can measure each kernel."""
    yield NnToLoopPass()
    yield ApplySchedulesPass()
    if isinstance(target.machine, GpuMachine):  # The device's events time any program.
        from nnopt.lowering.gpu import convert

        yield convert.BindThreadsPass()
        yield convert.ExpandGpuMathPass()
        yield convert.PassScratchPass()
        yield PlanMemoryPass(slots=True)
        yield convert.LoopToGpuPass()
        if last_stage(target) == Stage.LLVM:
            from nnopt.lowering.gpu.to_llvm import GpuToLlvmPass

            yield GpuToLlvmPass()
    elif isinstance(target, LibraryTarget):  # Its observer sees each layer start and end.
        from nnopt.lowering.llvm.library import LoopToLibraryPass

        yield ExpandMathPass()
        library = LoopToLibraryPass(target.pointer_bits, target.alignment, target.threads)
        yield library.memory_plan()
        yield library
    else:
        yield ExpandMathPass()
        yield PlanMemoryPass()
        yield LoopToLlvmPass(timed=timed)


def shortened(steps: Sequence[StagePass], timed: bool) -> list[StagePass]:
    """Leave out the work that only serves to show the IR. The machine code stays the same."""
    steps = list(steps)
    for position, pair in enumerate(pairwise(steps)):
        if pair == (SchedulePass(), ApplySchedulesPass()):
            steps[position] = SchedulePass(at_once=True)
    # The code generator converts each kernel itself, and makes no ops of the llvm dialect.
    return steps[:-1] if steps[-1:] == [LoopToLlvmPass(timed)] else steps


def codegen_passes(target: Target) -> Iterator[StagePass]:
    """Tie the last stage to one processor. No stored IR has been through these."""
    if not isinstance(target.machine, GpuMachine):
        yield SelectDotsPass().for_machine(target.machine)


def last_stage(target: Target) -> Stage:
    if not isinstance(target.machine, GpuMachine):
        return Stage.LLVM
    from nnopt.targets.gpu.devices import OpenCl

    return Stage.GPU if isinstance(target, OpenCl) else Stage.LLVM


def is_quantized(module: ModuleOp) -> bool:
    return any(isinstance(op, nn.QuantizedOp | nn.PackedMatmulOp) for op in walk(module))
