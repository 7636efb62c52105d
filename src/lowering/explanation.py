"""The part of the manifest that only the reports read: buffers, schedules and source nodes.

It is JSON. A size that holds symbols is written as the text of its index expression.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.printer import Printer

from nnopt.dialects import index, loop
from nnopt.dialects.debug_info.history import history_of
from nnopt.dialects.nn.typical_sizes import typical_sizes
from nnopt.dialects.records import RecordAttr
from nnopt.lowering.analysis.slowdowns import slowdowns
from nnopt.lowering.flop_attribution import plain_type
from nnopt.lowering.machine_pass import MACHINE_ATTRIBUTE
from nnopt.lowering.memory_plan import TIGHT_ALIGNMENT, allocations, budget_of, planned_size
from nnopt.lowering.scratchpad.budget import l1_bytes, used_memory

QUANTIZATION_ATTRIBUTE = "nn.quantization"


def explain(module: ModuleOp, listings: bool) -> str:
    """Printing the kernels takes time, so their `listings` are kept only on request."""
    program, history = loop.ProgramOp.within(module), history_of(module)
    buffers = _buffers(program)
    numbers = {buffer: number for number, buffer in enumerate(buffers)}
    calls: list[dict[str, Any]] = []
    for op in _steps(program.body.block):
        used = [numbers[loop.underlying(x)] for x in op.operands]
        _keep_alive(op, buffers, len(calls))
        if isinstance(op, loop.CallOp):
            shapes = [loop.buffer_type(x).shape for x in op.args]
            calls.append({"buffers": used, "shapes": shapes, **_surroundings(op)})
    kernels = [op for op in module.ops if isinstance(op, loop.KernelOp)]
    machine = getattr(module.attributes.get(MACHINE_ATTRIBUTE), "data", None)
    with index.using_hints(typical_sizes(module)):
        described = {x.sym_name.data: _kernel(x, machine, listings) for x in kernels}
    explanation: dict[str, Any] = {
        "nodes": [vars(node) for node in history.nodes],
        "outputs": history.outputs,
        "removed_by": history.removed_by,
        **history.lowered,
        "kernels": described,
        "calls": calls,
        "buffers": list(buffers.values()),
        "arena": planned_size(allocations(program)),
    }
    if (budget := budget_of(module)) is not None:
        taken = used_memory(module)
        explanation["arena"] = planned_size(allocations(program), TIGHT_ALIGNMENT)
        explanation["memory"] = {"l1_bytes": taken.l1, "l1_budget": budget.l1}
        explanation["memory"] |= {"l2_bytes": taken.l2, "l2_budget": budget.l2}
    if isinstance(report := module.attributes.get(QUANTIZATION_ATTRIBUTE), RecordAttr):
        explanation["quantization"] = report.value
    return json.dumps(explanation, default=str, separators=(",", ":"))


def _kernel(kernel: loop.KernelOp, machine: object, listing: bool) -> dict[str, Any]:
    steps = kernel.scheduled.data if kernel.scheduled else ()
    # A GPU's arrays are in registers and shared memory, so its threads need none of the arena.
    scratch = 0 if isinstance(machine, loop.GpuMachine) else planned_size(allocations(kernel))
    plain: dict[str, Any] = {"schedule": steps, "scratch": scratch}
    if isinstance(machine, loop.Machine) and (causes := slowdowns(kernel, machine)):
        plain["slow"] = causes
    if kernel.is_tiled:
        plain["tiles"] = _tiles(kernel)
    if not listing:
        return plain
    text = io.StringIO()
    Printer(text).print_op(kernel)
    return plain | {"listing": text.getvalue()}


def _tiles(kernel: loop.KernelOp) -> dict[str, Any]:
    loops = (x for x in kernel.loops() if any(isinstance(op, loop.WaitOp) for op in x.walk()))
    counts = {axis.name: axis.extent for nest in loops for axis in nest.axes.data}
    return {"loops": counts, "l1_bytes": l1_bytes(kernel)}


def _buffers(program: loop.ProgramOp) -> dict[SSAValue, dict[str, Any]]:
    named = [(name, "input") for name in program.inputs.value]
    named += [(name, "output") for name in program.outputs.value]
    buffers: dict[SSAValue, dict[str, Any]] = {
        arg: {"kind": kind, "name": name}
        for arg, (name, kind) in zip(program.args, named, strict=True)
    }
    for op in program.walk():
        if isinstance(op, loop.ConstantOp):
            buffers[op.result] = {"kind": "weight", "name": op.value.data.name}
        elif isinstance(op, loop.AllocOp):
            buffers[op.result] = {"kind": "activation", "offset": op.offset and op.offset.data}
    return {
        buffer: plain | plain_type(loop.buffer_type(buffer)) for buffer, plain in buffers.items()
    }


def _steps(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        if not isinstance(op, loop.AliasOp):
            yield op
        for region in op.regions:
            yield from _steps(region.block)


def _keep_alive(op: Operation, buffers: dict[SSAValue, dict[str, Any]], call: int) -> None:
    """Stretch lifetimes, counted in calls, over an op. What a loop uses lives through all of it."""
    inside = list(op.walk()) if op.regions else [op]
    last = call + max(sum(isinstance(x, loop.CallOp) for x in inside) - 1, 0)
    for buffer in {loop.underlying(x) for inner in inside for x in inner.operands}:
        owner = buffer.owner
        if isinstance(owner, loop.AllocOp) and not op.is_ancestor(owner):
            plain = buffers[buffer]
            plain.setdefault("first", call)
            plain["last"] = max(plain.get("last", 0), last)


def _surroundings(call: loop.CallOp) -> dict[str, Any]:
    """Names the loops and branches around a call, outermost first, and counts its bands."""
    around, counts, op = [], [], call.parent_op()
    while op is not None and not isinstance(op, loop.ProgramOp):
        if isinstance(op, loop.RepeatOp) and loop.is_band_number(op.body.block.first_op):
            around.append("bands")
            counts.append(op.count.data)
        else:
            around.append(op.name.removeprefix("loop."))
        op = op.parent_op()
    return {"within": around[::-1]} | ({"bands": index.product(counts)} if counts else {})
