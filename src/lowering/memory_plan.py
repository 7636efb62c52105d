"""Plans buffer reuse by liveness: in one arena for a program, and in scratch for each kernel.

The first plan gives each buffer a slot. A slot is as large as its largest tenant and the slots lie
end to end, so it holds for every value of the symbols. A GPU keeps that plan, as it may allocate
each slot by itself. A buffer whose size comes from data shares a slot on the heap, which grows as
the program runs.

On a CPU, a result takes the place of its operand where the kernel can run in place, and then the
buffers are packed at any offset that is free for as long as they live. A C library's arena also has
places for its kernels' scratch memory, and for its inputs and outputs.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from nnopt import abi
from nnopt.abi import ALIGNMENT
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.parameters import Dim, Int
from nnopt.dialects.records import RecordAttr
from nnopt.lowering.analysis.liveness import Handover, Liveness
from nnopt.lowering.analysis.overlap import Overlap, runs_in_place, trailing_overlap
from nnopt.lowering.kernel_stream import StreamingPass, exhaust, kernels_of
from nnopt.lowering.offset_packing import QUICK, THOROUGH, Offsets, Region, extended, extent, pack
from nnopt.lowering.symbolic_offsets import symbolic_offsets
from nnopt.machine import Memory
from nnopt.support.serialization import from_json, to_json

MEMORY_ATTRIBUTE, ARENA_ATTRIBUTE = "loop.memory", "loop.arena"

TIGHT_ALIGNMENT = 8
"""A program with a budget aligns each buffer only to the size of the widest element."""

SMALL_SHARES = (1 / 32, 1 / 6, 1 / 3)
"""A dynamic buffer counts as small below this share of the largest. Each is tried in turn."""


def budget_of(module: ModuleOp) -> Memory | None:
    """Returns the budget that `tile-memory` has fitted the module into."""
    record = module.attributes.get(MEMORY_ATTRIBUTE)
    return Memory.checked(record.value) if isinstance(record, RecordAttr) else None


@dataclass(frozen=True)
class LibraryArena:
    """Tells what lies among the planned buffers of a C library."""

    size: int
    """This holds the buffers and the scratch memory."""
    shared_size: int
    """This holds the inputs and the outputs too."""
    tensor_offsets: tuple[int, ...]
    """The places of the inputs and then the outputs, without those of the state."""
    scratch_offsets: tuple[int, ...]
    """Each call's scratch memory starts here, one thread's after another's."""

    @staticmethod
    def of(module: ModuleOp) -> LibraryArena:
        record = module.attributes[ARENA_ATTRIBUTE]
        assert isinstance(record, RecordAttr)
        return from_json(LibraryArena, record.value)


@dataclass(frozen=True)
class PlanMemoryPass(StreamingPass):
    """Give every buffer an offset in one arena, reusing memory whose contents are dead."""

    name = "plan-memory"

    alignment: int = ALIGNMENT
    """Each buffer is aligned to this. Without vectors or caches, a smaller one wastes less."""
    slots: bool = False
    """Whether buffers share only whole slots, as on a GPU."""
    library_threads: int = 0
    """A C library has scratch memory for this many threads in its arena. The JIT has none there."""
    thorough: bool = False
    """Whether to search longer, and to let a result trail its operand, as on a board."""

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        is_tiled = budget_of(module) is not None
        options = PlanMemoryPass(TIGHT_ALIGNMENT, thorough=True) if is_tiled else self
        for kernel in kernels:
            _place_scratch(kernel, options.alignment)
            yield kernel
        module.attributes.pop(ARENA_ATTRIBUTE, None)
        for op in module.ops:
            if isinstance(op, loop.ProgramOp):
                planner = _Planner(module, op, options)
                if (is_tiled or self.library_threads) and planner.is_fixed:
                    module.attributes[ARENA_ATTRIBUTE] = RecordAttr.of(to_json(planner.library()))
                else:
                    planner.place()


def place_buffers(module: ModuleOp) -> None:
    exhaust(PlanMemoryPass().stream(module, kernels_of(module)))


def _place_scratch(kernel: loop.KernelOp, alignment: int) -> None:
    allocs = allocations(kernel)
    offset = planned_size(filter(_is_placed_tile, allocs), alignment)
    for alloc in allocs:
        if not _is_placed_tile(alloc):
            alloc.offset = Dim(offset)
            offset += _aligned(index.maximum(_bytes(alloc.result), 0), alignment)


def _is_placed_tile(alloc: loop.AllocOp) -> bool:
    return alloc.offset is not None and alloc.space is not None and alloc.space.data == loop.L1


class _Planner:
    """Plans one program. The region of a dynamic buffer has its typical size."""

    def __init__(self, module: ModuleOp, program: loop.ProgramOp, options: PlanMemoryPass) -> None:
        self._module, self._program, self._options = module, program, options
        self._kernels = {x.sym_name.data: x for x in kernels_of(module)}
        self._liveness = Liveness(program)
        self._effort = THOROUGH if options.thorough else QUICK
        self._regions: dict[SSAValue, Region] = {}
        self._bytes: dict[Region, Index] = {}
        """These are not yet aligned: rounded dynamic sizes could not be compared."""
        self._allocs = self._place_on_heap(allocations(program))
        self._handovers = [] if options.slots else list(self._liveness.handovers())
        self._runs_in_place, self._trailing_overlap = cache(runs_in_place), cache(trailing_overlap)
        inner = (x for x in self._handovers if isinstance(x.dying.owner, loop.AllocOp))
        heirs = {x.born: x for x in inner if self._takes_the_place(x)}
        for buffer in (alloc.result for alloc in self._allocs):
            life = self._liveness.ranges[buffer]
            if buffer in heirs and (region := self._regions.get(heirs[buffer].dying)):
                region.life, self._regions[buffer] = range(region.life.start, life.stop), region
            else:
                self._regions[buffer] = self._region(_bytes(buffer), life)
        self.is_fixed = not index.symbols(*self._bytes.values(), *map(_bytes, program.args))

    def _region(self, size: Index, life: range) -> Region:
        region = Region(index.size_hint(_aligned(size, self._options.alignment)), life)
        self._bytes[region] = size
        return region

    def _place_on_heap(self, allocs: Sequence[loop.AllocOp]) -> list[loop.AllocOp]:
        """Places the buffers whose size comes from data, and returns the others."""
        symbols = set(self._program.data_dependent_symbols)
        resized = {x.allocation for x in self._program.walk() if isinstance(x, loop.ResizeOp)}
        shapes = ((x, loop.buffer_type(x.result).shape) for x in allocs)
        heap = {
            Region(0, self._liveness.ranges[alloc.result]): alloc
            for alloc, shape in shapes
            if symbols & index.symbols(*shape) or alloc in resized
        }
        for number, slot in enumerate(_share(heap)):
            for region in slot.tenants:
                heap[region].slot = Int(number)
        placed = set(heap.values())
        return [alloc for alloc in allocs if alloc not in placed]

    def _operands(self, handover: Handover) -> tuple[loop.KernelOp, tuple[SSAValue, ...]]:
        """Gives the kernel, and its arguments for the dying buffer, if both are seen whole."""
        kernel, args = self._kernels[handover.call.callee.data], handover.call.args
        pairs = [
            x
            for x in zip(args, kernel.args, strict=True)
            if loop.underlying(x[0]) is handover.dying
        ]
        is_whole = all(map(_is_view, (args[-1], *(given for given, _ in pairs))))
        return kernel, tuple(parameter for _, parameter in pairs if is_whole)

    def _takes_the_place(self, handover: Handover) -> bool:
        is_alike = _bytes(handover.born) == _bytes(handover.dying)
        return is_alike and self._runs_in_place(*self._operands(handover))

    def _allow_overlaps(self) -> None:
        for handover in self._handovers:
            born, dying = map(self._regions.get, (handover.born, handover.dying))
            if born is None or dying is None or born is dying or not born.size:
                continue
            if born.life.start != self._liveness.ranges[handover.born].start:
                continue  # The result has taken the place of another operand.
            overlap = Overlap(0, born.size) if self._takes_the_place(handover) else None
            if overlap is None and self._options.thorough:
                overlap = self._trailing_overlap(*self._operands(handover), self._options.alignment)
            if overlap is not None:
                born.trails[dying] = overlap

    def _in_slots(self, regions: Iterable[Region]) -> tuple[dict[Region, Index], Index]:
        """Gives the offsets, and the end of the last slot."""
        offsets: dict[Region, Index] = {}
        end: Index = 0
        for slot in _share(regions):
            offsets |= dict.fromkeys(slot.tenants, end)
            sizes = dict.fromkeys(self._bytes[region] for region in slot.tenants)
            end += _aligned(reduce(index.maximum, [0, *sizes]), self._options.alignment)
        return offsets, end

    def _packed(self, regions: Iterable[Region]) -> Offsets:
        """Packs regions at their typical sizes."""
        offsets, end = dict[Region, int](), 0
        for slot in _share(regions):
            offsets |= dict.fromkeys(slot.tenants, end)
            end += slot.size
        if self.is_fixed:
            self._allow_overlaps()
        return pack(offsets, self._options.alignment, self._effort)

    def _assign(self, offsets: Mapping[Region, Index]) -> None:
        for alloc in self._allocs:
            alloc.offset = Dim(offsets[self._regions[alloc.result]])

    def place(self) -> None:
        if self._options.slots:
            self._assign(self._in_slots(self._bytes)[0])
        elif self.is_fixed:
            self._assign(self._packed(self._bytes))
        else:
            self._assign(self._for_dynamic_sizes())

    def _for_dynamic_sizes(self) -> Mapping[Region, Index]:
        """Packs the large regions above slots for the small ones, which would lengthen all offsets.

        Slots for all stay unless that saves memory at typical sizes, and costs none at larger ones.
        """
        slots, slots_end = self._in_slots(self._bytes)
        sizes = {x: _aligned(size, self._options.alignment) for x, size in self._bytes.items()}
        hints = {x: index.size_hint(index.symbol(x)) for x in index.symbols(*sizes.values())}
        larger = {name: 4 * hint for name, hint in hints.items()}
        largest = max((region.size for region in sizes), default=0)
        for share in SMALL_SHARES:
            offsets, base = self._in_slots(x for x in sizes if x.size < share * largest)
            typical = self._packed(x for x in sizes if x not in offsets)
            if index.size_hint(base) + extent(typical) >= index.size_hint(slots_end):
                break
            if (packed := symbolic_offsets(typical, sizes)) is None:
                continue
            ends = {base + at + sizes[region] for region, at in packed.items()}
            if all(index.static_size(slots_end - end, larger) >= 0 for end in ends):
                return offsets | {region: base + at for region, at in packed.items()}
        return slots

    def library(self) -> LibraryArena:
        """Makes the arena as small as it can be, and then as small with the tensors inside."""
        scratch = list(self._scratch())
        offsets = self._packed(self._bytes)
        size = extent(offsets)
        for region in offsets:
            region.ceiling = size
        tensors = []
        for arg in _tensors_of(self._module, self._program):
            tensors.append(region := self._region(_bytes(arg), self._liveness.ranges[arg]))
            self._regions[arg] = region
        self._allow_overlaps()
        offsets = pack(extended(offsets, tensors), self._options.alignment, self._effort)
        self._assign(offsets)
        return LibraryArena(
            extent({x: at for x, at in offsets.items() if x not in tensors}),
            extent(offsets),
            tuple(offsets[x] for x in tensors),
            tuple(offsets[x] if x else 0 for x in scratch),
        )

    def _scratch(self) -> Iterator[Region | None]:
        """Yields each call's scratch memory.

        It lives from the end of the call before, so the search places it ahead of the result, which
        can then lie close beside it.
        """
        start = 0
        for call in self._program.calls:
            allocs = allocations(self._kernels[call.callee.data])
            size = planned_size(allocs, self._options.alignment) * self._options.library_threads
            stop = self._liveness.numbers[call] + 1
            yield self._region(size, range(start, stop)) if size != 0 else None
            start = stop


def _tensors_of(module: ModuleOp, program: loop.ProgramOp) -> list[SSAValue]:
    """Lists the arguments that the caller of a C library gives."""
    states = states_of(module)
    is_state = [any(name == x.input for x in states) for name in program.inputs.value]
    is_state += [any(name == x.output for x in states) for name in program.outputs.value]
    return [arg for arg, hidden in zip(program.args, is_state, strict=True) if not hidden]


def _is_view(buffer: SSAValue) -> bool:
    """Whether it is the whole of the memory behind it."""
    while isinstance(buffer.owner, loop.ViewOp):
        buffer = buffer.owner.source
    return not isinstance(buffer.owner, loop.AliasOp)


@dataclass(eq=False)
class _Slot:
    size: int = 0
    tenants: list[Region] = field(default_factory=list)


def _share(regions: Iterable[Region]) -> list[_Slot]:
    """Gives each region, in the order of their births, a slot whose earlier tenants are dead."""
    slots, free = list[_Slot](), list[_Slot]()
    busy: list[tuple[int, int, _Slot]] = []
    for number, region in enumerate(sorted(regions, key=lambda x: x.life.start)):
        while busy and busy[0][0] <= region.life.start:
            free.append(heapq.heappop(busy)[-1])
        if slot := _best_fit(free, region.size):
            free.remove(slot)
        else:
            slots.append(slot := _Slot())
        heapq.heappush(busy, (region.life.stop, number, slot))
        slot.tenants.append(region)
        slot.size = max(slot.size, region.size)
    return slots


def _best_fit(free: list[_Slot], size: int) -> _Slot | None:
    """Prefers the slot freed last that is large enough, as it is likeliest to be in cache."""
    if size <= ALIGNMENT:
        # A flag that held a large slot would push the next large buffer into a new one.
        free = [slot for slot in free if slot.size <= ALIGNMENT]
    large_enough = (slot for slot in reversed(free) if slot.size >= size)
    return next(large_enough, None) or max(free, key=lambda slot: slot.size, default=None)


def library_context_words(program: loop.ProgramOp) -> int:
    """Counts the fixed words, one for the observer, and one for each loop over bands."""
    return abi.Context.SYMBOLS + 1 + len(program.data_dependent_symbols)


def library_header_bytes(program: loop.ProgramOp, alignment: int) -> int:
    """Measures the context and the table of buffers, with which a C library's arena starts.

    The table holds the planned arena, the program's arguments and any block of weights.
    """
    has_weights = any(isinstance(op, loop.ConstantOp) for op in program.walk())
    words = library_context_words(program) + 1 + len(program.args) + has_weights
    return index.size_hint(_aligned(8 * words, alignment))


def allocations(op: Operation) -> list[loop.AllocOp]:
    return [inner for inner in op.walk() if isinstance(inner, loop.AllocOp)]


def _bytes(buffer: SSAValue) -> Index:
    return loop.buffer_type(buffer).bytes


def _aligned(size: Index, alignment: int = ALIGNMENT) -> Index:
    return index.ceil_div(size, alignment) * alignment


def aligned_size(alloc: loop.AllocOp) -> Index:
    return _aligned(_bytes(alloc.result))


def planned_size(allocs: Iterable[loop.AllocOp], alignment: int = ALIGNMENT) -> Index:
    """The bytes that planned buffers need in all."""
    largest: dict[Index, Index] = defaultdict(int)
    placed = ((a.offset.data, _bytes(a.result)) for a in allocs if a.offset is not None)
    for offset, size in dict.fromkeys(placed):
        largest[offset] = index.maximum(largest[offset], size)
    ends = {offset: offset + _aligned(size, alignment) for offset, size in largest.items()}
    # Where another buffer starts at the end of one, that other one ends no lower.
    highest = (end for end in ends.values() if ends.get(end, end) == end)
    return reduce(index.maximum, [0, *highest])
