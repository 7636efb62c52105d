"""Giving chosen kernels a schedule of the user's own, which the rules then leave alone."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from nnopt.abi import KernelCall
from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UsageError
from nnopt.lowering.kernel_names import unique_name


class ScheduleOverride(StagePass):
    """Belongs before `schedule`. A call that shares its kernel with other layers gets a copy."""

    stage: ClassVar[Stage] = Stage.LOOP

    @abstractmethod
    def choose(self, call: KernelCall, kernel: loop.KernelOp) -> str | None:
        """Primitives with commas between, or None to leave the call to the rules."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _override(self.name, op, self.choose)


def _override(
    pass_name: str, op: ModuleOp, choose: Callable[[KernelCall, loop.KernelOp], str | None]
) -> None:
    kernels = {x.sym_name.data: x for x in op.ops if isinstance(x, loop.KernelOp)}
    chosen: dict[str, dict[str | None, list[loop.CallOp]]] = {}
    for call in loop.ProgramOp.within(op).calls:
        name = call.callee.data
        steps = choose(KernelCall(name, tuple(call.ops.value)), kernels[name])
        chosen.setdefault(name, {}).setdefault(steps, []).append(call)
    for name, groups in chosen.items():
        is_taken = groups.pop(None, None) is not None
        for text, calls in groups.items():
            kernel = kernels[name]
            if kernel.scheduled is not None:
                raise UsageError(f"@{name} is scheduled already; put '{pass_name}' earlier")
            if is_taken:
                kernel = kernel.clone()
                kernel.sym_name = StringAttr(unique_name(name, kernels))
                op.body.block.insert_op_after(kernel, kernels[name])
                kernels[kernel.sym_name.data] = kernel
            kernel.schedule, is_taken = _parse_schedule(text or ""), True
            for call in calls:
                call.callee = kernel.sym_name


@dataclass(frozen=True)
class SetSchedulePass(StagePass):
    """Give the kernel that computes this source node, or that has this name, these steps."""

    name = "set-schedule"
    stage: ClassVar[Stage] = Stage.LOOP
    kernel: str = ""
    steps: str = ""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.kernel or self.steps:
            calls = loop.ProgramOp.within(op).calls
            meant = _select(
                self.kernel, [KernelCall(x.callee.data, tuple(x.ops.value)) for x in calls]
            )
            _override(self.name, op, lambda call, _: self.steps if call in meant else None)


def _select(name: str, calls: Sequence[KernelCall]) -> list[KernelCall]:
    """Returns the calls of one kernel. A node's name comes first, and `@name` means a kernel."""
    of_node = [call for call in calls if name in call.sources]
    if not of_node:
        if named := [call for call in calls if call.name == name.removeprefix("@")]:
            return named
        raise UsageError(
            f"no kernel is called '{name}' or computes a node of that name; "
            "`nnopt inspect` lists them"
        )
    usual = [call for call in of_node if not any(op.get("fallback") for op in call.ops)] or of_node
    meant = [call for call in usual if _has_main_op(call, name)] or usual
    if len({call.name for call in meant}) > 1:
        choices = ", ".join(dict.fromkeys(f"@{call.name}" for call in of_node))
        raise UsageError(f"node '{name}' is computed by several kernels; name one of {choices}")
    return meant


def _has_main_op(call: KernelCall, node: str) -> bool:
    """A layer's other kernels pad, check or transform the operands of such an op."""
    kinds = {op.get("op") for op in call.ops if node in op["sources"] and not op.get("replaced")}
    return not kinds.isdisjoint(("conv", "matmul", "packed_matmul", "max_pool", "average_pool"))


def _parse_schedule(text: str) -> loop.ScheduleAttr:
    try:
        parser = Parser(Context(), text if text.lstrip().startswith("[") else f"[{text}]")
        steps = loop.ScheduleAttr.parse_value(parser)
        parser._parse_token(MLIRTokenKind.EOF, "unexpected text")
    except ParseError as error:
        raise UsageError(
            f"cannot read the schedule '{text}'; "
            "write it as in 'split(c, 16, panel, lane), vectorize(lane, 8)'"
        ) from error
    return loop.ScheduleAttr(steps)
