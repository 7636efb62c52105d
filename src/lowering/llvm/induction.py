"""Induction variables for cores with few registers.

LLVM's optimiser does not run, so two things are done here that its code generator will not do.

- A loop of fixed length ends on inequality. Only then may strength reduction drop its counter.
- A long loop body steps its own pointers, and ends on one of them. Strength reduction would keep
  a base for each pointer and an offset for all, and add them up again in registers that are short.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnopt.lowering.llvm.code import Block, Definition, Edge, Function, Value

LONG_BODY = 48
"""A loop of fewer instructions has registers to spare, and LLVM finds cheaper addresses for it."""


def simplify_induction(definitions: Sequence[Definition]) -> Sequence[Definition]:
    """Rewrites the functions in place, just before they are printed for a board."""
    for function in (x for x in definitions if isinstance(x, Function)):
        for counted in list(_counted_loops(function)):
            counted.test.detail = "ne"
            body = counted.header.instructions
            # Helium's loops count for free, and its loads step their pointers as LLVM has them.
            is_scalar = not any((x.type.lanes or 1) * x.type.element.bits >= 128 for x in body)
            if counted.header is counted.latch and len(body) >= LONG_BODY and is_scalar:
                _step_pointers(function, counted)
    return definitions


@dataclass(frozen=True)
class _CountedLoop:
    """A loop whose first argument counts from zero to a positive constant."""

    before: Block
    header: Block
    latch: Block
    test: Value


def _counted_loops(function: Function) -> Iterator[_CountedLoop]:
    incoming: dict[Block, list[tuple[Block, Edge]]] = defaultdict(list)
    for block in function.blocks:
        for edge in _edges(block):
            incoming[edge.target].append((block, edge))
    for header, edges in incoming.items():
        if len(edges) != 2 or not header.args:
            continue
        (before, entry), (latch, again) = edges
        assert latch.terminator is not None
        if latch.terminator.opcode != "cond_br" or _edges(latch)[0] is not again:
            continue
        (test,), following = latch.terminator.operands, again.args[0]
        if test.opcode != "icmp" or test.detail != "slt" or test.operands[0] is not following:
            continue
        counts = following.opcode == "add" and following.operands[0] is header.args[0]
        is_fixed = _number(entry.args[0]) == 0 and (_number(test.operands[1]) or 0) > 0
        if counts and _number(following.operands[1]) == 1 and is_fixed:
            yield _CountedLoop(before, header, latch, test)


def _edges(block: Block) -> Sequence[Edge]:
    return (block.terminator and block.terminator.detail) or ()


def _step_pointers(function: Function, counted: _CountedLoop) -> None:
    """Replaces the counter with pointers, if all that it does is to move them."""
    body, before, counter = counted.header, counted.before, counted.header.args[0]
    assert before.terminator is not None and body.terminator is not None
    inside = {*body.args, *body.instructions}
    strides = {
        x: stride
        for x in body.instructions
        if x.opcode == "getelementptr" and len(x.operands) == 2 and x.operands[0] not in inside
        if (stride := _stride(x.operands[1], counter))
    }
    dropped = {counter, counted.test, counted.test.operands[0], *(x.operands[1] for x in strides)}
    ends = [x.terminator for x in function.blocks if x.terminator and x is not body]
    others = [*ends, *(x for block in function.blocks for x in block.instructions)]
    is_read = any(dropped & {*x.operands} for x in others if x not in dropped and x not in strides)
    entry, (again, leaving) = _edges(before)[0], _edges(body)
    edges = (edge for block in function.blocks for edge in _edges(block) if edge is not again)
    is_passed = dropped & {*again.args[1:], *(x for edge in edges for x in edge.args)}
    if not strides or is_read or is_passed or before.terminator.opcode != "br":
        return

    def advanced(block: Block, like: Value, start: Value, count: int) -> Value:
        """A `freeze` hides the step from LLVM, and costs no instruction."""
        function.blocks[0].instructions.insert(0, n := Value("constant", counter.type, (), count))
        block.instructions.append(moved := Value(like.opcode, like.type, (start, n), like.detail))
        block.instructions.append(frozen := Value("freeze", like.type, (moved,)))
        return frozen

    body.instructions = [x for x in body.instructions if x not in dropped and x not in strides]
    starts = [x.operands[0] for x in strides]
    following = [advanced(body, x, x, stride) for x, stride in strides.items()]
    first, trips = next(iter(strides)), _number(counted.test.operands[1]) or 0
    end = advanced(before, first, starts[0], strides[first] * trips)
    body.instructions.append(test := Value("icmp", counted.test.type, (following[0], end), "ne"))
    for pointer in strides:  # Each becomes an argument of the block, and so keeps its uses.
        pointer.opcode, pointer.operands, pointer.detail = "argument", (), None
    body.args = [*body.args[1:], *strides]
    before.terminator.detail = (Edge(body, [*entry.args[1:], *starts]),)
    body.terminator.detail = Edge(body, [*again.args[1:], *following]), leaving
    body.terminator.operands = [test]


def _stride(offset: Value, counter: Value) -> int | None:
    if offset.opcode == "mul" and offset.operands[0] is counter:
        return _number(offset.operands[1])
    return 1 if offset is counter else None


def _number(value: Value) -> int | None:
    is_integer = value.opcode == "constant" and value.type.is_integer
    return int(value.detail) if is_integer else None
