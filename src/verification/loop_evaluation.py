"""Running a module at the `loop` stage in NumPy, which tells a wrong loop from wrong machine code.

All the iterations of an axis run at once, unless it is `ordered`. Each such axis takes a new first
array axis, so values broadcast. Where an extent varies, a mask switches off the points past it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import U8, Array
from nnopt.dialects.index import Index, static_size
from nnopt.dialects.index.evaluation import evaluate
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import InputError, UnsupportedError

MAX_POINTS = 1 << 27
"""The most elements that one array may hold."""


def evaluate_program(
    module: ModuleOp, inputs: Sequence[Array], sizes: Mapping[str, int]
) -> dict[str, Array]:
    program = loop.ProgramOp.within(module)
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, loop.KernelOp)}
    axes = {name: x.axis for x in states_of(module) for name in (x.input, x.output) if x.axis}
    inputs = [
        np.moveaxis(x, axes[name], 0).copy() if name in axes else x
        for name, x in zip(program.inputs.value, inputs, strict=True)
    ]
    run = _LoopProgram(
        kernels, {**sizes, **FIRST_RUN}, dict(zip(program.args, inputs, strict=False))
    )
    outputs = program.args[len(inputs) :]
    for output in outputs:
        if index.symbols(*loop.buffer_type(output).shape) <= sizes.keys():
            run.buffers[output] = _unwritten(output, run.sizes)
    with np.errstate(all="ignore"):
        run.block(program.body.block)
    results = zip(program.outputs.value, (run.buffers[x] for x in outputs), strict=True)
    return {name: np.moveaxis(x, 0, axes[name]) if name in axes else x for name, x in results}


def _shape(buffer: SSAValue, sizes: Mapping[str, int]) -> list[int]:
    return [static_size(size, sizes) for size in loop.buffer_type(buffer).shape]


def _unwritten(buffer: SSAValue, sizes: Mapping[str, int], copies: Sequence[int] = ()) -> Array:
    """Allocates memory of all ones, which is NaN in a float, so reading it too early shows."""
    shape, dtype = [*copies, *_shape(buffer, sizes)], loop.buffer_type(buffer).dtype
    _check_size(shape)
    filler = 1 if dtype.kind == "b" else 255
    return np.full(math.prod(shape) * dtype.itemsize, filler, U8).view(dtype).reshape(shape)


def _apart(call: loop.CallOp, args: Sequence[Array]) -> Iterator[Array]:
    """Copies the operands that the result overlaps, since iterations run in another order here."""
    for buffer, array in zip(call.args, args, strict=True):
        is_other = loop.underlying(buffer) is not loop.underlying(call.args[-1])
        yield array.copy() if is_other and np.may_share_memory(array, args[-1]) else array


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_POINTS or len(shape) > 30:
        raise UnsupportedError("the kernel is too large to evaluate in NumPy")


@dataclass
class _LoopProgram:
    kernels: Mapping[str, loop.KernelOp]
    sizes: dict[str, int]
    buffers: dict[SSAValue, Array]
    arena: Array | None = None

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.op(op, [] if isinstance(op, loop.AliasOp) else [*map(self.contents, op.operands)])

    def contents(self, buffer: SSAValue) -> Array:
        """Aliases are made at each use, because the memory behind them may have moved."""
        if (memory := self.buffers.get(loop.underlying(buffer))) is None:
            return np.empty(0)
        shape = _shape(buffer, self.sizes)
        return memory.reshape(-1)[: math.prod(shape)].reshape(shape)

    def op(self, op: Operation, args: list[Array]) -> None:
        match op:
            case loop.ConstantOp():
                self.buffers[op.result] = np.asarray(op.value.data.array, order="C")
            case loop.AllocOp():
                self.buffers[op.result] = self.allocate(op)
            case loop.ViewOp():
                pass
            case loop.ResizeOp():
                self.reserve(op)
            case loop.AssignOp():
                self.sizes |= {name: static_size(n, self.sizes) for name, n in op.sizes.items()}
            case loop.RequireOp():
                if static_size(op.zero.data, self.sizes):
                    raise InputError(op.message.data)
            case loop.CallOp():
                kernel = self.kernels[op.callee.data]
                values = dict(zip(kernel.args, _apart(op, args), strict=True))
                _Kernel(self.sizes, values, {}).block(kernel.body.block, _Points({}))
            case loop.CopyOp():
                args[1][int(args[2]) if op.row else ...] = args[0]
            case loop.PublishOp():
                self.buffers[op.output] = args[0]
            case loop.BindOp():
                if args[0] < 0:
                    raise InputError(op.message.data)
                self.sizes[op.sym.data] = int(args[0])
            case loop.IfOp():
                self.block((op.if_true if args[0] else op.if_false).block)
            case loop.WhileOp():
                while args[0]:
                    self.block(op.body.block)
            case loop.RepeatOp():
                for step in range(static_size(op.count.data, self.sizes)):
                    args[0][...] = step
                    self.block(op.body.block)
            case _:
                raise UnsupportedError(f"{op.name} has no meaning in NumPy")

    def allocate(self, op: loop.AllocOp) -> Array:
        """Planned buffers share one arena, so a wrong plan gives wrong results here too."""
        if op.offset is None:
            return _unwritten(op.result, self.sizes)
        if self.arena is None:
            *_, program = loop.ancestors(op)
            planned = (x for x in program.walk() if isinstance(x, loop.AllocOp))
            self.arena = np.zeros(max(self.span(alloc).stop for alloc in planned), U8)
        memory = self.arena[self.span(op)].view(loop.buffer_type(op.result).dtype)
        return memory.reshape(_shape(op.result, self.sizes))

    def reserve(self, op: loop.ResizeOp) -> None:
        memory = loop.underlying(op.source)
        if (held := self.buffers[memory]).size < math.prod(_shape(op.result, self.sizes)):
            self.buffers[memory] = larger = _unwritten(op.result, self.sizes, [2]).reshape(-1)
            larger[: held.size] = held.reshape(-1)

    def span(self, op: loop.AllocOp) -> slice:
        if op.offset is None:
            return slice(0, 0)
        start = static_size(op.offset.data, self.sizes)
        return slice(start, start + static_size(loop.buffer_type(op.result).bytes, self.sizes))


@dataclass(frozen=True)
class _Points:
    """The iterations that are running."""

    variables: Mapping[str, Array]
    grid: tuple[Array, ...] = ()
    """The numbers along each array axis, innermost loop first."""
    masks: tuple[Array, ...] = ()

    def any_has(self, condition: Array) -> bool:
        return bool(
            condition.any() and functools.reduce(np.logical_and, self.masks, condition).any()
        )

    def widened(self, name: str, extent: Array) -> _Points:
        count = max(int(extent.max(initial=0)), 0)
        if count == 1:
            return self.at(name, 0, extent)
        numbers = np.arange(count).reshape(count, *[1] * len(self.grid))
        return replace(self.at(name, numbers, extent), grid=(numbers, *self.grid))

    def at(self, name: str, position: Array | int, extent: Array) -> _Points:
        inside = np.asarray(position < extent)
        masks = self.masks if inside.all() else (*self.masks, inside)
        return _Points({**self.variables, name: np.asarray(position)}, self.grid, masks)


@dataclass
class _Kernel:
    sizes: Mapping[str, int]
    values: dict[SSAValue, Array]
    owners: dict[SSAValue, tuple[Array, ...]]
    """Each iteration has its own copy of a buffer that is allocated inside it."""

    def block(self, block: Block, points: _Points, skipped: Operation | None = None) -> None:
        for op in block.ops:
            if op is not skipped and not isinstance(
                op, loop.YieldOp | loop.PrefetchOp | loop.WaitOp
            ):
                result = self.op(op, points)
                if result is not None:
                    self.values[op.results[0]] = result

    def index(self, value: Index, points: _Points) -> Array:
        _check_size([points.variables[name].size for name in index.variables(value)])
        return evaluate(value, points.variables, self.sizes)

    def op(self, op: Operation, points: _Points) -> Array | None:
        args = [self.values[x] for x in op.operands]
        match op:
            case loop.ForOp():
                self.nest(op.axes.data, points, lambda inner: self.block(op.body.block, inner))
                return None
            case loop.LetOp():
                extent = self.index(op.axes.data[0].extent, points)
                position = np.clip(args[0], 0, extent - 1)
                self.block(op.body.block, points.at(op.names[0], position, extent))
                return None
            case loop.ReduceOp():
                return self.reduce(op, points)
            case loop.IterateOp():
                return self.iterate(op, points)
            case loop.AllocOp():
                self.owners[op.result] = points.grid
                return _unwritten(op.result, self.sizes, [len(axis) for axis in points.grid])
            case loop.LiteralOp():
                return np.asarray(op.value.data, loop.dtype_of(op.result))
            case loop.IndexOp():
                return self.index(op.value.data, points)
            case loop.ComputeOp():
                _check_size(np.broadcast_shapes(*(arg.shape for arg in args)))
                primitive, dtype = PRIMITIVES[op.function.data], loop.dtype_of(op.result)
                return np.asarray(primitive.numpy(*args, *[dtype] * primitive.converts), dtype)
            case loop.ChooseOp():
                position = self.index(op.position.data, points)
                return np.select([position == n for n in range(len(args))], args, args[-1])
            case loop.CheckOp():
                extent = self.index(op.extent.data, points)
                outside = (args[0] < -extent) | (args[0] >= extent)
                if points.any_has(outside):
                    raise InputError("an index is out of range")
                return np.where(outside, 0, np.where(args[0] < 0, args[0] + extent, args[0]))
            case loop.LoadOp():
                at, padding = self.positions(op, points)
                buffer = self.values[op.buffer]
                found = np.asarray(buffer[at]) if buffer.size else np.zeros((), buffer.dtype)
                if op.fill is None:
                    return found
                return np.where(padding, np.asarray(op.fill.data, buffer.dtype), found)
            case loop.StoreOp():
                self.store(op, points)
                return None
            case loop.TransferOp():
                self.transfer(op, points)
                return None
        raise UnsupportedError(f"{op.name} has no meaning in NumPy")

    def iterate(self, op: loop.IterateOp, points: _Points) -> Array:
        self.values[op.carried] = self.values[op.initial]
        for _ in range(op.count.data):
            self.block(op.body.block, points, skipped=op.advance)
            if not self.values[op.advance.moving].any():
                break
            self.values[op.carried] = self.values[op.advance.following]
        return self.values[op.carried]

    def nest(
        self, axes: Sequence[loop.Axis], points: _Points, body: Callable[[_Points], None]
    ) -> None:
        if not axes:
            return body(points)
        axis, extent = axes[0], self.index(axes[0].extent, points)
        if axis.kind == loop.AxisKind.ORDERED:
            for step in range(extent.max(initial=0)):
                self.nest(axes[1:], points.at(axis.name, step, extent), body)
        elif (extent > 0).any():
            self.nest(axes[1:], points.widened(axis.name, extent), body)
        return None

    def positions(self, op: loop.AccessOp, points: _Points) -> tuple[tuple[Array, ...], Array]:
        """Returns indices that are in bounds, and a mask of those that stand for padding."""
        lookups, at = iter(op.lookups), list(self.owners.get(op.buffer, ()))
        padding: Array = np.asarray(False)
        for position, size in zip(op.at.data, _shape(op.buffer, self.sizes), strict=True):
            given = position.index
            found = self.values[next(lookups)] if given is None else self.index(given, points)
            outside = (found < 0) | (found >= size)
            if position.padded:
                padding = padding | outside
            elif points.any_has(outside):
                raise InputError(f"{op.name} reaches outside {loop.buffer_type(op.buffer).data}")
            at.append(np.where(outside, 0, found))
        _check_size(np.broadcast_shapes(*(axis.shape for axis in at)))
        return tuple(at), np.asarray(padding)

    def store(self, op: loop.StoreOp, points: _Points) -> None:
        buffer, (at, _) = self.values[op.buffer], self.positions(op, points)
        running = functools.reduce(np.logical_and, points.masks, np.asarray(True))
        running, value, *picks = np.broadcast_arrays(
            running, self.values[op.value], np.asarray(0), *at
        )
        buffer[None][tuple(pick[running] for pick in picks)] = value[running]

    def transfer(self, op: loop.TransferOp, points: _Points) -> None:
        """The copy is made at once. Its loops are ordered, so each index is one number."""
        if op.when is not None and self.index(op.when.data, points) <= 0:
            return
        sizes, lookups = [int(self.index(x, points)) for x in op.sizes.data], iter(op.lookups)
        at = [
            self.values[next(lookups)] if p.index is None else self.index(p.index, points)
            for p in op.at.data
        ]

        def box(buffer: SSAValue, starts: Sequence[Array]) -> Array:
            lengths = [1] * (len(starts) - len(sizes)) + sizes
            cuts = (slice(int(x), int(x) + n) for x, n in zip(starts, lengths, strict=True))
            where: tuple[slice | EllipsisType, ...] = (*cuts, ...)
            return self.values[buffer][where]

        far, near = (
            box(op.buffer, at),
            box(op.tile, [self.index(x, points) for x in op.tile_at.data]),
        )
        if not far.size == near.size == math.prod(sizes):
            raise InputError(f"{op.name} reaches outside its buffers")
        to, source = (near, far) if isinstance(op, loop.FetchOp) else (far, near)
        to[...] = source.reshape(to.shape)

    def reduce(self, op: loop.ReduceOp, outer: _Points) -> Array:
        dtype, function = loop.dtype_of(op.result), op.function.data
        total = start = np.asarray(REDUCTIONS[function](dtype), dtype)
        last = op.term.owner
        # Written out, the products of a convolution would not fit in memory.
        is_product = (
            function == "add" and isinstance(last, loop.ComputeOp) and last.function.data == "mul"
        )
        product = last if is_product and last is op.body.block.ops.last.prev_op else None  # type: ignore[union-attr]

        def body(points: _Points) -> None:
            nonlocal total
            assert product is None or isinstance(product, Operation)
            self.block(op.body.block, points, product)
            rank, own = len(points.grid), len(points.grid) - len(outer.grid)
            whole = (*map(len, points.grid[:own]), *[1] * (rank - own))
            parts = [self.values[x] for x in (product.operands if product else [op.term])]
            for mask in points.masks[len(outer.masks) :]:
                parts = [np.where(mask, part, start) for part in parts]
            parts = [np.broadcast_to(x, np.broadcast_shapes(x.shape, whole)) for x in parts]
            if product is None:
                combine = PRIMITIVES[function].numpy
                assert isinstance(combine, np.ufunc)
                total = np.asarray(combine.reduce(parts[0], tuple(range(own)), dtype))
            else:
                total = _contract(parts, own)

        self.nest(op.axes.data, outer, body)
        return total


def _contract(operands: Sequence[Array], summed: int) -> Array:
    """Contracts the operands over their first axes."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    _check_size(shape[summed:])
    labelled: list[object] = []
    for operand in operands:
        labelled += [operand.squeeze(), [axis for axis, n in enumerate(operand.shape) if n != 1]]
    kept = [axis for axis in range(summed, len(shape)) if shape[axis] != 1]
    total = np.einsum(*labelled, kept, optimize=True)  # type: ignore[call-overload]
    return np.asarray(total).reshape(shape[summed:])
