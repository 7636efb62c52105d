"""Branches: picked while importing where that is possible or needed, and otherwise `nn.if`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError, as_size, choose, trace_block
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.assumptions import Assumptions, one_if_zero
from nnopt.importers.carrying import Carrier
from nnopt.importers.context import ImportContext, VariesInLoopError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.nodes import Node
from nnopt.importers.restarted_caches import Append, appending_alike

Results = TypeVar("Results")


def decide(
    node: Node,
    selector: Tensor,
    pick: Callable[[int], Results],
    at_run_time: Callable[[], Results],
    count: int = 2,
) -> Results:
    """Convert one branch with `pick` if `selector` is known, or else all with `at_run_time`."""
    if (known := node.peek(selector)) is not None:
        return pick(int(known))
    try:
        return at_run_time()
    except (UndeterminedError, LimitError):
        raise
    except ModelError as error:
        # The branches differ in rank, or one makes no sense for the inputs that never take it.
        obstacle = error
    try:
        node.value(selector, "condition")
    except UndeterminedError as lack:
        if _are_selectors(node, lack.inputs, selector):
            raise
    except UnsupportedError as lack:
        # A loop around the branch may yet find shapes, or an unrolling, that suit all the arms.
        in_loop = isinstance(lack, VariesInLoopError) and node.iterations
        if in_loop and node.context.assumptions.guess(f"all branches of '{node.name}' can run"):
            raise obstacle from None
    assumptions = node.context.assumptions
    refuted = assumptions.evidence.refuted
    weights = [_weight(assumptions, partial(pick, arm)) for arm in range(count)]
    if assumptions.evidence.refuted != refuted:  # The obstacle may have been a guess in a branch.
        return decide(node, selector, pick, at_run_time, count)
    if max(weights) < 0:
        raise obstacle
    return pick(_assumed(node, selector, weights))


def _are_selectors(node: Node, names: frozenset[str], selector: Tensor) -> bool:
    """Tell whether these inputs are like the selector, so that each value can have a program."""
    types = [nn.type_of(x) for x, name in node.context.input_names.items() if name in names]
    return bool(types) and all(x.dtype == selector.dtype and x.size == 1 for x in types)


def _assumed(node: Node, selector: Tensor, weights: Sequence[int]) -> int:
    """Choose the branch to compile behind a guard. The usual one is that which does the most."""
    if selector.dtype != BOOL:  # A selector that is out of range picks the last branch.
        for arm, weight in enumerate(weights[:-1]):
            is_taken, usually = builder.equal(selector, arm), weight >= max(weights[arm:])
            if node.assume_true(is_taken, f"branch {arm} is taken", usually, is_guess=weight >= 0):
                return arm
        return len(weights) - 1
    what, usually, is_guess = "the condition holds", weights[1] >= weights[0], min(weights) >= 0
    if (truth := _truth_of(node, selector)) is None:
        return node.assume_true(selector, what, usually, is_guess)
    return node.assume_zero(1 - truth, what, usually, is_guess)


def _weight(assumptions: Assumptions, arm: Callable[[], object]) -> int:
    """Count the ops that a branch computes from data, or return -1 if it cannot be converted."""

    def convert() -> list[Tensor]:
        arm()
        return []

    try:
        block = assumptions.rehearse(lambda: trace_block([], convert))
    except (UndeterminedError, LimitError):
        raise
    except ModelError:
        return -1
    count = sum(not isinstance(op, nn.ConstantOp | nn.SizesOp) for op in block.walk())
    block.erase(safe_erase=False)
    return count


def _truth_of(node: Node, condition: Tensor) -> Index | None:
    """Write a comparison of sizes as an expression that is 1 if it holds, and 0 if not."""
    if (known := node.context.values[condition.value]) is not None:
        value: Index = known.item()
        return int(value) if isinstance(value, bool) else value
    op = condition.producer
    if condition.dtype != BOOL or condition.size != 1 or (rule := _ON_TRUTHS.get(type(op))) is None:
        return None
    assert op is not None
    operands = [_truth_of(node, Tensor(x)) for x in op.operands]
    is_exact = all(isinstance(x, int | index.Expr) for x in operands)
    return rule(*operands) if is_exact else None


_ON_TRUTHS: dict[type, Callable[..., Index]] = {
    nn.ReshapeOp: lambda a: a,
    nn.CastOp: lambda a: 1 - one_if_zero(a),
    nn.EqualOp: lambda a, b: one_if_zero(a - b),
    nn.LessOp: lambda a, b: one_if_zero(index.maximum(a + 1 - b, 0)),
    nn.LessEqualOp: lambda a, b: one_if_zero(index.maximum(a - b, 0)),
    nn.AndOp: index.minimum,
    nn.OrOp: index.maximum,
    nn.XorOp: lambda a, b: 1 - one_if_zero(a - b),
}


def run_time_branch(context: ImportContext, condition: Tensor, *arms: Body) -> list[Tensor]:
    traced: list[list[Tensor]] = []
    appends: list[list[Append | None]] = []

    def through(finish: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
        def run(arm: Body) -> list[Tensor]:
            traced.append(list(arm()))
            appends.append([Append.behind(x, context) for x in traced[-1]])
            return finish(traced[-1])

        return choose(condition, lambda: run(arms[0]), lambda: run(arms[1]))

    try:
        return through(list)
    except ShapeChangeError:
        if len(traced) < 2 or len({tuple((x.dtype, x.rank) for x in arm) for arm in traced}) > 1:
            raise
    shapes = [[x.shape for x in results] for results in traced]
    if (alike := (*appending_alike(context, condition, arms, shapes, appends),)) != arms:
        return run_time_branch(context, condition, *alike)
    # The branches return different shapes: emit one `nn.if` for the sizes, and one for the values.
    found = through(lambda results: [builder.size_value(n) for x in results for n in x.shape])
    sizes = iter(found)

    def common(a: Index, b: Index) -> Index:
        size = next(sizes)
        return a if a == b else as_size(size, "size")

    joint = [tuple(map(common, a, b)) for a, b in zip(*shapes, strict=True)]
    return through(lambda results: list(map(Tensor.reshape, results, joint)))


def branch_with_lists(
    node: Node, condition: Tensor, *arms: Callable[[], Sequence[Results | Tensor]]
) -> list[Results | Tensor]:
    """Like `run_time_branch`, for arms that may give lists too."""
    carrier = Carrier[Results](node.context)

    def flattened(arm: Callable[[], Sequence[Results | Tensor]]) -> list[Tensor]:
        return carrier.flatten(arm())

    return carrier.settle(
        lambda: run_time_branch(node.context, condition, *(partial(flattened, x) for x in arms))
    )
