"""Finding attention: a product, a softmax of its rows, and a product with the result.

Nothing here knows how an exporter spelled it. Scales and masks are whatever arithmetic lies
between the first product and the softmax, in any of the kernels or in one of their own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import F32
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis
from nnopt.errors import ModelError
from nnopt.lowering.analysis.contractions import operands_of
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.schedules.primitives.recomputation import recompute, scratch_stored_by
from nnopt.lowering.tile_and_fuse.calls import CallGraph, key_of, links_of
from nnopt.lowering.tile_and_fuse.kernel_writer import KernelWriter, root_of
from nnopt.lowering.tile_and_fuse.stages import ChainStage

MAX_CALLS = 5


@dataclass(frozen=True)
class Attention:
    """The parts of one attention, whose values are in terms of the axes of the last product."""

    buffers: Sequence[SSAValue]
    score: SSAValue
    value: SSAValue
    mix: loop.ReduceOp
    """The sum over the keys, in the loop that stores the result."""
    product: loop.ReduceOp
    """The sum that multiplies a query with a key."""
    batch: tuple[Axis, ...]
    """The axes of the result, besides the query and the channel."""
    sharing: tuple[Axis, ...]
    """Along these axes of the batch, keys and values stay the same, as within a group of heads."""
    query: Axis
    channel: Axis
    depth: int
    """The product of queries and keys sums this many terms."""
    zeroes_nan: bool
    """Whether weights that would be NaN are zero."""

    @staticmethod
    def of(
        buffers: Sequence[SSAValue],
        score: SSAValue,
        value: SSAValue,
        mix: loop.ReduceOp,
        zeroes_nan: bool,
    ) -> Attention | None:
        """Matches only if both sums are products of matrices with a fixed, short side."""
        nest, scores = mix.parent_op(), root_of(score)
        (product,) = editing.inner_loops(scores)
        assert isinstance(nest, loop.ForOp) and isinstance(product, loop.ReduceOp)
        if any(isinstance(op, loop.CheckOp) for op in nest.walk()):
            return None
        (key,), depth = mix.names, product.axes.data[0].extent
        used = (editing.axes_used(operand, scores) for operand in operands_of(product))
        in_queries, in_keys = sorted(used, key=lambda names: key in names)
        in_values, in_scores = (
            editing.axes_used(value, root_of(value)),
            editing.axes_used(score, scores),
        )
        queries = [x for x in nest.axes.data if x.name in in_queries - in_keys - in_values]
        channels = [x for x in nest.axes.data if x.name in in_values - in_scores]
        if not queries or len(channels) != 1 or key in in_queries or key not in in_keys & in_values:
            return None
        query = max(reversed(queries), key=lambda axis: index.size_hint(axis.extent))
        if not isinstance(depth, int) or not isinstance(channels[0].extent, int) or depth == 0:
            return None
        batch = tuple(x for x in nest.axes.data if x not in (query, *channels))
        sharing = tuple(x for x in queries if x != query)
        axes = batch, sharing, query, channels[0]
        return Attention(buffers, score, value, mix, product, *axes, depth, zeroes_nan)

    @property
    def key(self) -> Axis:
        return self.mix.axes.data[0]

    @property
    def operands(self) -> list[SSAValue]:
        """An element of a query, and one of a key."""
        scores = root_of(self.score)
        factors = operands_of(self.product)
        return sorted(factors, key=lambda x: self.key.name in editing.axes_used(x, scores))

    @property
    def store(self) -> loop.StoreOp:
        (store,) = editing.stores_in(root_of(self.mix.result))
        return store

    @staticmethod
    def stride(element: SSAValue, axis: Axis) -> Index | None:
        """Gives the step in memory along an axis, if an operand's element is one plain load."""
        if isinstance(load := element.owner, loop.LoadOp) and _is_direct(load):
            return index.stride_along(load.offset, axis.name)
        return None

    def score_at(
        self, writer: KernelWriter, product: SSAValue, query: Mapping[str, Index], key: Index
    ) -> SSAValue:
        """Writes the scaling and masking of one product of a query and a key."""
        at = {**query, self.key.name: key}
        return writer.copy(self.score, at, {self.product.result: product})

    def value_at(self, writer: KernelWriter, key: Index, channel: Index) -> SSAValue:
        return writer.copy(self.value, {self.key.name: key, self.channel.name: channel})

    def store_at(self, writer: KernelWriter, mix: SSAValue, at: Mapping[str, Index]) -> None:
        """Writes the last product's epilogue for one sum of weighted values."""
        result = writer.copy(self.store.value, at, {self.mix.result: mix})
        writer.block.add_op(store := self.store.clone({**writer.known, self.store.value: result}))
        editing.substitute(store, at, {})

    def writer(self) -> KernelWriter:
        axes = (*self.batch, self.query, self.key, self.channel, *self.product.axes.data)
        return KernelWriter(self.buffers, (axis.name for axis in axes))


def attention_chains(calls: CallGraph) -> Iterator[tuple[list[loop.CallOp], Attention]]:
    """Yields the calls of each attention, which the caller may then merge."""
    recognized: dict[Hashable, Attention | None] = {}
    for last in calls.program.calls:
        for softmax in list(calls.feeders(last)) if _contraction_in(calls.kernel_of(last)) else ():
            chain = _back_to_product(calls, [softmax, last])
            if chain is None or not calls.may_run_together(chain):
                continue
            if (key := key_of(chain)) not in recognized:
                stages = [stage for call in chain if (stage := calls.stage(call))]
                recognized[key] = _recognize(stages, links_of(chain))
            if (attention := recognized[key]) is not None:
                yield chain, attention
                break


def _back_to_product(calls: CallGraph, chain: list[loop.CallOp]) -> list[loop.CallOp] | None:
    """Extends a chain backwards, through any elementwise calls, to a matrix product."""
    for feeder in calls.feeders(chain[0]):
        kernel = calls.kernel_of(feeder)
        if _contraction_in(kernel) is not None:
            return [feeder, *chain]
        if len(list(kernel.loops())) == 1 and len(chain) < MAX_CALLS - 1:
            longer = _back_to_product(calls, [feeder, *chain])
            if longer is not None:
                return longer
    return None


def _contraction_in(kernel: loop.KernelOp) -> loop.ReduceOp | None:
    match list(kernel.loops()):
        case [loop.ForOp(), loop.ReduceOp() as total] if len(total.names) == 1:
            return total if operands_of(total) and loop.dtype_of(total.result) == F32 else None
    return None


def _recognize(stages: Sequence[ChainStage], links: Sequence[int]) -> Attention | None:
    """Matches attention on copies of the kernels, from which the new kernel then takes its ops."""
    kernels = [stage.kernel.clone() for stage in stages]
    *earlier, softmax, last = kernels
    found, mix = _softmax_input(softmax), _contraction_in(last)
    assert mix is not None
    if found is None or len(uses := editing.accesses_to(last.args[links[-1]])) != 1:
        return None
    (score, softmax_key, zeroes_nan), (weight,), (key,) = found, uses, mix.axes.data
    others = [operand for operand in operands_of(mix) if operand.owner is not weight]
    if len(others) != 1 or not weight.results[0].has_one_use() or not _is_direct(weight):
        return None
    at = dict(zip(stages[-2].result_axes, weight.indices, strict=True))
    rest = index.variables(*(x for name, x in at.items() if name != softmax_key.name))
    whole_rows = at.get(softmax_key.name) == index.variable(key.name) and key.name not in rest
    if not whole_rows or key.extent != softmax_key.extent:
        return None

    scores = loop.ForOp.of([], Block())
    score = _copy_at(score, softmax, at, scores.body.block)
    scores.body.block.add_op(end := loop.YieldOp.create(operands=[score]))
    for number in reversed(range(len(earlier))):
        loads = [
            op
            for op in editing.loads_in(scores)
            if op.buffer is kernels[number + 1].args[links[number]]
        ]
        if len(loads) != 1 or not _is_direct(loads[0]):
            return None
        _inline(stages[number], earlier[number], loads[0])
    inputs = [
        arg
        for kernel, link in zip(kernels, [None, *links], strict=True)
        for position, arg in enumerate(kernel.args[:-1])
        if position != link
    ]
    return Attention.of([*inputs, last.args[-1]], end.value, others[0], mix, zeroes_nan)


def _is_direct(access: loop.AccessOp) -> bool:
    return not access.lookups and not access.is_padded


def _copy_at(
    value: SSAValue, kernel: loop.KernelOp, at: Mapping[str | None, Index], into: Block
) -> SSAValue:
    """Compute a value of a kernel for other values of its axes."""
    copies = Block()
    copy = editing.copy_value(value, kernel, copies)
    for op in copies.ops:
        editing.rename_axes(op, "score")
        editing.substitute(op, {name: x for name, x in at.items() if name}, {})
    Rewriter.inline_block(copies, InsertPoint.at_end(into))
    return copy


def _inline(stage: ChainStage, kernel: loop.KernelOp, load: loop.LoadOp) -> None:
    """Compute an element of a kernel's result in place of loading it."""
    (store,), block = editing.stores_in(kernel), Block()
    at = dict(zip(stage.result_axes, load.indices, strict=True))
    value = _copy_at(store.value, kernel, at, block)
    Rewriter.inline_block(block, InsertPoint.before(load))
    Rewriter.replace_op(load, [], [value])


def _softmax_input(kernel: loop.KernelOp) -> tuple[SSAValue, loop.Axis, bool] | None:
    """Matches a kernel that stores `exp(x - max x) * (1 / sum exp(x - max x))`.

    Returns `x`, the row's axis, and whether NaN is stored as zero, as PyTorch does for masked rows.
    """
    try:
        for op in [op for op in kernel.loops() if not editing.inner_loops(op)]:
            if scratch_stored_by(op):
                recompute(ScheduleState(kernel, {}), op.names[0])
    except ModelError:
        return None
    (store,) = editing.stores_in(kernel)
    row = store.parent_op()
    if not isinstance(row, loop.ForOp) or len(row.names) != 1:
        return None
    (axis,), weight = row.axes.data, store.value
    match _formula(weight, axis):
        case ("select", ("xor", ("eq", a, b), 1), 0.0, kept) if a == b == kept:
            weight = _operand(weight, 2)
    match _formula(weight, axis):
        case ("mul", ("exp", ("sub", x, peak)) as power, ("div", 1.0, total)):
            value = _operand(_operand(_operand(weight, 0), 0), 0)
            same = peak == ("fmax", axis.extent, x) and total == ("add", axis.extent, power)
            if same and not any(op.regions for op in editing.sources(value, kernel)):
                return value, axis, weight is not store.value
    return None


def _operand(value: SSAValue, position: int) -> SSAValue:
    assert isinstance(value.owner, loop.ComputeOp)
    return value.owner.args[position]


def _formula(value: SSAValue, row: loop.Axis) -> Hashable:
    """A value as nested tuples, which are equal if they differ only in the name of the row."""
    op, along = value.owner, {row.name: index.variable("#row")}
    match op:
        case loop.LiteralOp():
            return op.value.data
        case loop.ReduceOp() if len(op.names) == 1:
            return op.function.data, op.axes.data[0].extent, _formula(op.term, op.axes.data[0])
        case loop.ComputeOp():
            name = op.function.data
            typed = (name, op.result.type) if name.endswith("cast") else name
            return typed, *(_formula(x, row) for x in op.args)
        case loop.LoadOp() | loop.IndexOp() | loop.ChooseOp():
            positions = tuple(index.substitute(x, along) for x in op.indices)
            fill = op.properties.get("fill")
            return op.name, positions, fill, *(_formula(x, row) for x in op.operands)
    return value
