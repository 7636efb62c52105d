"""Plans buffer reuse by liveness: in one arena for a program, and in scratch for each kernel.

Buffers share slots. A slot is as large as its largest tenant and the slots lie end to end, so
the plan holds for every value of the symbols, and offsets are just index expressions. A buffer
whose size comes from data shares a slot on the heap instead, which grows as the program runs.

A program with a budget has only fixed sizes and no byte to spare, so there buffers are packed at
any offset that is free for as long as they live.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from nnopt import abi
from nnopt.abi import ALIGNMENT
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Dim, Int
from nnopt.dialects.records import RecordAttr
from nnopt.lowering.kernel_stream import StreamingPass, exhaust, kernels_of
from nnopt.machine import Memory

MEMORY_ATTRIBUTE = "loop.memory"

TIGHT_ALIGNMENT = 8
"""A program with a budget aligns each buffer only to the size of the widest element."""


def budget_of(module: ModuleOp) -> Memory | None:
    """Returns the budget that `tile-memory` has fitted the module into."""
    record = module.attributes.get(MEMORY_ATTRIBUTE)
    return Memory.checked(record.value) if isinstance(record, RecordAttr) else None


@dataclass(frozen=True)
class PlanMemoryPass(StreamingPass):
    """Give every buffer an offset in one arena, reusing memory whose contents are dead."""

    name = "plan-memory"

    alignment: int = ALIGNMENT
    """Each buffer is aligned to this. Without vectors or caches, a smaller one wastes less."""

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        is_tight = budget_of(module) is not None
        alignment = TIGHT_ALIGNMENT if is_tight else self.alignment
        for kernel in kernels:
            _place_scratch(kernel, alignment)
            yield kernel
        for op in module.ops:
            if isinstance(op, loop.ProgramOp) and is_tight:
                _pack_tightly(live_ranges(op), alignment)
            elif isinstance(op, loop.ProgramOp):
                _place_in_slots(op, alignment)


def place_buffers(module: ModuleOp, alignment: int = ALIGNMENT) -> None:
    exhaust(PlanMemoryPass(alignment).stream(module, kernels_of(module)))


def _place_scratch(kernel: loop.KernelOp, alignment: int) -> None:
    allocs = allocations(kernel)
    tiles = [alloc for alloc in allocs if _is_placed_tile(alloc)]
    slots = [_Slot().admit(alloc) for alloc in allocs if alloc not in tiles]
    _lay_out(slots, planned_size(tiles, alignment), alignment)


def _place_in_slots(program: loop.ProgramOp, alignment: int) -> None:
    lives, symbols = live_ranges(program), set(program.data_dependent_symbols)
    resized = {x.allocation for x in program.walk() if isinstance(x, loop.ResizeOp)}
    heap = {x: lives.pop(x) for x in list(lives) if symbols & _symbols(x) or x in resized}
    for number, slot in enumerate(_share(heap, on_heap=True)):
        for alloc in slot.tenants:
            alloc.slot = Int(number)
    _lay_out(_share(lives, on_heap=False), 0, alignment)


@dataclass(eq=False)
class _Slot:
    size: Index = 0
    """This is not yet aligned: rounded dynamic sizes could not be compared, and would pile up."""
    hinted_size: int = 0
    tenants: list[loop.AllocOp] = field(default_factory=list)

    def admit(self, alloc: loop.AllocOp) -> _Slot:
        self.size = index.maximum(self.size, _bytes(alloc))
        self.hinted_size = index.size_hint(_aligned(self.size))
        self.tenants.append(alloc)
        return self


def _lay_out(slots: Iterable[_Slot], offset: Index, alignment: int) -> None:
    for slot in slots:
        for alloc in slot.tenants:
            alloc.offset = Dim(offset)
        offset += _aligned(slot.size, alignment)


def _is_placed_tile(alloc: loop.AllocOp) -> bool:
    return alloc.offset is not None and alloc.space is not None and alloc.space.data == loop.L1


def live_ranges(program: loop.ProgramOp) -> dict[loop.AllocOp, range]:
    """Computes liveness, in the numbers that `op_numbers` gives.

    A use in a loop is one by the whole loop, and a published buffer lives to the program's end.
    """
    numbers = op_numbers(program)
    last = {alloc: numbers[alloc] for alloc in allocations(program)}
    for op in numbers:
        for alloc in (loop.underlying(x).owner for x in op.operands):
            if isinstance(alloc, loop.AllocOp) and alloc.parent is not None:
                user = alloc.parent.find_ancestor_op_in_block(op) or op
                end = numbers[program if isinstance(op, loop.PublishOp) else user]
                last[alloc] = max(last[alloc], end)
    return {alloc: range(numbers[alloc], end + 1) for alloc, end in last.items()}


def op_numbers(program: loop.ProgramOp) -> dict[Operation, int]:
    """Numbers the ops in the order in which they finish, so a loop comes after its body."""
    return {op: number for number, op in enumerate(program.walk(region_first=True))}


def _share(lives: dict[loop.AllocOp, range], on_heap: bool) -> list[_Slot]:
    """Gives each buffer a slot whose earlier tenants are dead, in one linear scan."""
    slots, free = list[_Slot](), list[_Slot]()
    busy: list[tuple[int, int, _Slot]] = []
    for alloc, life in lives.items():
        while busy and busy[0][0] <= life.start:
            free.append(heapq.heappop(busy)[-1])
        if slot := next(reversed(free), None) if on_heap else _best_fit(free, alloc):
            free.remove(slot)
        else:
            slots.append(slot := _Slot())
        heapq.heappush(busy, (life.stop, life.start, slot))
        if on_heap:
            slot.tenants.append(alloc)
        else:
            slot.admit(alloc)
    return slots


def _best_fit(free: list[_Slot], alloc: loop.AllocOp) -> _Slot | None:
    """Prefers the slot freed last that is large enough, as it is likeliest to be in cache."""
    if index.at_most(_bytes(alloc), ALIGNMENT):
        # A flag that held a large slot would push the next large buffer into a new one.
        free = [slot for slot in free if slot.hinted_size <= ALIGNMENT]
    size = index.size_hint(aligned_size(alloc))
    large_enough = (slot for slot in reversed(free) if slot.hinted_size >= size)
    return next(large_enough, None) or max(free, key=lambda slot: slot.hinted_size, default=None)


def _pack_tightly(lives: dict[loop.AllocOp, range], alignment: int) -> None:
    """Assigns offsets by the better of two greedy plans.

    With the largest first, small buffers fill the gaps. In the program's order, the layers of a
    plain sequence take turns at the two ends of the arena, which wastes nothing.
    """
    sizes = {alloc: index.size_hint(_aligned(_bytes(alloc), alignment)) for alloc in lives}
    rivals = {
        alloc: [x for x, other in lives.items() if life.start in other or other.start in life]
        for alloc, life in lives.items()
    }
    alive = ([x for x in rivals[alloc] if life.start in lives[x]] for alloc, life in lives.items())
    peak = max((sum(sizes[x] for x in group) for group in alive), default=0)

    def plan(order: Iterable[loop.AllocOp], top: int) -> dict[loop.AllocOp, int]:
        offsets: dict[loop.AllocOp, int] = {}
        for alloc in order:
            taken = [(offsets[x], offsets[x] + sizes[x]) for x in rivals[alloc] if x in offsets]
            places = [0, max(top - sizes[alloc], 0), *sorted(end for _, end in taken)]
            offsets[alloc] = next(
                at for at in places if all(at >= y or at + sizes[alloc] <= x for x, y in taken)
            )
        return offsets

    plans = plan(sorted(lives, key=sizes.__getitem__, reverse=True), 0), plan(lives, peak)
    best = min(plans, key=lambda x: max((x[alloc] + sizes[alloc] for alloc in x), default=0))
    for alloc, offset in best.items():
        alloc.offset = Dim(offset)


def library_context_words(program: loop.ProgramOp) -> int:
    """Counts the fixed words, one for the observer, and one for each loop over bands."""
    return abi.Context.SYMBOLS + 1 + len(program.data_dependent_symbols)


def library_header_bytes(program: loop.ProgramOp, alignment: int) -> int:
    """Measures the context and the table of buffers, with which a C library's arena starts."""
    weights = sum(isinstance(op, loop.ConstantOp) for op in program.walk())
    words = library_context_words(program) + 1 + len(program.args) + weights
    return index.size_hint(_aligned(8 * words, alignment))


def allocations(op: Operation) -> list[loop.AllocOp]:
    return [inner for inner in op.walk() if isinstance(inner, loop.AllocOp)]


def _bytes(alloc: loop.AllocOp) -> Index:
    return loop.buffer_type(alloc.result).bytes


def _symbols(alloc: loop.AllocOp) -> frozenset[str]:
    return index.symbols(*loop.buffer_type(alloc.result).shape)


def _aligned(size: Index, alignment: int = ALIGNMENT) -> Index:
    return index.ceil_div(size, alignment) * alignment


def aligned_size(alloc: loop.AllocOp) -> Index:
    return _aligned(_bytes(alloc))


def planned_size(allocs: Iterable[loop.AllocOp], alignment: int = ALIGNMENT) -> Index:
    """The bytes that planned buffers need in all. Those at one offset share a slot."""
    largest: dict[Index, Index] = defaultdict(int)
    placed = ((a.offset.data, _bytes(a)) for a in allocs if a.offset is not None)
    for offset, size in dict.fromkeys(placed):
        largest[offset] = index.maximum(largest[offset], size)
    ends = [offset + _aligned(size, alignment) for offset, size in largest.items()]
    if not index.symbols(*ends):  # They may then overlap in any way.
        return max(map(index.size_hint, ends), default=0)
    return index.total(_aligned(size, alignment) for size in largest.values())
