"""Editing a graph freely: building ops anywhere in a pass, and replacing several tensors at once.

An op that a pass builds belongs to no block until something reads it. Then it goes just before its
first reader. Tensor ops have no side effects, so any that it needs are moved up there too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Block, Operation, SSAValue, Use
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.abi import FIRST_RUN
from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.diagnostics import inherit_position
from nnopt.dialects.nn.builder import Tensor, as_tensor, building, builds_into
from nnopt.dialects.nn.graph import symbols_used
from nnopt.errors import ModelError, UsageError

_built: ContextVar[list[Operation]] = ContextVar("built")


@contextmanager
def editing() -> Iterator[Sequence[Operation]]:
    """Let a pass build ops. At its end, those that the graph reads are in it, and no others."""
    built: list[Operation] = []
    token = _built.set(built)
    try:
        with building(built.append):
            yield built
    finally:
        _built.reset(token)
    loose = [op for op in built if op.parent is None]
    uses = [use for op in loose for x in op.results for use in x.uses if use.operation.parent]
    with _Placement() as placement:
        for use in sorted(uses, key=lambda use: len(_around(use.operation))):
            placement.define_before(use.operation.operands[use.index], use.operation)
    for op in loose:
        if op.parent is None:
            op.operands = ()


def replace_tensors(replacements: Mapping[Tensor, Tensor]) -> None:
    """Make the readers of each key read its value instead, and erase the ops that become dead.

    Each new op takes over the source nodes of the tensors that it helps to replace. If the
    replacement is impossible, the error leaves the graph as it was.
    """
    pairs = _checked(replacements)
    feeding = {old: _loose_ops_behind(new) for old, new in pairs.items()}
    # The new ops keep their operands, so a tensor can be replaced by a function of itself.
    new_ops = {op for ops in feeding.values() for op in ops}
    uses = {old: [use for use in old.uses if use.operation not in new_ops] for old in pairs}
    with _Placement() as placement:
        for old, new in pairs.items():
            placement.redirect(uses[old], new)
        for old in sorted(pairs, key=lambda old: len(_around(old.owner))):
            readers = (_around(use.operation).get(_block_of(old)) for use in uses[old])
            try:
                for reader in dict.fromkeys(filter(None, readers)):
                    placement.define_before(pairs[old], reader)
            except ModelError as error:
                raise ModelError(f"cannot replace {_describe(old)}: {error}") from None

    inherited: dict[Operation, list[Operation]] = defaultdict(list)
    for old in pairs:
        erased = erase_unused(old.owner, Rewriter.erase_op)
        for op in feeding[old]:
            inherited[op] += reversed(erased)
    for op, originals in inherited.items():
        hand_on_sources(originals, [op])


def erase_unused(root: object, erase: Callable[[Operation], object]) -> list[nn.TensorOp]:
    """Erase a dead op and the producers that only it kept alive; give the ones that computed."""
    erased = []
    pending = [root]
    while pending:
        dead = pending.pop()
        if isinstance(dead, nn.TensorOp) and dead.parent and dead.result.first_use is None:
            pending += [operand.owner for operand in dead.operands]
            erase(dead)
            if not isinstance(dead, nn.ConstantOp):
                erased.append(dead)
    return erased


def hand_on_sources(originals: Sequence[Operation], new_ops: Iterable[Operation]) -> None:
    """FLOPs are counted by source node, so they follow too."""
    location = provenance.merged(*originals)
    for new in new_ops:
        inherit_position(new, reversed(originals))
        if isinstance(new.location, UnknownLoc) and not isinstance(new, nn.ConstantOp):
            new.location = location


def _checked(replacements: Mapping[Tensor, Tensor]) -> dict[SSAValue, SSAValue]:
    if not builds_into(_built.get([]).append):
        raise UsageError(
            "replace_tensors works in a pass, such as in a GraphPass's transform; "
            "a function under @rewrite returns its replacement instead"
        )
    if not isinstance(replacements, Mapping):
        raise UsageError("replace_tensors takes a dict from old tensors to new ones")
    pairs = {as_tensor(old).value: as_tensor(new).value for old, new in replacements.items()}
    for old, new in pairs.items():
        if isinstance(old.owner, Operation) and old.owner.parent is None:
            raise UsageError(
                f"cannot replace {_describe(old)}: it is not in the graph, "
                "because it is new or has been replaced already"
            )
        if old.type != new.type:
            raise ModelError(
                f"cannot replace {_describe(old)}, which is {nn.type_of(old).data}, "
                f"with {nn.type_of(new).data}"
            )
    return {old: new for old, new in pairs.items() if old is not new}


def _loose_ops_behind(value: SSAValue) -> list[Operation]:
    found: dict[Operation, None] = {}
    pending = [value.owner]
    while pending:
        op = pending.pop()
        if isinstance(op, Operation) and op.parent is None and op not in found:
            found[op] = None
            pending += [operand.owner for operand in op.operands]
    return list(found)


class _Placement:
    """Moves ops up until each value is defined before it is read. An error undoes every step."""

    def __enter__(self) -> _Placement:
        self._undo = ExitStack()
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:
            self._undo.close()

    def redirect(self, uses: Iterable[Use], new: SSAValue) -> None:
        for use in uses:
            operands = use.operation.operands
            self._undo.callback(operands.__setitem__, use.index, operands[use.index])
            operands[use.index] = new

    def define_before(self, value: SSAValue, reader: Operation) -> None:
        """Depth first: an op is moved once its own operands are in place."""
        pending: list[tuple[SSAValue, Operation, bool]] = [(value, reader, False)]
        waiting: set[Operation] = set()
        while pending:
            value, reader, is_ready = pending.pop()
            if (op := value.owner) in waiting and is_ready:
                assert isinstance(op, Operation)
                waiting.remove(op)
                _require_sizes(op, reader)
                self._move(op, reader)
            elif (place := _place_for(value, reader)) is not None:
                assert isinstance(op, Operation)
                if op is place or op in waiting:
                    raise ModelError(
                        f"the new value depends on {provenance.describe(place)}, which would "
                        "have to read it, so it cannot be defined before its use"
                    )
                waiting.add(op)
                pending.append((value, place, True))
                pending += [(operand, place, False) for operand in reversed(op.operands)]

    def _move(self, op: Operation, place: Operation) -> None:
        self._undo.callback(_put, op, op.next_op)
        _put(op, place)


def _put(op: Operation, before: Operation | None) -> None:
    if op.parent is not None:
        op.detach()
    if before is not None:
        Rewriter.insert_op(op, InsertPoint.before(before))


def _place_for(value: SSAValue, reader: Operation) -> Operation | None:
    """Give the op that a value's producer must move ahead of, or None if it is early enough."""
    op, around = value.owner, _around(reader)
    if isinstance(op, Operation) and op.parent is None:
        if _is_erased(op):
            raise ModelError(f"{_describe(value)} has been replaced already")
        return reader
    if (place := around.get(_block_of(value))) is None:
        if isinstance(op, nn.ConstantOp) and (shared := [x for x in around if x in _around(op)]):
            return shared[0].first_op
        raise ModelError(
            f"{provenance.describe(reader)} cannot read {_describe(value)}, "
            "which is inside another loop, branch or model"
        )
    if isinstance(op, Block) or _precedes(op, place):
        return None
    if op is not place and not isinstance(op, nn.TensorOp):
        raise ModelError(
            f"{provenance.describe(place)} would need {_describe(value)}, "
            "which comes later and cannot be moved"
        )
    return place


def _require_sizes(op: Operation, place: Operation) -> None:
    """A size that comes from data is known only after its `nn.bind`."""
    around = _around(place)
    types = [x.type for x in (*op.operands, *(arg for block in around for arg in block.args))]
    known = index.symbols(*(n for x in types if isinstance(x, nn.TensorType) for n in x.shape))
    missing = set(symbols_used(op) - known - FIRST_RUN.keys())
    for earlier in around.values():
        if earlier is not place:
            missing.difference_update(nn.symbols_bound(earlier))
        while missing and (previous := earlier.prev_op) is not None:
            missing.difference_update(nn.symbols_bound(earlier := previous))
    if missing:
        raise ModelError(
            f"{provenance.describe(op)} needs the size {index.symbol(min(missing))}, "
            f"which is not known before {provenance.describe(place)}"
        )


def _around(inner: Operation | Block) -> dict[Block, Operation]:
    """Map each block around an op, innermost first, to its op that is or holds that one."""
    found = {}
    op = inner if isinstance(inner, Operation) else inner.first_op
    while op is not None and op.parent is not None:
        found[op.parent] = op
        op = op.parent_op()
    return found


def _block_of(value: SSAValue) -> Block:
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block is not None
    return block


def _precedes(op: Operation, other: Operation) -> bool:
    """Search both ways at once, so the cost is the distance and not the size of the block."""
    back, ahead = other.prev_op, other
    while back is not None and back is not op and ahead is not op:
        back, ahead = back.prev_op, ahead.next_op or ahead
    return back is op


def _is_erased(op: Operation) -> bool:
    """Erasing an op leaves its operands listed, but no longer used."""
    return any(all(use.operation is not op for use in x.uses) for x in op.operands[:1])


def _describe(value: SSAValue) -> str:
    if isinstance(value.owner, Operation):
        return f"the result of {provenance.describe(value.owner)}"
    return f"an argument of type {nn.type_of(value).data}"
