"""Rebuilds a formula from whole-tensor ops, node by node. `fuse` joins them up again.

A node with no such op, as a read at `i * j` is, stays an `nn.generic` of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

from nnopt.dialects import formula, nn, syntax
from nnopt.dialects.dtypes import DType, kind_of, unsigned_like
from nnopt.dialects.formula import Apply, Checked, Literal, Read, Reduce, Scalar
from nnopt.dialects.index import Index
from nnopt.dialects.index.ranges import strided
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.parameters import Flag
from nnopt.transforms.raising.frames import Frame

RaiseReduction = Callable[[Reduce, Frame], Tensor | None]

_OPS = {
    kind.PRIMITIVE or kind.name.removeprefix("nn."): kind
    for kind in nn.NN.operations
    if issubclass(kind, nn.ElementwiseOp) and kind.scalar is nn.ElementwiseOp.scalar
}
_COMMUTATIVE = ("add", "mul", "max", "min")


class NoTensorError(Exception):
    """A formula is not a function of its frame's positions alone."""


class Raiser:
    def __init__(self, frame: Frame, raise_reduction: RaiseReduction) -> None:
        self.frame, self._raise_reduction = frame, raise_reduction
        self._tensors: dict[Scalar, Tensor] = {}

    def tensor(self, root: Scalar) -> Tensor:
        """Give a node's value in the frame. One that does not vary at all may have rank 0."""
        pending = [root]
        while pending:
            if (node := pending[-1]) in self._tensors:
                pending.pop()
                continue
            activation = _activation(node)
            args = [activation[1]] if activation else node.args if isinstance(node, Apply) else ()
            if missing := [arg for arg in args if arg not in self._tensors]:
                pending += reversed(missing)
                continue
            operands = [self._tensors[arg] for arg in args]
            found = builder.rebuild(activation[0], *operands) if activation else None
            self._tensors[node] = found or self._raise(node, operands) or self._generic(node)
        return self._tensors[root]

    def _raise(self, node: Scalar, operands: Sequence[Tensor]) -> Tensor | None:
        match node:
            case Literal():
                return builder.constant(syntax.rounded(node.value, node.dtype), node.dtype)
            case formula.IndexValue():
                return self._counted(node.value)
            case Checked():
                return build(nn.CheckIndexOp, self.tensor(node.position), extent=node.extent)
            case Read() if node.padding is None:
                return self._view(node)
            case Reduce():
                return self._raise_reduction(node, self.frame)
            case Apply():
                return _applied(node, *operands)
        return None

    def _generic(self, node: Scalar) -> Tensor:
        axes: formula.Axes = {}
        for axis, (position, size) in enumerate(
            zip(self.frame.positions, self.frame.sizes, strict=True)
        ):
            is_used = str(position) in node.variables
            axes[str(position) if is_used else f"unused{axis}"] = size if is_used else 1
        if not node.variables <= axes.keys():
            raise NoTensorError
        return builder.add(nn.GenericOp.computing(axes, node))[0]

    def _counted(self, value: Index) -> Tensor | None:
        if (found := strided(value)) is None:
            return None
        start, steps = found
        terms = [builder.size_value(start)] if start != 0 or not steps else []
        for name, step in steps.items():
            if (axis := self.frame.axis_of(name)) is None:
                return None
            count = self.frame.arrange(builder.iota(self.frame.sizes[axis]), [axis])
            terms.append(count if step == 1 else count * step)
        return sum(terms[1:], terms[0])

    def _view(self, read: Read) -> Tensor | None:
        """Build a read as a slice, a gather along at most one axis, and a transpose."""
        x = Tensor(read.tensor)
        lookups = [axis for axis, position in enumerate(read.at) if isinstance(position, Checked)]
        places = [
            (None, 0, 1)
            if isinstance(position, Checked) or size == 1
            else self.frame.locate(position)
            for position, size in zip(read.at, x.shape, strict=True)
        ]
        found = [place for place in places if place is not None]
        if len(found) < len(places) or len(lookups) > 1:
            return None
        axes, starts, steps = [x[0] for x in found], [x[1] for x in found], [x[2] for x in found]
        sizes = [1 if to is None else self.frame.sizes[to] for to in axes]
        for axis in lookups:
            sizes[axis] = x.shape[axis]
        is_whole = tuple(sizes) == x.shape and all(n == 0 for n in starts) and {*steps} <= {1}
        while is_whole and not lookups and isinstance(op := x.value.owner, nn.BroadcastOp):
            x = Tensor(op.input)  # The ops that read it broadcast by themselves.
        if is_whole:
            x = x.reshape((1,) * (len(sizes) - x.rank) + x.shape)
        else:
            x = build(nn.SliceOp, x, starts=tuple(starts), sizes=tuple(sizes), steps=tuple(steps))
        for axis in lookups:
            positions = self.tensor(read.children[0].children[0])
            varying = [to for to, size in enumerate(positions.shape) if size != 1]
            if {*varying} & {*axes}:
                return None
            x = x.take(positions.reshape(positions.shape[to] for to in varying), axis)
            axes[axis : axis + 1] = varying
        used = [to for to in axes if to is not None]
        return self.frame.arrange(x, axes) if len({*used}) == len(used) else None


def _applied(node: Apply, *x: Tensor) -> Tensor | None:
    match node.function:
        case "cast":
            return x[0].cast(node.dtype)
        case "bitcast":
            return x[0].bitcast(node.dtype)
        case "fma":
            return x[0] * x[1] + x[2]
        case "copysign":
            size, sign = (y.bitcast(unsigned_like(node.dtype)) for y in (abs(x[0]), x[1]))
            return (size | (sign & 1 << 8 * node.dtype.itemsize - 1)).bitcast(node.dtype)
        case "fmax" if isinstance(bound := node.args[1], Literal) and not math.isnan(bound.value):
            return builder.where(x[0] > x[1], *x)
        case "fmax":
            return builder.where((x[0] > x[1]) | ~builder.equal(x[1], x[1]), *x)
    return build(_OPS[node.function], *x) if node.function in _OPS else None


def _activation(node: Scalar) -> tuple[nn.UnaryOp, Scalar] | None:
    """Find an activation whose formula the node is, and give it with its argument."""
    if not isinstance(node, Apply) or kind_of(node.dtype) != "f":
        return None
    for op, template in _templates(node.dtype):
        if (x := _matched(template, node, None)) is not None:
            return op, x
    return None


@cache
def _templates(dtype: DType) -> list[tuple[nn.UnaryOp, Scalar]]:
    gelus = (nn.GeluOp.create(properties={"approximate": Flag(x)}) for x in (False, True))
    ops = [nn.ReluOp.create(), nn.SigmoidOp.create(), *gelus]
    return [(op, op.scalar(Scalar(dtype))) for op in ops]


def _matched(template: Scalar, node: Scalar, x: Scalar | None) -> Scalar | None:
    """Give what stands in a node for the template's argument, which must be `x` if that is set."""
    if not isinstance(template, Apply):
        return node if x in (None, node) else None
    if not isinstance(node, Apply) or node.function != template.function:
        return None
    for args in (node.args, node.args[::-1]) if node.function in _COMMUTATIVE else (node.args,):
        found = x
        for part, arg in zip(template.args, args, strict=True):
            if isinstance(part, Literal):
                if not isinstance(arg, Literal) or not _same_number(part, arg):
                    break
            elif (found := _matched(part, arg, found)) is None:
                break
        else:
            return found
    return None


def _same_number(a: Literal, b: Literal) -> bool:
    return syntax.rounded(a.value, a.dtype) == syntax.rounded(b.value, b.dtype)
