"""Raises a reduction to a convolution, a pool, a matrix product or a plain `nn.reduce`.

Each loop gets its role from the factors that it moves through, so the operands' layouts and the
number of loops in a role do not matter.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnopt.dialects import index, nn
from nnopt.dialects.dots import DOT_TYPES, I16
from nnopt.dialects.dtypes import I32, lowest
from nnopt.dialects.formula import Apply, Axes, Read, Reduce, Scalar
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.index.ranges import strided
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build, rebuild
from nnopt.dialects.nn.known_values import scalar_constant
from nnopt.errors import ModelError
from nnopt.transforms.matching import producer
from nnopt.transforms.raising.frames import Frame, in_memory_order, leading_read
from nnopt.transforms.raising.pointwise import NoTensorError, Raiser

_KINDS = {"add": "sum", "mul": "product", "max": "max", "min": "min", "fmax": "max"}


def raise_reduction(node: Reduce, outer: Frame) -> Tensor | None:
    """Give a reduction's value in a frame, or None if it has to stay a formula."""
    reduction = _Reduction(node, outer, outer.extents | node.axes)
    with suppress(NoTensorError, ModelError):
        body = node.body
        if node.function == "add" and isinstance(body, Apply) and body.function == "mul":
            a, b = body.args
            if found := reduction.slide(a, b) or reduction.slide(b, a) or reduction.multiply(a, b):
                return found
        return reduction.slide(body, None) or reduction.reduce()
    return None


@dataclass(frozen=True)
class _Window:
    """An axis of an image that is read at `place * stride + offset * dilation`."""

    place: str
    offset: str
    stride: int
    dilation: int
    size: Index

    @property
    def position(self) -> Index:
        return (
            index.variable(self.place) * self.stride + index.variable(self.offset) * self.dilation
        )


@dataclass(frozen=True)
class _Reduction:
    node: Reduce
    outer: Frame
    extents: Axes

    def reduce(self) -> Tensor | None:
        body, summed = self.node.body, self.node.axes
        if (lead := leading_read(body, self.extents)) is None or not self._covers(body.variables):
            return None
        names: list[str | None] = [*in_memory_order(lead, body.variables)]
        if len(lead.at) - lead.at.count(0) == len(names):  # Keep the axes as the operand has them.
            names = [None if position == 0 else names.pop(0) for position in lead.at]
        terms = self._whole(body, Frame.over(names, self.extents))
        if self.node.function == "fmax":
            terms = builder.where(builder.equal(terms, terms), terms, lowest(terms.dtype))
        axes = [axis for axis, name in enumerate(names) if name in summed]
        return self._in_outer(terms.reduce(_KINDS[self.node.function], axes), names)

    def multiply(self, a: Scalar, b: Scalar) -> Tensor | None:
        """Build `a @ b`, with the factor that holds the result's last axis on the right."""
        order = [str(position) for position in self.outer.positions]
        free = [name for name in order if (name in a.variables) != (name in b.variables)]
        moving = [name for name in free if self.extents[name] != 1]
        if not free or not moving:
            return None
        if free[-1] in a.variables:
            a, b = b, a
        lead = leading_read(a, self.extents)
        shared = a.variables & b.variables
        if lead is None or leading_read(b, self.extents) is None or not self._covers(shared):
            return None
        batch, depth = [x for x in order if x in shared], in_memory_order(lead, shared - {*order})
        rows, columns = ([name for name in free if name in x.variables] for x in (a, b))
        row_groups = [[name] for name in rows] if rows and not batch else [rows]
        left = self._grouped(a, [*row_groups, depth], batch)
        right = self._grouped(b, [depth, columns], batch)
        if right.size == index.product(right.shape[-2:]):  # These are weights that all share.
            right = right.reshape(right.shape[-2:])
        product = _product(nn.MatmulOp, left, right)
        shape = (*(self.extents[name] for name in batch), *product.shape[len(batch) :])
        return self._in_outer(product.broadcast(shape), [*batch, *rows, *columns])

    def slide(self, image: Scalar, weights: Scalar | None) -> Tensor | None:
        """Build a convolution or, without `weights`, a pool."""
        summed, lead = self.node.axes, leading_read(image, self.extents)
        if lead is None or not (windows := self._windows(lead)):
            return None
        places, offsets = [x.place for x in windows], [x.offset for x in windows]
        if weights is None and self._size(places) == 1:
            return None  # A global pool is a plain reduction.
        plain = in_memory_order(lead, image.variables - {*places, *offsets})
        others = frozenset(plain[-1:]) - summed.keys() if weights is None else weights.variables
        batch = [name for name in plain if name not in others]
        groups = [name for name in plain if name in others and name not in summed]
        depth = [name for name in plain if name in others and name in summed]
        filters = [x for x in map(str, self.outer.positions) if x in others - image.variables]
        count = self._size(groups)
        is_clean = self._covers({*offsets, *depth}) and not others.intersection(places)
        if not is_clean or len({*places, *offsets}) < 2 * len(windows):
            return None

        is_last = isinstance(lead.at[-1], Scalar) or not index.variables(lead.at[-1]) & {*offsets}
        x = self._image(image, batch, groups + depth, windows, is_last)
        parameters = {
            "strides": tuple(window.stride for window in windows),
            "dilations": tuple(window.dilation for window in windows),
            "pads": (0,) * 2 * len(windows),
            "channels_last": is_last,
        }
        shape = tuple(summed[offset] for offset in offsets)
        if self.node.function == "max" and not index.symbols(*shape):
            result = _max_pool(x, window=shape, **parameters)
        elif self.node.function != "add" or not isinstance(count, int):
            return None
        elif weights is None:
            ones = builder.full((count, 1, *shape), 1, x.dtype)
            result = build(nn.ConvOp, x, ones, groups=count, **parameters)
        elif leading_read(weights, self.extents) is None:
            return None
        else:
            w = self._grouped(weights, [groups + filters, depth, *([name] for name in offsets)])
            result = _product(nn.ConvOp, x, w, groups=count, **parameters)
        channels = groups + filters
        return self._in_outer(result, batch + (places + channels if is_last else channels + places))

    def _windows(self, read: Read) -> list[_Window]:
        windows = []
        for position, size in zip(read.at, read.shape, strict=True):
            start, steps = (not isinstance(position, Scalar) and strided(position)) or (0, {})
            names = sorted(steps, key=self.node.axes.__contains__)
            if [name in self.node.axes for name in names] == [False, True] and min(
                steps.values()
            ) > 0:
                stride, dilation = map(steps.__getitem__, names)
                count, span = self.extents[names[0]], (self.extents[names[1]] - 1) * dilation + 1
                # Cells that no window reaches stay, so that the op can absorb a pad.
                is_whole = start == 0 and (size - span) // stride + 1 == count
                length = size if is_whole else (count - 1) * stride + span
                windows.append(_Window(names[0], names[1], stride, dilation, length))
        return windows

    def _image(
        self,
        node: Scalar,
        batch: Sequence[str],
        channels: Sequence[str],
        windows: Sequence[_Window],
        is_last: bool,
    ) -> Tensor:
        plain, split = Frame.over([*batch, *channels], self.extents), len(batch)
        at = split if is_last else len(plain.sizes)
        space = tuple(window.size for window in windows)
        positions = (*plain.positions[:at], *(x.position for x in windows), *plain.positions[at:])
        x = self._whole(
            node, Frame(positions, (*plain.sizes[:at], *space, *plain.sizes[at:]), self.extents)
        )
        depth = self._size(channels)
        return x.reshape((self._size(batch), *((*space, depth) if is_last else (depth, *space))))

    def _grouped(
        self, node: Scalar, groups: Sequence[Sequence[str]], batch: Sequence[str] = ()
    ) -> Tensor:
        """Give a value with an axis for each group of loops, after those that may broadcast."""
        frame = Frame.over([*batch, *(name for group in groups for name in group)], self.extents)
        x = Raiser(frame, raise_reduction).tensor(node)
        leading = ((1,) * (len(frame.sizes) - x.rank) + x.shape)[: len(batch)]
        whole = x.broadcast(leading + frame.sizes[len(batch) :])
        return whole.reshape((*leading, *map(self._size, groups)))

    def _whole(self, node: Scalar, frame: Frame) -> Tensor:
        return Raiser(frame, raise_reduction).tensor(node).broadcast(frame.sizes)

    def _in_outer(self, x: Tensor, names: Sequence[str | None]) -> Tensor:
        axes = [self.outer.axis_of(name) for name in names]
        lost = (name for name, axis in zip(names, axes, strict=True) if axis is None)
        if any(name is not None and name not in self.node.axes for name in lost):
            raise NoTensorError
        return self.outer.arrange(
            x.reshape(1 if a is None else self.outer.sizes[a] for a in axes), axes
        )

    def _covers(self, names: Iterable[str]) -> bool:
        """Tell whether these include every loop of the reduction that has several steps."""
        return all(self.extents[name] == 1 for name in self.node.axes.keys() - {*names})

    def _size(self, names: Iterable[str]) -> Index:
        return index.product(self.extents[name] for name in names)


def _product(kind: type[nn.TensorOp], a: Tensor, b: Tensor, **parameters: Any) -> Tensor:
    small = [x for x in map(_small_integers, (a, b)) if x is not None]
    if len(small) == 2:
        return build(kind, *small, widening=True, **parameters)
    return build(kind, a, b, **parameters)


def _small_integers(x: Tensor) -> Tensor | None:
    """Give an i32 tensor in the type that it was widened from, which dot instructions take."""
    op = x.value.owner
    if x.dtype != I32 or not isinstance(op, nn.CastOp | nn.SubOp | nn.ReshapeOp | nn.TransposeOp):
        return None
    source = Tensor(op.operands[0])
    if isinstance(op, nn.CastOp):
        return source if source.dtype in DOT_TYPES else None
    if (small := _small_integers(source)) is None:
        return None
    if not isinstance(op, nn.SubOp):
        return rebuild(op, small)
    zero_point = scalar_constant(op.rhs)
    if (
        zero_point is None
        or small.shape != x.shape
        or small.dtype.itemsize > 1
        or abs(zero_point) > 255
    ):
        return None
    return small.cast(I16) - int(zero_point) if zero_point else small


def _max_pool(x: Tensor, **parameters: Any) -> Tensor:
    """A pad with the lowest value around the spatial axes is the pool's own padding."""
    pad = producer(x.value, nn.PadOp)
    if pad is not None and pad.fill.data == lowest(x.dtype):
        sides = pad.pads.data[: x.rank], pad.pads.data[x.rank :]
        space = slice(1, -1) if parameters["channels_last"] else slice(2, None)
        pads: Shape = sides[0][space] + sides[1][space]
        is_spatial = sum(n != 0 for n in pads) == sum(n != 0 for n in pad.pads.data)
        if is_spatial and all(index.at_most(0, n) for n in pads):
            return build(nn.MaxPoolOp, Tensor(pad.input), **(parameters | {"pads": pads}))
    return build(nn.MaxPoolOp, x, **parameters)
