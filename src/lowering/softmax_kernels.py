"""Finding the kernels that compute a softmax, and those whose softmax only weights a product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import loop


@dataclass(frozen=True)
class SoftmaxKernels:
    """Kernels are listed by name. One that also stands for an `nn.exp` is not listed."""

    every: frozenset[str]
    attention: frozenset[str]

    @staticmethod
    def of(module: ModuleOp) -> SoftmaxKernels:
        steps = [x for op in module.ops if isinstance(op, loop.ProgramOp) for x in op.walk()]
        calls = [op for op in steps if isinstance(op, loop.CallOp)]
        users: dict[SSAValue, list[Operation]] = defaultdict(list)
        for step in steps:
            for buffer in () if isinstance(step, loop.ViewOp) else step.operands:
                users[loop.underlying(buffer)].append(step)

        def is_softmax(call: loop.CallOp) -> bool:
            return "softmax" in _op_names(call) and "exp" not in _op_names(call)

        def is_attention(call: loop.CallOp) -> bool:
            names, result = _op_names(call), loop.underlying(call.args[-1])
            if "matmul" in names[names.index("softmax") :]:
                return True
            is_private = isinstance(result.owner, loop.AllocOp)
            readers = (user for user in users[result] if user is not call)
            return is_private and all("matmul" in _op_names(reader) for reader in readers)

        # Equal layers share a kernel, so every call of it must qualify.
        others = {call.callee.data for call in calls if not is_softmax(call)}
        softmaxes = [call for call in calls if call.callee.data not in others]
        every = frozenset(call.callee.data for call in softmaxes)
        return SoftmaxKernels(
            every, every - {x.callee.data for x in softmaxes if not is_attention(x)}
        )


def _op_names(step: Operation) -> list[str]:
    return [op.get("op") for op in step.ops.value] if isinstance(step, loop.CallOp) else []
