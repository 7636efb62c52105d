"""Measures a tiled program's use of L1 and L2, and reports a budget that is too small."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from nnopt import abi
from nnopt.dialects import index, loop
from nnopt.dialects.nn.state import states_of
from nnopt.errors import UnsupportedError
from nnopt.lowering.analysis.liveness import Liveness
from nnopt.lowering.memory_plan import (
    TIGHT_ALIGNMENT,
    allocations,
    library_header_bytes,
    planned_size,
)
from nnopt.machine import Memory

SLACK = TIGHT_ALIGNMENT - 1
"""The caller's L1 and arena may each start at any address."""


def used_memory(module: ModuleOp) -> Memory:
    """Measures a module whose memory is planned. L2 holds the arena, the inputs and the outputs."""
    program = loop.ProgramOp.within(module)
    arena = library_header_bytes(program, TIGHT_ALIGNMENT) + planned_size(
        allocations(program), TIGHT_ALIGNMENT
    )
    given = index.total(loop.buffer_type(arg).bytes for arg in program.args)
    if states := states_of(module):  # The state may lie anywhere, and the next one is padded.
        inputs = dict(zip(program.inputs.value, program.args, strict=False))
        size = index.total(loop.buffer_type(inputs[state.input]).bytes for state in states)
        given += abi.STATE_ALIGNMENT - 1 + -size % TIGHT_ALIGNMENT
    kernels = (op for op in module.ops if isinstance(op, loop.KernelOp))
    return Memory(
        max(map(l1_bytes, kernels), default=SLACK), index.static_size(arena + given) + SLACK
    )


def l1_bytes(kernel: loop.KernelOp) -> int:
    return index.static_size(planned_size(allocations(kernel), TIGHT_ALIGNMENT)) + SLACK


def require_fit(module: ModuleOp, budget: Memory, l1_need: tuple[int, str] | None = None) -> None:
    """`l1_need` is the smallest L1 that would do and the kernel that needs it, if that is known."""
    program, used = loop.ProgramOp.within(module), used_memory(module)
    if l1_need is None and used.l1 > budget.l1:
        kernels = (op for op in module.ops if isinstance(op, loop.KernelOp))
        l1_need = used.l1, max(kernels, key=l1_bytes, default=program).sym_name.data
    faults = []
    if l1_need is not None:
        call = next((x for x in program.calls if x.callee.data == l1_need[1]), None)
        faults.append(f"{_layer(call)} needs {l1_need[0]} bytes of L1 even in its smallest tiles")
    if used.l2 > budget.l2:
        faults.append(
            f"{_layer(_fullest_call(program))} needs {used.l2} bytes of L2, "
            "counting the model's inputs and outputs"
        )
    if faults:
        enough = Memory(l1_need[0] if l1_need else budget.l1, max(used.l2, budget.l2))
        raise UnsupportedError(
            f"the model does not fit in {budget}: {', and '.join(faults)}; "
            f"the smallest budget that would do is --memory {enough}"
        )


def _fullest_call(program: loop.ProgramOp) -> loop.CallOp | None:
    """Finds the call with the most live activations. The size of its own data breaks a tie."""
    liveness = Liveness(program)
    lives = {x.result: liveness.ranges[x.result] for x in allocations(program)}

    def load(call: loop.CallOp) -> list[int]:
        alive = [buffer for buffer, life in lives.items() if liveness.numbers[call] in life]
        given = [x for x in map(loop.underlying, call.args) if x in program.args]
        return [
            sum(index.static_size(loop.buffer_type(x).bytes) for x in xs) for xs in (alive, given)
        ]

    return max(program.calls, key=load, default=None)


def _layer(call: loop.CallOp | None) -> str:
    if call is None:
        return "it"
    sources = abi.KernelCall(call.callee.data, tuple(call.ops.value)).sources
    if not sources:
        return f"layer {call.callee.data}"
    return f"layer '{sources[0]}' ({call.callee.data})"
