"""Finding the kernels that compute a softmax, and those whose softmax only weights a product."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop

_SOFTMAXES = ("softmax", "log_softmax")


@dataclass(frozen=True)
class SoftmaxKernels:
    """Kernels are listed by name. One that also stands for an `nn.exp` is not listed."""

    every: frozenset[str]
    attention: frozenset[str]

    @staticmethod
    def of(module: ModuleOp) -> SoftmaxKernels:
        programs = (op for op in module.ops if isinstance(op, loop.ProgramOp))
        calls = [call for program in programs for call in program.calls]

        def kernels_where(holds: Callable[[loop.CallOp], bool]) -> frozenset[str]:
            """Equal layers share a kernel, so every call of it must qualify."""
            others = {call.callee.data for call in calls if not holds(call)}
            return frozenset(call.callee.data for call in calls) - others

        every = kernels_where(_is_softmax)
        return SoftmaxKernels(every, every & kernels_where(_is_attention))


def _is_softmax(call: loop.CallOp) -> bool:
    names = {op.get("op") for op in call.ops.value}
    return not names.isdisjoint(_SOFTMAXES) and "exp" not in names


def _is_attention(call: loop.CallOp) -> bool:
    return all(op.get("attention") for op in call.ops.value if op.get("op") in _SOFTMAXES)
