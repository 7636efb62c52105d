"""Finding the pass that made a compiled model wrong, and the kernel in which that first shows.

The reference evaluator runs the graph after each graph pass. If the last graph is right, the fault
lies further down: the graph is cut to the few ops concerned, and their loops are run in NumPy
after each loop pass. If those are all right too, it lies in code generation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from nnopt.abi import KernelCall
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.rounding import Leeway
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UnsupportedError
from nnopt.lowering.flop_attribution import numbered_ops
from nnopt.passes.registry import fits_any_stage
from nnopt.verification.cases import Arrays, Case
from nnopt.verification.compiler import Compiler
from nnopt.verification.expectation import Difference, Expectation, attempt, check
from nnopt.verification.shrinking import Finding, shrink


@dataclass(frozen=True)
class Fault:
    stage: str
    """`importer`, `graph pass`, `lowering`, `loop pass` or `code generation`."""
    step: str
    finding: Finding
    passes: Sequence[StagePass] = ()
    """The passes that make the finding's case fail."""
    expected: Arrays | None = None
    """If the importer is at fault, these are the other runtime's results for that case."""


def blame(case: Case, optimized: ModuleOp, wanted: Expectation, compiler: Compiler) -> Fault | None:
    """Finds the pass at fault, or returns None if the fault does not show again."""

    def problems(module: ModuleOp) -> list[Difference]:
        got = attempt(case.on(module).evaluate)
        return [got] if isinstance(got, Difference) else wanted.differences(got)

    if not problems(optimized):
        return blame_lowering(case.on(optimized), compiler)
    before = case.module
    for step in compiler.graph_steps:
        after = compiler.after(before, [step])
        if found := problems(after):
            small = shrink(case.on(before), partial(compiler.check_graph_steps, steps=[step]))
            if small is not None:
                return Fault("graph pass", step.name, small, [step])
            return Fault(
                "graph pass", step.name, Finding(case, None, found[0]), compiler.graph_steps
            )
        before = after
    return None


def blame_lowering(case: Case, compiler: Compiler) -> Fault | None:
    steps = compiler.later_steps
    small = shrink(case, partial(compiler.check_compiled, steps=steps))
    if small is None:
        return None
    step = _wrong_loop_step(small.case, compiler)
    if step is not None:
        stage = "lowering" if step.converts else "loop pass"
    else:
        stage, step = "code generation", _wrong_final_step(small.case, compiler)
    # Lowering is implied, but a plain pass after a conversion has only its place to tell its stage.
    named = (x for x in steps if x.converts or x in compiler.pipeline.passes)
    pairs = pairwise([*named, None])
    listed = [x for x, then in pairs if x and (not x.converts or (then and fits_any_stage(then)))]
    return Fault(stage, step.name, small, listed)


def _wrong_loop_step(case: Case, compiler: Compiler) -> StagePass | None:
    steps, module = compiler.later_steps, case.module
    on_loops = [x for x in steps if compiler.pipeline.stage_after(x) == Stage.LOOP]
    for count, step in enumerate(on_loops, start=1):
        module = compiler.after(module, [step])
        try:
            wrong = check(case, Leeway(), partial(compiler.evaluated, case, module))
        except UnsupportedError:  # Then only machine code can tell, and it is trusted.
            rest = [x for x in steps[len(on_loops) :] if x.converts]
            wrong = compiler.check_compiled(case, [*on_loops[:count], *rest])
        if wrong:
            return step
    return None


def _wrong_final_step(case: Case, compiler: Compiler) -> StagePass:
    """Blames a pass on a later stage, or else the conversion out of `loop` and what follows."""
    steps = compiler.later_steps
    extras = [step for step in steps if step.stage > Stage.LOOP and not step.converts]
    for count in reversed(range(len(extras))):
        if not compiler.check_compiled(case, [x for x in steps if x not in extras[count:]]):
            return extras[count]
    return next(step for step in steps if step.converts and step.stage == Stage.LOOP)


def members(op: Operation) -> list[nn.TensorOp]:
    return [x for x in op.walk() if isinstance(x, nn.TensorOp) and not isinstance(x, nn.ConstantOp)]


def kernel_of(culprit: Operation, optimized: ModuleOp, kernels: Sequence[KernelCall]) -> int | None:
    """Returns the position of the kernel that computes an op, or else of the first it affects."""
    if optimized.is_ancestor(culprit):
        numbers = {op: n for n, op in enumerate(numbered_ops(nn.Graph.of(optimized)))}
        wanted = {numbers.get(op) for op in members(culprit)} - {None}
        for position, kernel in enumerate(kernels):
            if any(record.get("value") in wanted for record in kernel.ops):
                return position
    for op in _onwards(culprit):
        names, kinds = {*provenance.sources(*members(op))}, {x.name for x in members(op)}
        sharing = [n for n, kernel in enumerate(kernels) if names & {*kernel.sources}]
        for position in sharing:
            records = (x for x in kernels[position].ops if names & {*x["sources"]})
            if any(f"nn.{record['op']}" in kinds for record in records):
                return position
        # A pass may build an op and not say where it came from.
        nameless = [n for n, x in enumerate(kernels) if not all(op["sources"] for op in x.ops)]
        if found := sharing[-1:] or nameless:
            return found[0]
    return len(kernels) - 1 if kernels else None


def _onwards(start: Operation) -> Iterator[Operation]:
    """Yields an op, and then the ops that depend on it, in order."""
    reached = set(start.results)
    yield start
    op = start.next_op
    while op is not None:
        if any(value in reached for inner in op.walk() for value in inner.operands):
            reached.update(op.results)
            yield op
        op = op.next_op
