"""The ops of `linalg`. Each result of a structured op becomes one `nn.generic`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from nnopt.dialects import formula, index, nn
from nnopt.dialects.dtypes import BOOL, WIDER, unsigned_like, widened
from nnopt.dialects.formula import Axes, Scalar, apply, index_value
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.nn.control_builder import repeat
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.linalg.bodies import Body
from nnopt.importers.linalg.formulas import generic, read, uniform
from nnopt.importers.linalg.named_ops import STRUCTURED_OPS, definition
from nnopt.importers.linalg.scalars import affine_value
from nnopt.importers.linalg.scope import LinalgScope, Value, converts
from nnopt.importers.linalg.tree import AffineMap, Op, Region


@converts(*STRUCTURED_OPS)
def structured(scope: LinalgScope, op: Op) -> list[Tensor]:
    operands = scope.operands(op)
    outputs = [scope.tensor(name) for name in op.operands[len(operands) - len(op.results) :]]
    if not outputs:
        raise ModelError("it has no result")
    found = definition(op, [len(_shape(x)) for x in operands])
    loops = Loops(scope, found.maps, operands[: -len(outputs)], outputs)
    if op.regions:
        return loops.results(_with_region(op.regions[0]))
    if (payload := found.payload) is None:
        raise ModelError("its region is missing")
    return loops.results(lambda _, args: [payload(*args)])


def _with_region(region: Region) -> Step:
    # Before MLIR 22, the region of linalg.map had no argument for the output.
    return lambda body, args: body.run(region, args[: len(region.args)])


@converts("linalg.softmax")
def softmax(scope: LinalgScope, op: Op) -> Tensor:
    x = scope.tensor(op.operands[0])
    wide = x.cast(widened(x.dtype))
    return build(nn.SoftmaxOp, wide, axis=x.axis(*op.integers("dimension"))).cast(x.dtype)


Step = Callable[[Body, Sequence[Scalar]], Sequence[Scalar]]
"""Takes the elements of the inputs and outputs at one point, and gives the outputs' new ones."""


class Loops:
    """The iteration space of a structured op, whose loops are `d0`, `d1` and so on."""

    def __init__(
        self,
        scope: LinalgScope,
        maps: Sequence[AffineMap],
        inputs: Sequence[Value],
        outputs: Sequence[Tensor],
    ) -> None:
        self.scope, self.inputs, self.outputs = scope, inputs, outputs
        shapes = [_shape(x) for x in (*inputs, *outputs)]
        if [len(x.results) for x in maps] != [*map(len, shapes)]:
            raise ModelError("its operands do not have the ranks that its indexing maps expect")
        extents: Axes = {}
        for position, size in (
            x for m, s in zip(maps, shapes, strict=True) for x in zip(m.results, s, strict=True)
        ):
            if (name := _variable(position)) is not None:
                known = extents.get(name, size)
                message = f"its operands give the loop {name} the sizes {known} and {size}"
                extents[name] = size if known == size else scope.equate(known, size, message)
        names = [f"d{number}" for number in range(maps[0].inputs)]
        if missing := [name for name in names if name not in extents]:
            raise ModelError(f"no operand gives the size of the loop {missing[0]}")
        self.axes = {name: extents[name] for name in names}
        self.input_maps, output_maps = maps[: len(inputs)], maps[len(inputs) :]
        self.places = [self._place(m.results, x) for m, x in zip(output_maps, outputs, strict=True)]

    def _place(self, positions: Shape, output: Tensor) -> Axes:
        """Give the loop that runs along each axis of an output."""
        place: Axes = {}
        for axis, (position, size) in enumerate(zip(positions, output.shape, strict=True)):
            name = _variable(position)
            if (position, size) == (0, 1):
                place[f"unit{axis}"] = 1
            elif name is None or name in place:
                raise UnsupportedError("each axis of an output must have a loop of its own")
            else:
                place[name] = self.axes[name]
        return place

    def results(self, step: Step) -> list[Tensor]:
        reduced = [{n: x for n, x in self.axes.items() if n not in at} for at in self.places]
        starts = [*map(_element, self.outputs, self.places)]
        # Only an output that is reduced has a running value. Any other is visited once.
        before = [Scalar(x.dtype) if axes else x for x, axes in zip(starts, reduced, strict=True)]
        running = [x for x, axes in zip(before, reduced, strict=True) if axes]
        updates = self._step(step, {}, before)
        totals = [
            _reduction(running, *output)
            for output in zip(updates, before, starts, self.places, reduced, strict=True)
        ]
        in_order = self._in_order(step, reduced) if None in totals else []
        return [
            in_order[n] if total is None else generic(self.places[n], total)
            for n, total in enumerate(totals)
        ]

    def _step(
        self, step: Step, fixed: Mapping[str, Scalar], outputs: Sequence[Scalar]
    ) -> Sequence[Scalar]:
        """Give the outputs' new elements, with some of the loops at a `fixed` iteration."""
        point = [fixed.get(name) or index_value(index.variable(name)) for name in self.axes]
        axes = {name: size for name, size in self.axes.items() if name not in fixed}
        body = Body(self.scope, axes, point)
        is_reduction = any(self.axes.keys() - place.keys() for place in self.places)

        def element(x: Value, positions: AffineMap) -> Scalar:
            if not isinstance(x, Tensor):
                return x
            # A splat that is summed over stays a tensor, for it may be a layer's weights.
            if (x.size == 1 or not is_reduction) and (number := uniform(x)) is not None:
                return number
            at = (
                affine_value(i, point) if index.variables(i) & fixed.keys() else index_value(i)
                for i in positions.results
            )
            return read(x, [*map(body.position, at, x.shape)])

        results = step(body, [*map(element, self.inputs, self.input_maps), *outputs])
        if [x.dtype for x in results] != [x.dtype for x in outputs]:
            raise ModelError("its body does not yield one element for each output")
        return results

    def _in_order(self, step: Step, reduced: Sequence[Axes]) -> list[Tensor]:
        """Run the reduction as a loop of whole-tensor steps, which suits any way of combining."""
        axes = reduced[0]
        if any(other != axes for other in reduced):
            raise UnsupportedError("its outputs must all be reduced along the same loops")
        at = index.delinearize(index.variable("d0"), tuple(axes.values()))

        def iteration(number: Tensor, *outputs: Tensor) -> list[Tensor]:
            fixed = {x: affine_value(i, [read(number, ())]) for x, i in zip(axes, at, strict=True)}
            updates = self._step(step, fixed, [*map(_element, outputs, self.places)])
            return [*map(generic, self.places, updates)]

        initial = [x.reshape(at.values()) for x, at in zip(self.outputs, self.places, strict=True)]
        return repeat(index.product(axes.values()), initial, iteration)


def _reduction(
    running: Sequence[Scalar], update: Scalar, own: Scalar, start: Scalar, place: Axes, axes: Axes
) -> Scalar | None:
    """Write `own = update`, repeated over `axes`, as a reduction if it is one that we have."""
    dependent = set(running)
    for node in formula.nodes(update):
        if dependent.intersection(node.children):
            dependent.add(node)
    if not axes:
        return None if update in dependent else update
    # The arithmetic may be unsigned, or wider than a narrow type.
    inner = update.children[0] if _is_cast(update) else update
    is_unsigned = own.dtype.kind == "i" and inner.dtype == unsigned_like(own.dtype)
    if inner.dtype != widened(own.dtype) and not is_unsigned:
        return None
    function = _combiner(inner) if isinstance(inner, formula.Apply) else ""
    if function not in REDUCTIONS or (term := _term(inner, function, own, dependent)) is None:
        return None
    is_number = _is_cast(start) and isinstance(start.children[0], formula.Literal)
    first = (start.children[0] if is_number and start.dtype in WIDER else start).cast(term.dtype)
    number = first.value if isinstance(first, formula.Literal) else math.nan
    total: Scalar = formula.Reduce(term.dtype, axes, term, function)
    if number != REDUCTIONS[function](term.dtype):
        total = apply(function, total, first)
    if function == "fmax" and math.isnan(number):
        # Ours starts from minus infinity, but the result is `first` if all terms are NaN.
        has_number = generic(place, formula.Reduce(BOOL, axes, apply("eq", term, term), "max"))
        total = apply("select", _element(has_number, place), total, first)
    return total.cast(own.dtype)


def _term(node: Scalar, function: str, own: Scalar, dependent: set[Scalar]) -> Scalar | None:
    """Give t, if the node is `own` combined with t, and t is not among the `dependent` nodes."""
    terms: list[Scalar] = []
    while isinstance(node, formula.Apply) and _combiner(node) == function:
        *others, last = node.args
        is_last = node.function == "fma" or (node.function != "sub" and last in dependent)
        earlier, parts = (last, others) if is_last else (others[0], [last])
        if dependent.intersection(parts):
            return None
        term = reduce(operator.mul, parts)
        terms.append(-term if node.function == "sub" else term)
        node = earlier
    is_own = node is own or (_is_cast(node) and node.children[0] is own)
    return reduce(partial(apply, function), reversed(terms)) if is_own else None


def _combiner(node: formula.Apply) -> str:
    names = {"and": "min", "or": "max"} if node.dtype == BOOL else {"fma": "add", "sub": "add"}
    return names.get(node.function, node.function)


def _is_cast(node: Scalar) -> bool:
    return isinstance(node, formula.Apply) and node.function == "cast"


def _element(output: Tensor, place: Axes) -> Scalar:
    number = uniform(output)
    return read(output, [*map(index.variable, place)]) if number is None else number


def _shape(value: Value) -> Shape:
    return value.shape if isinstance(value, Tensor) else ()


def _variable(position: Index) -> str | None:
    atom = index.as_atom(position)
    return atom.name if atom is not None and atom.kind == "variable" else None
