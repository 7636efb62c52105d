"""While. One trial iteration shows what each variable is, and the loop takes a form to suit:

1. If the variables keep their shapes: `nn.for` if the condition only compares counters with limits,
   or else `nn.while`. A list that the loop only writes to is not carried, but is a `Journal`.
2. If they keep their ranks: the same, with sizes and lists carried too.
3. Unrolled, if the number of iterations is a constant.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, constant, size_value, stack
from nnopt.dialects.nn.control_builder import ShapeChangeError, repeat, trace_block
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.context import VariesInLoopError
from nnopt.importers.loops import MAX_UNROLLED, Header, rolled_or_unrolled, run_time_loop
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.counting import Bound, InductionVariable, bounds_in, trip_count
from nnopt.importers.tensorflow.lists import ContentsNeededError, Journal, TensorList
from nnopt.importers.tensorflow.ops.control import truth
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.values import (
    Function,
    Value,
    as_list,
    as_tensor,
    available,
    stacked,
)


@converts(
    "While",
    "StatelessWhile",
    takes=Takes.ANYTHING,
    ignores=["output_shapes", "parallel_iterations"],
)
def while_loop(node: Node, inputs: list[Value], *, cond: Function, body: Function) -> list[Value]:
    if len(cond.results) != 1 or len(body.results) != len(inputs):
        raise ModelError("its functions must give one condition, and each of the loop's variables")
    live, added = set[int](), cond.reads([0]) | node.used_outputs
    cond.check(len(inputs), [0])
    body.check(len(inputs), added)
    added |= body.reads([])
    while added:
        live |= added
        added = body.reads(added) - live
    loop = _Loop(node, cond, body, sorted(live - body.unchanged))
    flag = loop.goes_on(inputs)
    if node.peek(flag) == 0:
        return inputs
    plan = _LoopPlan(loop, list(inputs))
    try:
        plan.settle()
        return plan.counted() if plan.bounds else plan.open_ended(flag)
    except (ShapeChangeError, VariesInLoopError):
        pass
    return rolled_or_unrolled(
        node.context, partial(plan.growing, inputs, flag), partial(loop.unrolled, inputs)
    )


@dataclass(frozen=True)
class _Loop:
    node: Node
    cond: Function
    body: Function
    varying: Sequence[int]
    """The positions of the variables that change and are needed."""

    def goes_on(self, values: Sequence[Value], number: Tensor | None = None) -> Tensor:
        return truth(self.cond(values, [0], number)[0])

    def advanced(self, values: Sequence[Value], number: Tensor) -> list[Value]:
        results, following = self.body(values, self.varying, number), list(values)
        for position in self.varying:
            following[position] = results[position]
        return following

    def ignores_shapes(self, positions: Iterable[int]) -> bool:
        """Whether, of the variables that change, the condition and these read only these."""
        own = set(positions)
        return own.issuperset((self.cond.reads([0]) | self.body.reads(own)) & {*self.varying})

    def unrolled(self, values: list[Value]) -> list[Value]:
        role = "number of iterations of a loop that must be unrolled"
        for number in range(MAX_UNROLLED):
            if not self.node.value(self.goes_on(values), role):
                return values
            values = self.advanced(values, constant(number, nn.COUNTER.dtype))
        raise UnsupportedError(f"the {role} may be at most {MAX_UNROLLED}")


@dataclass(frozen=True)
class _Writes:
    """How each iteration writes to a list."""

    appends: bool
    grows: bool
    at_iteration_number: bool

    def rows(self, journal: Journal) -> list[Tensor]:
        entries = journal.entries
        if self.at_iteration_number:
            return [entries[0].item]
        items = stack([entry.item for entry in entries])
        positions = [entry.position for entry in entries if entry.position is not None]
        return [items] if self.appends else [items, stack(positions)]

    def applied(self, node: Node, before: TensorList, stacks: Iterator[Tensor]) -> TensorList:
        items = next(stacks)
        if self.at_iteration_number:
            return before.covered(items, self.grows)
        if self.appends:
            return before.extended(
                items.reshape([index.product(items.shape[:2]), *items.shape[2:]])
            )
        return before.written(node, next(stacks), items, self.grows)


@dataclass
class _LoopPlan:
    """Says whether each loop variable is carried, counted, or kept as a journal."""

    loop: _Loop
    initial: list[Value]
    journaled: dict[int, _Writes | None] = field(init=False)
    counters: dict[int, InductionVariable] = field(default_factory=dict)
    bounds: list[Bound] = field(default_factory=list)
    is_settled: bool = False

    def __post_init__(self) -> None:
        lists = {n: available(self.initial[n]) for n in self.loop.varying}
        # A list of one item, such as Keras's last output, is cheaper to carry than to stack.
        self.journaled = {
            n: None for n, x in lists.items() if isinstance(x, TensorList) and x.length != 1
        }

    def carried(self) -> dict[int, Tensor]:
        """Return the initial loop-carried tensors. A list that is still unwritten has none."""
        found = {n: _tensor_of(self.initial[n]) for n in self.loop.varying}
        skipped = self.journaled.keys() | self.counters.keys()
        return {n: x for n, x in found.items() if x is not None and n not in skipped}

    def values(self, carried: Sequence[Tensor]) -> list[Value]:
        values = list(self.initial)
        for position, tensor in zip(self.carried(), carried, strict=True):
            values[position] = _holding(values[position], tensor)
        for position in self.journaled:
            values[position] = Journal((id(self), position))
        return values

    # The trial

    def settle(self) -> None:
        while not self.is_settled:
            carried = self.carried()
            first_rows: dict[int, Tensor] = {}
            try:
                types = [nn.COUNTER, *(x.value.type for x in carried.values())]
                trace_block(types, partial(self._trial, first_rows)).erase(safe_erase=False)
            except ContentsNeededError as error:
                origins = {(id(self), position): position for position in self.journaled}
                if error.origin not in origins:
                    raise
                del self.journaled[origins[error.origin]]
            for position, rows in first_rows.items():
                unwritten = as_list(self.initial[position])
                self.initial[position] = unwritten.with_contents(
                    unwritten.ready_for(rows.shape[1:])
                )

    def _trial(self, first_rows: dict[int, Tensor], number: Tensor, *args: Tensor) -> list[Tensor]:
        """Either settle the plan, or find a list that must be carried after all."""
        loop, carried = self.loop, self.carried()
        before = self.values(args)
        flag = loop.goes_on(before)
        can_count = not nn.has_checks(number.value.owner)  # A counted loop drops its condition.
        after = loop.advanced(before, number)
        for position in set(loop.varying).difference(self.journaled):
            if (rows := _tensor_of(after[position])) is not None and position not in carried:
                first_rows[position] = rows
        inner = nn.symbols_bound_in(number.value.owner)
        if inner & index.symbols(*(n for rows in first_rows.values() for n in rows.shape[1:])):
            raise ShapeChangeError("the elements of a list differ in shape")
        if first_rows:
            return []
        counters = {
            position: counter
            for (position, start), arg in zip(carried.items(), args, strict=True)
            if isinstance(following := after[position], Tensor)
            if (counter := InductionVariable.of(loop.node, start, arg, following))
        }
        by_tensor = {as_tensor(before[n], "counter"): counter for n, counter in counters.items()}
        numbers = {x for x, counter in by_tensor.items() if counter.is_iteration_number}
        self.journaled = {n: _writes(before[n], after[n], numbers) for n in self.journaled}
        self.bounds = bounds_in(loop.node, flag, by_tensor) if can_count else []
        self.counters = counters if self.bounds else {}
        self.is_settled = True
        return []

    # The forms

    def counted(self) -> list[Value]:
        def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
            return self._results(self._advanced(number, carried))

        count = trip_count(self.loop.node, self.bounds)
        values = self._final(repeat(count, list(self.carried().values()), step))
        return self._with_counters(values, size_value(count))

    def open_ended(self, flag: Tensor) -> list[Value]:
        def step(number: Tensor, *carried: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            following = self._advanced(number, carried)
            results, count = self._results(following), len(carried)
            return self.loop.goes_on(following, number), results[:count], results[count:]

        header, initial = Header(self.loop.node, None, flag), list(self.carried().values())
        return self._final(run_time_loop(header, initial, step, grows=False))

    def growing(self, inputs: Sequence[Value], flag: Tensor) -> list[Value]:
        """Carry every variable, as its shape may change. Lists are then updated in place."""
        loop, positions = self.loop, self.loop.varying
        # The trial has seen only the first iteration's shapes.
        is_counted = bool(self.bounds) and loop.ignores_shapes(self.counters)

        def among_inputs(carried: Sequence[Value]) -> list[Value]:
            found = dict(zip(positions, carried, strict=True))
            return [found.get(position, x) for position, x in enumerate(inputs)]

        def step(number: Tensor, *carried: Value) -> tuple[Tensor, list[Value], list[Tensor]]:
            following = loop.advanced(among_inputs(carried), number)
            again = flag if is_counted else loop.goes_on(following, number)
            return again, [available(following[n]) for n in positions], []

        trips = size_value(trip_count(loop.node, self.bounds)) if is_counted else None
        header = Header(loop.node, trips, None if is_counted else flag)
        initial = [available(inputs[n]) for n in positions]
        return among_inputs(run_time_loop(header, initial, step, grows=True))

    def _with_counters(self, values: list[Value], number: Tensor) -> list[Value]:
        counters = self.counters
        return [counters[n].after(number) if n in counters else x for n, x in enumerate(values)]

    def _advanced(self, number: Tensor, carried: Sequence[Tensor]) -> list[Value]:
        following = self.loop.advanced(self._with_counters(self.values(carried), number), number)
        for position, before in zip(self.carried(), carried, strict=True):
            if (after := _tensor_of(following[position])) is not None:
                kept = _conformed(self.loop.node, after, before)
                following[position] = _holding(following[position], kept)
        return following

    def _results(self, values: Sequence[Value]) -> list[Tensor]:
        results = [stacked(values[position]) for position in self.carried()]
        for position, writes in self.journaled.items():
            journal = values[position]
            if not isinstance(journal, Journal) or bool(journal.entries) != bool(writes):
                raise ShapeChangeError("the loop does not always write to a list in the same way")
            results += writes.rows(journal) if writes else []
        return results

    def _final(self, results: Sequence[Tensor]) -> list[Value]:
        count = len(self.carried())
        values, stacks = self.values(results[:count]), iter(results[count:])
        for position, writes in self.journaled.items():
            before = as_list(self.initial[position])
            values[position] = writes.applied(self.loop.node, before, stacks) if writes else before
        return values


def _tensor_of(value: Value) -> Tensor | None:
    if isinstance(found := available(value), Tensor):
        return found
    if found.ragged:
        raise ShapeChangeError("the elements of a list differ in shape")
    return found.contents.data if found.contents else None


def _holding(value: Value, tensor: Tensor) -> Value:
    return value.holding(tensor) if isinstance(value, TensorList) else tensor


def _writes(before: Value, after: Value, iteration_numbers: set[Tensor]) -> _Writes | None:
    assert isinstance(before, Journal)
    if not isinstance(after, Journal) or after.origin != before.origin:
        before.contents()
    entries = after.entries
    if len({(x.position is None, x.grows, x.item.shape) for x in entries}) > 1:
        before.contents()
    if not entries:
        return None
    in_step = len(entries) == 1 and entries[0].position in iteration_numbers
    return _Writes(entries[0].position is None, entries[0].grows, in_step)


def _conformed(node: Node, after: Tensor, before: Tensor) -> Tensor:
    """Give `after` the shape of `before`, if they differ only by broadcasting of dynamic sizes.

    A state of `n` rows that is added to an input of `m` rows has the larger number of them. The
    loop keeps `n`, and checks when it runs that this is right.
    """

    def is_broadcast(new: Index, old: Index) -> bool:
        symbols, own = index.symbols(new), index.symbols(old)
        if (
            not own
            or not own < symbols
            or (symbols - own) & node.context.data_dependent_sizes.keys()
        ):
            return new == old
        samples = [dict.fromkeys(symbols, size) for size in (1, 1009, 4096)]
        return all(index.bind_symbols(new, x) == index.bind_symbols(old, x) for x in samples)

    if after.rank == before.rank and all(map(is_broadcast, after.shape, before.shape)):
        return with_shape(after, before.shape, "variable")
    return after
