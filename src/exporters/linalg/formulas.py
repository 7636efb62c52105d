"""Writes formulas as `linalg.generic`. Every op goes this way, unless upstream has a name for it.

A generic op has one nest of loops, so each reduction and each kept row becomes a tensor of its
own. A read is an operand where an affine map can express it, and otherwise a `tensor.extract`.
Loops whose order matters become `scf.for`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from nnopt.dialects import formula, index, nn, syntax
from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.formula import Apply, Axes, Checked, Padding, Read, Scalar, Write, apply
from nnopt.dialects.index import Index
from nnopt.dialects.index.ranges import reach, strided
from nnopt.dialects.nn.tracing import trace
from nnopt.dialects.primitives import REDUCTIONS
from nnopt.errors import UnsupportedError
from nnopt.exporters.linalg.scalars import guarded, write_primitive
from nnopt.exporters.linalg.writer import Value, Writer, signless, typed


@dataclass(frozen=True)
class Access:
    tensor: Value
    at: tuple[Index | Checked, ...]


def export_formula(w: Writer, op: nn.TensorOp, operands: Sequence[Value]) -> Value:
    tensors = dict(zip(op.operands, operands, strict=True))
    result: Value | None = None
    for write in (write for write in trace([op]) if 0 not in write.axes.values()):
        result = Exporter(w, tensors).write(op, write, result)
    return result or w.empty(op.type.dtype, op.type.shape)


@dataclass(frozen=True)
class Exporter:
    w: Writer
    tensors: Mapping[SSAValue, Value]
    counters: Axes = field(default_factory=dict)
    """The loops of the `scf.for` ops around."""
    stored: dict[Scalar, Access] = field(default_factory=dict)
    """The tensor that holds each reduction and each kept row."""

    def write(self, op: nn.TensorOp, write: Write, before: Value | None) -> Value:
        """Give the op's result with one more write applied to it."""
        w, (dtype, shape) = self.w, (op.type.dtype, op.type.shape)
        axes = {name: size for name, size in write.axes.items() if name not in self.counters}
        inner = (
            self if before is None else replace(self, tensors={**self.tensors, op.result: before})
        )
        places = [None if isinstance(x, Checked) else _place(x, axes) for x in write.at]
        serial = write.ordered.union(*(x.variables for x in write.at if isinstance(x, Checked)))
        moving = [place[0] for place in places if place and place[0]]
        is_slice = sorted(moving) == sorted(axes) and places.count(None) == sum(
            isinstance(x, Checked) for x in write.at
        )
        if looped := [name for name in axes if name in serial] or ([] if is_slice else [*axes]):
            return self._loop(op, write, before or w.empty(dtype, shape), looped[0])
        starts, steps, loops = list[Index](), list[int](), dict[str, Index]()
        for axis, (position, place) in enumerate(zip(write.at, places, strict=True)):
            name, start, step = place or (None, index.variable(f"place#{axis}"), 1)
            if isinstance(position, Checked):
                w.define(start, _Body(w, inner.accesses(position, {}), {}).position(position))
            loops[name or f"unit#{axis}"] = axes[name] if name else 1
            starts.append(start)
            steps.append(step)
        part = inner.generic(loops, write.value)
        if before is None and part.shape == shape:
            return part
        return w.insert(part, before or w.empty(dtype, shape), starts, steps)

    def _loop(self, op: nn.TensorOp, write: Write, before: Value, name: str) -> Value:
        w, extent = self.w, write.axes[name]
        counter, (lead, (result,)) = w.fresh(), w.results([before])
        carried = replace(before, name=w.fresh())
        bounds = f"{w.size(0)} to {w.size(extent)} step {w.size(1)}"
        state = f"iter_args({carried.name} = {before.name}) -> ({before.type})"
        with w.region(f"{lead}scf.for {counter} = {bounds} {state} {{", "}" + w.location):
            w.define(index.variable(name), counter)
            inner = Exporter(w, self.tensors, self.counters | {name: extent})
            w.line(f"scf.yield {typed([inner.write(op, write, carried)])}")
        return result

    def generic(self, axes: Axes, root: Scalar, reduction: formula.Reduce | None = None) -> Value:
        """Write the tensor that has an axis for each of `axes`, summed over any `reduction`."""
        w, shape = self.w, tuple(axes.values())
        summed = reduction.axes if reduction else {}
        loops = axes | summed
        accesses = self.accesses(root, loops)
        operands = {x: found for x, a in accesses.items() if (found := self._operand(a, loops))}
        inputs = list(operands.values())
        sized = {str(position) for access in inputs for position in access.at}
        if unsized := [name for name in summed if name not in sized]:  # As upstream's pools do.
            window = w.empty(root.dtype, tuple(summed[name] for name in unsized))
            inputs.append(Access(window, tuple(map(index.variable, unsized))))
        if reduction:
            start = REDUCTIONS[reduction.function](root.dtype)
            place = w.filled(start, root.dtype, shape)
        else:
            place = w.empty(root.dtype, shape)
        every = [*inputs, Access(place, tuple(map(index.variable, axes)))]
        maps = syntax.listed(_affine_map(loops, access.at) for access in every)
        kinds = syntax.listed(['"parallel"'] * len(axes) + ['"reduction"'] * len(summed))
        ins = f"ins({typed([x.tensor for x in inputs])}) " * bool(inputs)
        result, args = replace(place, name=w.fresh()), [w.fresh() for _ in every]
        attributes = f"{{indexing_maps = {maps}, iterator_types = {kinds}}}"
        header = f"{result.name} = linalg.generic {attributes} {ins}outs({typed([place])}) {{"
        with w.region(header, f"}} -> {place.type}{w.location}"):
            pairs = zip(args, every, strict=True)
            w.line(f"^bb0({', '.join(f'{arg}: {signless(x.tensor.dtype)}' for arg, x in pairs)}):")
            body = _Body(w, accesses, loops, dict(zip(operands, args, strict=False)))
            if reduction:
                body.names[running := Scalar(root.dtype)] = args[-1]
                root = apply(reduction.function, running, root)
            w.line(f"linalg.yield {body.value(root)} : {signless(root.dtype)}")
        return result

    def accesses(self, root: Scalar, loops: Axes) -> dict[Scalar, Access]:
        """Find where a formula reads memory, after writing the tensors that it needs."""
        found: dict[Scalar, Access] = {}
        for node in _in_one_nest(root, {}):
            if isinstance(node, Read):
                found[node] = self._read(node, loops)
            elif isinstance(node, Checked):
                self._check(node, loops)
            elif isinstance(node, formula.Reduce):
                found[node] = self._store(node, loops)
            elif isinstance(node, formula.RowRead):
                row = self._store(node.row, loops)
                at = (node.position if str(x) in node.row.axes else x for x in row.at)
                found[node] = Access(row.tensor, tuple(at))
                if node.is_padded:
                    last = Padding((len(row.at) - 1,), 0)
                    found[node] = self._padded(found[node], last, loops)
        return found

    def _check(self, node: Checked, loops: Axes) -> None:
        """Assert that all positions are in range first, so that the generic op has no effects."""
        size = formula.index_value(node.extent)
        is_inside = apply("and", node.position >= -size, node.position < size)
        axes = {name: extent for name, extent in loops.items() if name in node.variables}
        everywhere = self.generic({}, is_inside, formula.Reduce(BOOL, axes, is_inside, "min"))
        self.w.check(self.w.extract(everywhere), "an index is out of range")

    def _store(self, node: formula.Binder, loops: Axes) -> Access:
        if node not in self.stored:
            axes = {name: size for name, size in loops.items() if name in node.variables}
            if isinstance(node, formula.Reduce):
                tensor = self.generic(axes, node.body, node)
            else:
                tensor = self.generic(axes := axes | node.axes, node.body)
            self.stored[node] = Access(tensor, tuple(map(index.variable, axes)))
        return self.stored[node]

    def _read(self, read: Read, loops: Axes) -> Access:
        access = Access(self.tensors[read.tensor], read.at)
        return access if read.padding is None else self._padded(access, read.padding, loops)

    def _padded(self, access: Access, padding: Padding, loops: Axes) -> Access:
        """A read that may fall outside its tensor becomes one from a padded copy."""
        x, at = access.tensor, list(access.at)
        low, high = [list[Index]([0] * len(at)) for _ in range(2)]
        for axis in padding.axes:
            position = at[axis]
            assert not isinstance(position, Checked)
            span = reach(position, self.counters | loops)
            low[axis] = index.maximum(-span.low, 0)
            high[axis] = index.maximum(span.high + 1 - x.shape[axis], 0)
            at[axis] = position + low[axis]
        return Access(self.w.pad(x, tuple(low), tuple(high), padding.fill), tuple(at))

    def _operand(self, access: Access, loops: Axes) -> Access | None:
        """Slice a tensor so that an affine map reaches all of it, as upstream expects."""
        columns: list[tuple[Index, Index, int, Index]] = []
        for position, size in zip(access.at, access.tensor.shape, strict=True):
            if isinstance(position, Checked) or (found := _steps(position, loops)) is None:
                return None
            start, steps = found
            if min(steps.values(), default=1) < 1:
                return None
            if len(steps) > 1:
                columns.append((start, size - start, 1, position - start))
            else:
                name, step = next(iter(steps.items()), (None, 1))
                columns.append(
                    (start, loops[name], step, index.variable(name)) if name else (start, 1, 1, 0)
                )
        starts, sizes, strides, at = zip(*columns, strict=True) if columns else ((), (), (), ())
        return Access(self.w.slice(access.tensor, starts, sizes, strides), at)


@dataclass
class _Body:
    """Writes scalar ops, inside a generic op or outside of any."""

    w: Writer
    accesses: Mapping[Scalar, Access]
    loops: Axes
    names: dict[Scalar, str] = field(default_factory=dict)

    def value(self, root: Scalar) -> str:
        for node in _in_one_nest(root, self.names):
            self.names[node] = self._write(node)
        return self.names[root]

    def position(self, value: Index | Checked) -> str:
        if isinstance(value, Checked):
            return self.w.scalar(f"arith.index_cast {self.value(value)} : i64 to index")
        for number, name in enumerate(self.loops):
            if name in index.variables(value):
                self.w.define(index.variable(name), self.w.scalar(f"linalg.index {number} : index"))
        return self.w.size(value)

    def _write(self, node: Scalar) -> str:
        w = self.w
        if access := self.accesses.get(node):
            return w.extract(access.tensor, [*map(self.position, access.at)])
        match node:
            case formula.Literal():
                return w.literal(node.value, node.dtype)
            case formula.IndexValue():
                return w.scalar(f"arith.index_cast {self.position(node.value)} : index to i64")
            case Apply():
                if (safe := guarded(node)) is not None:
                    return self.value(safe)
                return write_primitive(w, node, [self.names[arg] for arg in node.args])
            case formula.Choice():
                number, chosen = formula.index_value(node.position), node.options[-1]
                for option, value in enumerate(node.options[:-1]):
                    chosen = apply("select", apply("eq", number, option), value, chosen)
                return self.value(chosen)
            case Checked():
                from_end = node.position + formula.index_value(node.extent)
                return self.value(apply("select", node.position < 0, from_end, node.position))
        raise UnsupportedError(f"its formula holds a {type(node).__name__}")


def _in_one_nest(root: Scalar, known: Mapping[Scalar, str]) -> Iterator[Scalar]:
    """Yield the new nodes outside of reductions and kept rows, children first."""
    seen: set[Scalar] = set()
    stack = [(root, False)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            if not isinstance(node, formula.Binder | formula.RowRead):
                stack += [(child, False) for child in reversed(node.children)]


def _steps(position: Index, loops: Axes) -> tuple[Index, dict[str, int]] | None:
    """Split a position into its steps along these loops, and the rest."""
    if not index.variables(position) & loops.keys():
        return position, {}
    if (found := strided(position)) is None:
        return None
    steps = {name: step for name, step in found[1].items() if name in loops}
    return index.substitute(position, dict.fromkeys(steps, 0)), steps


def _place(position: Index, loops: Axes) -> tuple[str | None, Index, int] | None:
    """Give the loop, the start and the step of a position that goes through a slice."""
    if (found := _steps(position, loops)) is None or len(found[1]) > 1:
        return None
    name, step = next(iter(found[1].items()), (None, 1))
    return (name, found[0], step) if step > 0 else None


def _affine_map(loops: Axes, at: Sequence[Index | Checked]) -> str:
    names = {name: index.variable(f"d{number}") for number, name in enumerate(loops)}
    results = (str(index.substitute(x, names)) for x in at if not isinstance(x, Checked))
    return f"affine_map<({', '.join(map(str, names.values()))}) -> ({', '.join(results)})>"
