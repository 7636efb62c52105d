"""Function calls, and the branches and loops of `scf`."""

from __future__ import annotations

from collections import ChainMap, Counter
from dataclasses import replace

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Apply, Read, Scalar, apply, fresh_axes, index_value
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import as_size
from nnopt.dialects.nn.tracing import stored
from nnopt.errors import ModelError
from nnopt.importers.branches import run_time_branch
from nnopt.importers.diagnostics import check_depth
from nnopt.importers.growing import repeat_growing, repeat_while_growing
from nnopt.importers.linalg.ops.tensors import inserted
from nnopt.importers.linalg.scalars import compute, convert
from nnopt.importers.linalg.scope import LinalgScope, Value, as_tensor, converts, like
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import DYNAMIC, Op, Region


@converts("func.call")
def call(scope: LinalgScope, op: Op) -> list[Value]:
    callee = scope.file.functions.get(op["callee"])
    if callee is None or not callee.regions[0].ops:
        raise ModelError(f"the file does not define the function @{op['callee']}")
    check_depth(scope.depth + 1)
    prefix = f"{scope.prefix}{op.results[0] if op.results else op['callee']}/"
    inner = replace(scope, values=ChainMap(), prefix=prefix, depth=scope.depth + 1)
    return inner.run(callee.regions[0], scope.operands(op))


@converts("scf.if")
def branch(scope: LinalgScope, op: Op) -> list[Value]:
    condition, (if_true, if_false) = scope.scalar(op.operands[0]), op.regions
    if (decided := as_index(condition, scope.bound)) is not None:
        return scope.run(if_true if decided else if_false)

    def arm(region: Region) -> list[Tensor]:
        return [*map(as_tensor, scope.inside(region).run(region))]

    results = run_time_branch(
        scope.context, as_tensor(condition), lambda: arm(if_true), lambda: arm(if_false)
    )
    if len(results) == 1 and (same := _needless_broadcast(scope, condition, results[0])):
        return [same]
    pairs = zip(results, op.types, strict=True)
    return [stored(x.value)[()] if kind.shape is None else x for x, kind in pairs]


def _needless_broadcast(scope: LinalgScope, condition: Scalar, result: Tensor) -> Tensor | None:
    """Give x for `broadcast(x) if n == 1 else x`, if the broadcast is to x's own size n.

    TOSA's conversion guards every dynamic size of an operand in this way.
    """
    branch = result.value.owner
    if not isinstance(condition, Apply) or condition.function != "eq":
        return None
    if not isinstance(branch, nn.IfOp) or nn.has_checks(branch):
        return None
    (spread,), (x,) = (nn.yielded(region.block) for region in branch.regions)
    copy, (size, one) = spread.owner, (as_index(y, scope.bound) for y in condition.args)
    if one != 1 or not isinstance(copy, nn.GenericOp) or list(copy.inputs) != [x]:
        return None
    _, at = fresh_axes(copy.axis_names(), result.shape)
    element = copy.element(at, [stored(x)])
    expected = tuple(0 if n == size else i for i, n in zip(at, result.shape, strict=True))
    return Tensor(x) if isinstance(element, Read) and element.plain_indices == expected else None


@converts("scf.for")
def counted_loop(scope: LinalgScope, op: Op) -> list[Value]:
    (body,), initial = op.regions, scope.operands(op)[3:]
    bounds = [*map(scope.scalar, op.operands[:3])]
    start, stop, step = (convert(x, I64, "unsignedCmp" not in op.attributes) for x in bounds)
    count = scope.size(apply("max", compute("arith.ceildivsi", stop - start, step), 0))

    counts_rows = (as_index(start), as_index(step)) == (0, 1)
    rows = _row_writes(scope, body) if counts_rows else {}
    kept = {n: x for n, x in enumerate(initial) if n not in rows}
    if rows:  # The body yields the rows, and the tensors that they go into are not carried.
        last = body.ops[-1]
        yielded = [last.operands[n] for n in kept] + [x.operands[0] for x, _ in rows.values()]
        ops = [x for x in body.ops[:-1] if all(x is not write for write, _ in rows.values())]
        args = [body.args[0], *(body.args[1 + n] for n in kept)]
        body = Region(args, [*ops, replace(last, operands=yielded)])

    def iteration(number: Tensor, *carried: Tensor) -> list[Tensor]:
        inner = scope.inside(op.regions[0])
        counter = start + step * index_value(as_size(number, "step"))
        values = inner.run(
            body, [counter.cast(bounds[0].dtype), *map(like, kept.values(), carried)]
        )
        pairs = zip(values[len(kept) :], rows.values(), strict=True)
        stacked = [as_tensor(row).reshape(shape) for row, (_, shape) in pairs]
        return [*map(as_tensor, values[: len(kept)]), *stacked]

    results = repeat_growing(count, [*map(as_tensor, kept.values())], iteration)
    found = dict(zip(kept, map(like, kept.values(), results), strict=True))
    for n, stack in zip(rows, results[len(kept) :], strict=True):
        found[n] = inserted(stack, as_tensor(initial[n]), (0,) * stack.rank, (1,) * stack.rank)
    return [found[n] for n in range(len(initial))]


def _row_writes(scope: LinalgScope, body: Region) -> dict[int, tuple[Op, Shape]]:
    """Find the carried tensors in which each iteration only sets its own row, and the row's shape.

    `nn.for` stacks such rows in place. As a carried value, the tensor would be copied each time.
    """
    uses = Counter(name for op in body.ops for inner in op.walk() for name in inner.operands)
    (counter, _), *carried = body.args
    found = {}
    for op in (op for op in body.ops if op.name == "tensor.insert_slice"):
        _, whole, *dynamic = op.operands
        offsets, sizes, steps = (
            op.integers(f"static_{x}") for x in ("offsets", "sizes", "strides")
        )
        is_row = offsets == [DYNAMIC] + [0] * (len(sizes) - 1) and sizes[0] == 1 and {*steps} == {1}
        if not is_row or dynamic[0] != counter or not all(x in scope.values for x in dynamic[1:]):
            continue
        for n, ((name, _), result) in enumerate(zip(carried, body.ops[-1].operands, strict=False)):
            if (name, [result]) == (whole, op.results) and uses[name] == uses[result] == 1:
                found[n] = op, scope.sizes(sizes[1:], iter(dynamic[1:]))
    return found


@converts("scf.while")
def while_loop(scope: LinalgScope, op: Op) -> list[Value]:
    """The region with the condition runs once before the loop, and then after each iteration."""
    before, after = op.regions
    first = scope.run(before, scope.operands(op))

    def iteration(*carried: Tensor) -> list[Tensor]:
        inner = scope.inside(after)
        updated = inner.run(after, [*map(like, first, carried)][1:])
        return [*map(as_tensor, inner.run(before, updated))]

    return [*map(like, first, repeat_while_growing([*map(as_tensor, first)], iteration))][1:]
