"""Loads and stores: addresses, masks, gathers and padding.

An address is built as a chain of pointers, one link for each loop that moves it, so the inner
loop adds only its own term. Padding costs nothing there either: where a padded index leaves the
buffer, its link switches to a small constant array of the fill value, and the rest of the chain
walks that array instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from nnopt.costs.lanes import LanePattern
from nnopt.dialects import index, loop
from nnopt.dialects.dots import WORD
from nnopt.dialects.dtypes import BY_NAME, DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.lowering.llvm.code import Value, lanes_of
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.shuffled_access import load_shuffled, store_lane, store_shuffled
from nnopt.lowering.llvm.types import POINTER, Type, i1, i8, i32, scalar_type, vector_type

MAX_PADDING = 1 << 16
"""The most elements in an array of fill values."""

MAX_BOARD_PADDING_BYTES = 1 << 10
"""On a board the array takes flash, so a pointer switches to it only in a loop further in."""


class Lanes(NamedTuple):
    """The vector that an access is part of."""

    width: int
    number: str
    """The variable that counts the lanes."""
    active: Index
    """How many of the first lanes are in use; it may exceed `width`."""


class Access(NamedTuple):
    """One instance of a load or store, with the unrolled axes replaced by their values."""

    base: Value
    dtype: DType
    shape: Shape
    at: tuple[Index | Value, ...]
    padded: tuple[int, ...]
    fill: Number
    lanes: Lanes | None
    is_aligned: bool = True
    """Whether the address is a multiple of the element's size."""
    is_copy: bool = False
    """Whether what is loaded is only stored again, with no arithmetic between."""

    @property
    def element(self) -> Type:
        return stored_type(self.dtype)

    def in_words(self, depth: int) -> Access:
        """The access to the `depth` integers from here on, as one unsigned little-endian word."""
        bits, (*outer, length) = 8 * self.dtype.itemsize, self.shape
        assert not isinstance(self.at[-1], Value)
        kept = len(outer) + (length != depth)  # A packed panel's lanes then come last again.
        shape, at = (*outer, length // depth)[:kept], (*self.at[:-1], self.at[-1] // depth)[:kept]
        fill = self.fill and sum(int(self.fill) % 2**bits << n * bits for n in range(depth))
        return self._replace(dtype=BY_NAME[f"ui{bits * depth}"], shape=shape, at=at, fill=fill)


class _AddressLink(NamedTuple):
    depth: int
    offset: Index
    guard: tuple[Index, Index] | None = None
    """An index and the size that it must stay below."""
    reach: index.Interval | None = None
    """The values that the offset can have where the guard holds."""


class _Route(NamedTuple):
    links: Sequence[_AddressLink]
    """These go from the outer loop in."""
    constant: int
    across: Index
    """This part of the offset differs from lane to lane."""
    masks: Sequence[tuple[Index, Index]]
    """These padded indices differ from lane to lane too, and must stay below these sizes."""


class _Address(NamedTuple):
    pointer: Value
    """A vector of pointers if the lanes are scattered."""
    lanes: int | None
    mask: Value | None
    """If `lanes` is None, one flag for the whole access."""
    pattern: LanePattern | None = None
    """Where the lanes lie from `pointer`, if they are near one another but not contiguous."""


class MemoryEmitter:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.function = indices, indices.function

    def mask(self, lanes: Lanes | None) -> Value | None:
        if lanes is None or self.indices.at_most(lanes.width, lanes.active):
            return None
        return self.indices.is_below(index.variable(lanes.number), index.maximum(lanes.active, 0))

    def any_active(self, lanes: Lanes | None) -> Value | None:
        """A tile whose length is known only at run time may leave whole registers idle.

        Their indices lie past the end, even those that are the same in every lane.
        """
        if lanes is None or self.indices.at_most(1, lanes.active):
            return None
        return self.indices.is_below(0, index.maximum(lanes.active, 0))

    def load(self, access: Access) -> Value:
        function, dtype = self.function, access.dtype
        if self._is_outside(access):
            return function.constant(access.fill, scalar_type(dtype))
        address = self._address(access, is_load=True)
        kind = vector_type(access.element, address.lanes)
        alignment = dtype.itemsize if access.is_aligned else 1
        if address.pattern is not None:
            fill = function.constant(access.fill, access.element)
            mask = address.mask and self._mask_to_shuffle(access, address)
            value = load_shuffled(
                function, address.pointer, address.pattern, mask, fill, dtype.itemsize
            )
        elif address.lanes is None and address.mask is not None:
            pointer = function.select(address.mask, address.pointer, self._fill_array(access, 0, 0))
            value = function.load(pointer, kind, alignment)
        elif address.mask is None and lanes_of(address.pointer) is None:
            as_word = self._moves_as_word(access, address.lanes)
            value = function.load(address.pointer, i32 if as_word else kind, alignment)
            value = function.emit("bitcast", [value], kind) if as_word else value
        else:
            fill = function.constant(access.fill, access.element)
            args = [address.pointer, self._full_mask(address), function.splat(fill, address.lanes)]
            name = "masked.load" if lanes_of(address.pointer) is None else "masked.gather"
            (value,) = self._unmasked_if_full(
                access,
                address,
                lambda: [function.load(address.pointer, kind, dtype.itemsize)],
                lambda: [function.intrinsic(name, args, kind, kind, address.pointer.type)],
            )
        return (
            function.compare("ne", value, function.constant(0, i8)) if dtype.kind == "b" else value
        )

    def store(self, access: Access, value: Value) -> None:
        function, dtype = self.function, access.dtype
        address = self._address(access, is_load=False)
        if dtype.kind == "b":
            value = function.convert("zext", value, i8)
        if address.lanes is None and lanes_of(value) is not None:
            value = function.extract(value, 0)  # Every lane writes one place, so any one may win.
        value = function.splat(value, address.lanes)

        def plain_store() -> State:
            as_word = self._moves_as_word(access, address.lanes)
            whole = function.emit("bitcast", [value], i32) if as_word else value
            function.store(whole, address.pointer, dtype.itemsize)
            return []

        if address.pattern is not None:
            store_shuffled(
                function,
                address.pointer,
                address.pattern,
                self._mask_to_shuffle(access, address),
                value,
            )
        elif address.lanes is None and address.mask is not None:
            function.branch(address.mask, plain_store, list)
        elif address.mask is None and lanes_of(address.pointer) is None:
            plain_store()
        elif lanes_of(address.pointer) is None and self._has_one_lane(access):
            store_lane(function, address.pointer, value, 0, dtype.itemsize)
        else:
            name = "masked.store" if lanes_of(address.pointer) is None else "masked.scatter"
            args = [value, address.pointer, self._full_mask(address)]

            def masked_store() -> State:
                function.intrinsic(name, args, None, value.type, address.pointer.type)
                return []

            self._unmasked_if_full(access, address, plain_store, masked_store)

    def _mask_to_shuffle(self, access: Access, address: _Address) -> Value:
        """A mask that is known is given as a constant, which `shuffled_access.py` can see."""
        lanes = access.lanes
        if lanes and isinstance(lanes.active, int) and address.mask is self.mask(lanes):
            return self.function.vector([lane < lanes.active for lane in range(lanes.width)], i1)
        return self._full_mask(address)

    def _has_one_lane(self, access: Access) -> bool:
        active, at_most = access.lanes.active if access.lanes else 1, self.indices.at_most
        return at_most(1, active) and at_most(active, 1)

    def _moves_as_word(self, access: Access, lanes: int | None) -> bool:
        """On a core with no vector registers, LLVM would move the lanes one by one."""
        fills_word = lanes is not None and lanes * access.dtype.itemsize == WORD
        return access.is_copy and fills_word and self.indices.linkage.is_board

    def _unmasked_if_full(
        self,
        access: Access,
        address: _Address,
        plain: Callable[[], State],
        masked: Callable[[], State],
    ) -> State:
        """Before AVX-512, a masked access to elements of under 32 bits branches on every lane."""
        assert access.lanes is not None
        active = access.lanes.active
        is_short = isinstance(active, int) and active < access.lanes.width
        if access.dtype.itemsize >= 4 or lanes_of(address.pointer) or is_short:
            return masked()
        mask = self._full_mask(address)
        return self.function.branch(
            self.function.intrinsic("vector.reduce.and", [mask], i1, mask.type), plain, masked
        )

    def prefetch(self, base: Value, buffer: loop.BufferType, offset: Index) -> None:
        def hint() -> Value:
            pointer = self._address(
                Access(base, buffer.dtype, (1,), (offset,), (), 0, None), False
            ).pointer
            read, into_l2, data = (self.function.constant(flag, i32) for flag in (0, 2, 1))
            return self.function.intrinsic(
                "prefetch", [pointer, read, into_l2, data], None, POINTER
            )

        self.function.once(("prefetch", base, offset), hint)

    def pointer_to(self, access: Access) -> Value:
        """Gives the address of a scalar that is not padded."""
        return self._address(access, is_load=False).pointer

    def _full_mask(self, address: _Address) -> Value:
        mask = address.mask or self.function.constant(True, i1)
        return self.function.splat(mask, address.lanes)

    def _is_outside(self, access: Access) -> bool:
        for axis in access.padded:
            position = access.at[axis]
            assert not isinstance(position, Value)
            if self.indices.is_outside(position, access.shape[axis]):
                return True
        return False

    def _route(
        self, shape: Shape, at: tuple[Index | None, ...], padded: tuple[int, ...], lane: str
    ) -> _Route:
        """Works out an address, but for the positions that are data and so are None here."""
        indices, strides = self.indices, index.row_major_strides(shape)
        guarded: list[_AddressLink] = []
        plain: list[Index] = []
        masks: list[tuple[Index, Index]] = []
        for axis, (position, size) in enumerate(zip(at, shape, strict=True)):
            if position is None:
                continue
            if axis not in padded or indices.is_inside(position, size):
                plain.append(position * strides[axis])
            elif lane in index.variables(position):
                masks.append((position, size))
                plain.append(position * strides[axis])
            else:
                guarded.append(indices.remembered(self._guarded, position, size, strides[axis]))
        links, constant, across = indices.remembered(self._unguarded, tuple(plain), lane)
        return _Route(sorted([*links, *guarded], key=itemgetter(0)), constant, across, masks)

    def _guarded(self, position: Index, size: Index, stride: Index) -> _AddressLink:
        reach = index.Interval(0, index.bounds((size - 1) * stride).high)
        return _AddressLink(
            self.indices.depth(position), position * stride, (position, size), reach
        )

    def _unguarded(
        self, steps: tuple[Index, ...], lane: str
    ) -> tuple[list[_AddressLink], int, Index]:
        """Cuts a sum into a link for each depth, its constant, and the part that has the lane."""
        offset, constant = index.without_constant(index.rejoin(index.total(steps)))
        by_depth: dict[int, list[Index]] = defaultdict(list)
        for term in index.addends(offset):
            by_depth[-1 if lane in index.variables(term) else self.indices.depth(term)].append(term)
        across = index.total(by_depth.pop(-1, []))
        return [_AddressLink(n, index.total(x)) for n, x in by_depth.items()], constant, across

    def _address(self, access: Access, is_load: bool) -> _Address:
        """Most points of a tile differ only by a constant, and so share one route."""
        function, indices, element = self.function, self.indices, access.element
        lane = access.lanes.number if access.lanes else ""
        strides, constant = index.row_major_strides(access.shape), 0
        at: list[Index | None] = []
        lookups: list[Value] = []
        for axis, (position, stride) in enumerate(zip(access.at, strides, strict=True)):
            if isinstance(position, Value):
                lookups.append(
                    function.binary("mul", function.as_index(position), indices.value(stride))
                )
                at.append(None)
            elif isinstance(stride, int) and axis not in access.padded:
                rest, steps = index.without_constant(position)
                constant += steps * stride
                at.append(rest)
            else:
                at.append(position)
        route = indices.remembered(self._route, access.shape, tuple(at), access.padded, lane)
        links, across = route.links, route.across
        if constant := constant + route.constant:  # It comes last, to fold into the instruction.
            links = [*links, _AddressLink(function.depth, constant)]
        mask = None
        for position, size in route.masks:
            mask = function.both(mask, indices.is_below(position, size))
        pointer, pending = self._follow(access, links, None if lookups else across)
        scattered = []
        for offset in lookups:
            if lanes_of(offset) is None:
                pointer = function.advance(pointer, offset, element)
            else:
                scattered.append(offset)

        if across == 0 and not scattered:
            # The lanes that a padded index turns off have no address of their own to differ in.
            assert mask is None
            is_busy = access.lanes is None or indices.at_most(1, access.lanes.active)
            if not (is_busy or (is_load and self._always_inside(access))):
                pending = function.both(pending, self.any_active(access.lanes))
            return _Address(pointer, None, pending)
        assert access.lanes is not None
        mask = function.both(mask, pending)
        if across == index.variable(lane) and not scattered:
            is_full = indices.at_most(access.lanes.width, access.lanes.active)
            if not (is_full or (is_load and self._row_holds_every_lane(access))):
                mask = function.both(mask, self.mask(access.lanes))
            return _Address(pointer, access.lanes.width, mask)
        width, mask = access.lanes.width, function.both(mask, self.mask(access.lanes))
        if not scattered and (pattern := indices.remembered(LanePattern.of, across, lane, width)):
            size = access.dtype.itemsize
            if pattern.can_load(size, mask is not None) if is_load else pattern.can_store(size):
                return _Address(pointer, width, mask, pattern)
        offsets = indices.value(across)
        for offset in scattered:
            offsets = function.binary("add", offsets, offset)
        return _Address(function.advance(pointer, offsets, element), width, mask)

    def _follow(
        self, access: Access, links: Sequence[_AddressLink], tail: Index | None
    ) -> tuple[Value, Value | None]:
        """Returns the pointer after all the links, and any guard that no fill array replaces.

        `tail` is what will be added to the pointer afterwards, or None if that is data.
        """
        function, indices, element = self.function, self.indices, access.element
        pointer, pending, most = access.base, None, MAX_PADDING
        if indices.linkage.is_board:
            most = MAX_BOARD_PADDING_BYTES // access.dtype.itemsize

        def step() -> Value:
            return function.advance(pointer, indices.value(link.offset), element)

        for position, link in enumerate(links):
            # One buffer may be read in words and in elements.
            pointer = function.once((pointer, link.offset, element), step, link.depth)
            if link.guard is not None:
                pending = self._both(pending, indices.is_below(*link.guard), link.depth)
            if pending is None or tail is None:
                continue
            low, high = indices.remembered(self._reach, tuple(links[position + 1 :]), tail)
            if high - low < most:
                fill = self._fill_array(access, int(low), int(high))
                pointer, pending = self._choose(pending, pointer, fill, link.depth), None
        return pointer, pending

    def _reach(self, links: Sequence[_AddressLink], tail: Index) -> tuple[float, float]:
        """Bounds the distance that a pointer has moved, after any number of these steps."""
        bounds = self.indices.bounds
        reaches = [*(link.reach or bounds(link.offset) for link in links), bounds(tail)]
        return sum([min(x.low, 0) for x in reaches]), sum([max(x.high, 0) for x in reaches])

    def _both(self, a: Value | None, b: Value, depth: int) -> Value:
        function = self.function
        return function.once((a, b), lambda: function.binary("and", a, b), depth) if a else b

    def _choose(self, inside: Value, pointer: Value, fill: Value, depth: int) -> Value:
        function = self.function
        return function.once(
            (inside, pointer, fill), lambda: function.select(inside, pointer, fill), depth
        )

    def _fill_array(self, access: Access, low: int, high: int) -> Value:
        """A pointer around which offsets from `low` to `high` all give the fill value."""
        function, element, fill = self.function, access.element, access.fill
        start = function.address_of(self.indices.linkage.filled(fill, element, high - low + 1))
        return function.once((start, -low), lambda: function.advance(start, -low, element), 0)

    def _always_inside(self, access: Access) -> bool:
        return all(
            not isinstance(position, Value) and self.indices.is_inside(position, size)
            for position, size in zip(access.at, access.shape, strict=True)
        )

    def _row_holds_every_lane(self, access: Access) -> bool:
        """Whether the unused lanes lie inside the buffer too, as at a packed panel's end."""
        *outer, last = access.at
        assert access.lanes is not None
        moving = index.variables(*(x for x in outer if not isinstance(x, Value)))
        if isinstance(last, Value) or access.lanes.number in moving:
            return False
        if self.indices.at_most(1, access.lanes.active):
            return self.indices.is_inside(last, access.shape[-1])
        return self._always_inside(access)


@cache
def stored_type(dtype: DType) -> Type:
    return i8 if dtype.kind == "b" else scalar_type(dtype)
