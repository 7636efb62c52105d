"""The pass that spells out float32 math functions and narrow casts as plain arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import (
    PatternRewriter,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint

from nnopt.dialects import loop
from nnopt.dialects.dtypes import F32, WIDER
from nnopt.dialects.formula import Known, Scalar
from nnopt.dialects.loop.formula_writer import FormulaWriter
from nnopt.lowering.analysis.softmax_kernels import SoftmaxKernels
from nnopt.lowering.kernel_stream import StreamingPass
from nnopt.lowering.machine_pass import MACHINE_ATTRIBUTE
from nnopt.lowering.math import exponentials
from nnopt.lowering.math.functions import ALWAYS_EXPANDED, FUNCTIONS
from nnopt.lowering.math.narrow_casts import converts_half, narrow_cast


@dataclass(frozen=True)
class ExpandMathPass(StreamingPass):
    """Spell out float32 math functions, and casts of narrow types, so that they vectorise."""

    name = "expand-math"

    half_casts: bool = True
    """Whether casts of f16 may be left to the processor. It need not be the one scheduled for."""

    def for_machine(self, machine: loop.Machine | loop.GpuMachine) -> Self:
        lacks_them = isinstance(machine, loop.Machine) and not machine.converts_f16
        return replace(self, half_casts=False) if lacks_them else self

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        machine = getattr(module.attributes.get(MACHINE_ATTRIBUTE), "data", None)
        has_half_casts = isinstance(machine, loop.Machine) and machine.converts_f16
        pattern = ExpandMath(SoftmaxKernels.of(module), has_half_casts and self.half_casts)
        for kernel in kernels:
            for op in [x for x in kernel.walk() if isinstance(x, loop.ComputeOp)]:
                if op.function.data in FUNCTIONS or op.function.data in ("cast", "exp"):
                    pattern.match_and_rewrite(op, PatternRewriter(op))
            yield kernel


@dataclass
class ExpandMath(RewritePattern):
    softmaxes: SoftmaxKernels
    keeps_half_casts: bool

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: loop.ComputeOp, rewriter: PatternRewriter, /) -> None:
        if self.keeps_half_casts and converts_half(op):
            return
        source, target = loop.dtype_of(op.args[0]), loop.dtype_of(op.result)
        if op.function.data == "cast" and (source in WIDER or target in WIDER):
            value = narrow_cast(Known(source, op.args[0]), target)
        elif op.function.data == "exp" and target == F32:
            value = self._choose_exp(op)(Known(F32, op.args[0]))
        elif op.function.data in FUNCTIONS and target == F32 and self.expands(op):
            value = FUNCTIONS[op.function.data](*(Known(F32, arg) for arg in op.args))
        else:
            return
        block = Block()
        result = FormulaWriter(block, {}).value(value)
        rewriter.inline_block(block, InsertPoint.before(op))
        rewriter.replace(op, [], [result])

    def expands(self, op: loop.ComputeOp) -> bool:
        """For one number at a time the C library is as fast, and a board needs no more code."""
        return op.function.data in ALWAYS_EXPANDED or _has_vectors(op)

    def _choose_exp(self, op: loop.ComputeOp) -> Callable[[Scalar], Scalar]:
        """Subnormals are lost beside 1, and in attention they would slow a whole product down."""
        if all(_adds_one(use.operation) for use in op.result.uses):
            return exponentials.flushing_exp
        shifted, kernel = op.args[0].owner, _kernel_name(op)
        if not isinstance(shifted, loop.ComputeOp) or shifted.function.data != "sub":
            return exponentials.exp
        peak = shifted.args[1].owner
        is_peak = isinstance(peak, loop.ReduceOp) and peak.function.data == "fmax"
        if kernel in self.softmaxes.attention:
            return exponentials.attention_weight if is_peak else exponentials.flushing_exp
        is_negative = is_peak and kernel in self.softmaxes.every
        return exponentials.exp_of_negative if is_negative else exponentials.exp


def _adds_one(op: Operation) -> bool:
    terms = op.args if isinstance(op, loop.ComputeOp) and op.function.data == "add" else ()
    return any(isinstance(x.owner, loop.LiteralOp) and x.owner.value.data == 1 for x in terms)


def _has_vectors(op: Operation) -> bool:
    loops = (x for x in loop.ancestors(op) if isinstance(x, loop.LoopOp))
    return any(axis.kind == loop.AxisKind.VECTOR for x in loops for axis in x.axes.data)


def _kernel_name(op: Operation) -> str | None:
    return next((x.sym_name.data for x in loop.ancestors(op) if isinstance(x, loop.KernelOp)), None)
