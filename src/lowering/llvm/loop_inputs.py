"""Hiding from LLVM how the addresses that enter an innermost loop were computed.

Loop strength reduction takes apart every expression that feeds an address in such a loop, and tries
each way of regrouping its terms. That is a third of code generation, and finds nothing, since the
emitter has hoisted those terms already. It cannot see through a `freeze`, which costs no
instruction, so it is left with the part that pays: stepping the pointers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnopt.lowering.llvm.code import Block, Definition, Function, Value

NEAR_BYTES = 2048
"""A load or store on every board can add an offset below this."""

_STEPS = frozenset(("getelementptr", "add", "sub", "mul"))
_READERS = _STEPS | {"icmp", "load", "store", "call_intrinsic"}
_TRANSPARENT = _STEPS | {"udiv", "urem", "select", "call_intrinsic"}


def freeze_loop_inputs(definitions: Sequence[Definition]) -> Sequence[Definition]:
    """Rewrites the functions in place, just before they are printed for a CPU's code generator."""
    for function in definitions:
        if isinstance(function, Function):
            inputs = {x for blocks in _innermost_loops(function) for x in _inputs_of(blocks)}
            for block in function.blocks if inputs else ():
                if not inputs.isdisjoint(block.instructions):
                    block.instructions = [*_frozen(block.instructions, inputs)]
    return definitions


def freeze_far_pointers(definitions: Sequence[Definition]) -> Sequence[Definition]:
    """On a board, hides only where a kernel's buffers lie in its scratch memory.

    LLVM would add that distance to each access's own offset, which then fits no instruction.
    """
    for block in (b for x in definitions if isinstance(x, Function) for b in x.blocks):
        block.instructions = [*_frozen(block.instructions, {*filter(_is_far, block.instructions)})]
    return definitions


def _is_far(value: Value) -> bool:
    """Matches a large constant offset from a thread's share of a pointer that was loaded."""
    if value.opcode != "getelementptr" or (base := value.operands[0]).opcode != "getelementptr":
        return False
    offset = value.operands[-1]
    is_number = offset.opcode == "constant" and offset.type.lanes is None
    return base.operands[0].opcode == "load" and is_number and offset.detail >= NEAR_BYTES


def _innermost_loops(function: Function) -> Iterator[list[Block]]:
    """The emitter lists a loop's blocks together, from its header to the one that jumps back."""
    numbers: dict[Block, int] = {}
    last_latch = -1
    for number, block in enumerate(function.blocks):
        numbers[block] = number
        assert block.terminator is not None
        for edge in block.terminator.detail or ():
            if (header := numbers.get(edge.target)) is not None:
                if header > last_latch:
                    yield function.blocks[header : number + 1]
                last_latch = number


def _inputs_of(blocks: Sequence[Block]) -> Iterator[Value]:
    inside = {x for block in blocks for x in block.instructions}
    for value in {x for op in inside if op.opcode in _READERS for x in op.operands} - inside:
        while value.opcode in ("getelementptr", "add") and value.operands[-1].opcode == "constant":
            value = value.operands[0]  # A constant offset is free in an addressing mode.
        kind = value.type
        if value.opcode in _TRANSPARENT and (kind.is_integer or kind.space is not None):
            yield value


def _frozen(instructions: Sequence[Value], inputs: set[Value]) -> Iterator[Value]:
    """Each input turns into the `freeze` of a copy of itself, so that its uses need no change."""
    for value in instructions:
        if value in inputs:
            yield (copy := Value(value.opcode, value.type, value.operands, value.detail))
            value.opcode, value.operands, value.detail = "freeze", (copy,), None
        yield value
