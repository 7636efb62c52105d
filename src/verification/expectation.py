"""Deciding, element by element, whether results differ by more than rounding explains."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import F64, Array, widened
from nnopt.dialects.nn.interpreter.reference import Evaluator
from nnopt.dialects.nn.rounding import Inexactness, Jitter, Leeway, half_epsilon
from nnopt.errors import InputError
from nnopt.verification.cases import Arrays, Case
from nnopt.verification.frames import Frames

MARGIN = 8
"""An element may be off by this many times the most that noise has moved it."""

ROUND, MAX_ROUNDS = 8, 4
"""Noisy runs come in rounds, whose second half mirrors the first. Most results need two or three.

Another round follows only while the number of unexplained elements is falling fast.
"""

_LAST_PLACES = 4
_UNDERFLOW = 256
"""A multiple of the smallest normal number, below which runtimes flush to zero differently."""


@dataclass(frozen=True)
class Difference:
    """How one tensor is wrong. The figures are those of its worst element."""

    output: str
    problem: str
    wrong: int = 0
    elements: int = 0
    index: tuple[int, ...] | None = None
    error: float | None = None
    tolerance: float | None = None

    def __str__(self) -> str:
        return f"'{self.output}' {self.problem}" if self.output else self.problem


class _Runaway(Exception):
    """Noise keeps a loop from meeting its condition."""


@dataclass
class _CaseEvaluator(Evaluator):
    rounding_of: Callable[[nn.TensorOp], Inexactness | None] = Inexactness.of
    noise: Jitter | None = None
    forced: Mapping[SSAValue, Array] = field(default_factory=dict)
    """Later ops read these in place of what was computed."""
    computed: dict[SSAValue, Array] = field(default_factory=dict)
    decisions: dict[Operation, Array] = field(default_factory=dict)
    """The latest result of each op that jumps where its operand crosses a threshold."""
    steps: int = 0
    most_steps: float = np.inf

    def op(self, op: Operation, operands: list[Array]) -> list[Array]:
        self.steps += 1
        if self.steps > self.most_steps:
            raise _Runaway
        if self.noise is not None and isinstance(op, nn.TensorOp):
            results = [self.noise.evaluate(op, self.rounding_of(op), operands, self.sizes)]
        else:
            results = super().op(op, operands)
        if _decides(op):
            self.decisions[op] = results[0]
        for position, value in enumerate(op.results):
            if (actual := self.forced.get(value)) is not None:
                ours = self.computed[value] = results[position]
                if (actual.shape, actual.dtype) == (ours.shape, ours.dtype):
                    results[position] = actual
        return results


class Expectation:
    """The results that a case must give. A stepwise case also needs the `actual` ones.

    With `frames`, the case is the first of them, and noise is carried along in the state.
    """

    def __init__(
        self, case: Case, leeway: Leeway, actual: Arrays | None = None, frames: Frames | None = None
    ) -> None:
        self._frames = frames
        self._case, self.leeway, self._rounding_of = case, leeway, cache(Inexactness.of)
        self._tensors, self._half_epsilon = case.graph.outputs, half_epsilon(case.module)
        self._forced = {x: actual[n] for n, x in self._tensors.items() if actual and n in actual}
        self.outputs, self._exact = self._run(None, np.inf)
        self._flips: dict[Operation, float] = {}
        self._spreads: dict[str, Array] = {}
        self._unstable: set[str] = set()
        self._runs = 0
        # One flipped quantized value flips others downstream, so no element's spread is sure.
        self._pools = not case.stepwise and any(map(_quantizes, case.module.walk()))
        # Noise is no larger than the real errors of int16, so a few runs may miss an element's.
        scales_rows = any(isinstance(op, nn.ScaleRowsOp) for op in case.module.walk())
        self._pools_rows = scales_rows or bool(leeway.int16)

    def differences(self, got: Arrays, wanted: Arrays | None = None) -> list[Difference]:
        """`wanted`, if given, takes the place of the reference's results, but not of its spread."""
        wanted = self.outputs if wanted is None else wanted
        suspects, counts = list(wanted), list[int]()
        while True:
            found = [x for n in suspects if (x := self._difference(n, got.get(n), wanted[n]))]
            suspects = [difference.output for difference in found]
            counts.append(sum(max(difference.wrong, 1) for difference in found))
            stalled = self._runs >= ROUND and counts[-1] > counts[-ROUND // 2 - 1 :][0] / 2
            if not found or (self._runs % ROUND == 0 and stalled):
                return found
            if self._runs == ROUND * MAX_ROUNDS:
                return found
            self._sample()

    def tipping_nodes(self) -> dict[str, float]:
        """Maps the source nodes whose decisions noise has changed to the share that it changed."""
        ranked = sorted(self._flips.items(), key=lambda item: -item[1])
        return {name: share for op, share in ranked for name in provenance.sources(op)[:1]}

    def _run(
        self, noise: Jitter | None, most_steps: float
    ) -> tuple[dict[str, Array], _CaseEvaluator]:
        run = _CaseEvaluator({}, {}, self._rounding_of, noise, self._forced)
        run.most_steps = most_steps

        def step(inputs: Arrays) -> dict[str, Array]:
            arrays, sizes = replace(self._case, inputs=inputs).bound()
            run.sizes = {**sizes, **FIRST_RUN}
            values = run.block(self._case.graph.block, arrays)
            results = zip(self._tensors.items(), values, strict=True)
            return {name: np.asarray(run.computed.get(x, y)) for (name, x), y in results}

        return self._frames.run(step) if self._frames else step(self._case.inputs), run

    def _sample(self) -> None:
        rounds, place = divmod(self._runs, ROUND)
        mirrored, seed = divmod(place, ROUND // 2)
        self._runs += 1
        try:
            leeway = self.leeway.within(self._case.module)
            noise = Jitter(leeway, self._half_epsilon, rounds * ROUND + seed, bool(mirrored))
            results, run = self._run(noise, 4 * self._exact.steps + 1000)
        except (InputError, _Runaway):
            return
        for op, exact in self._exact.decisions.items():
            moved = run.decisions.get(op, exact)
            if moved.shape == exact.shape and (flipped := distance(moved, exact) >= 1).any():
                self._flips[op] = max(self._flips.get(op, 0), float(flipped.mean()))
        for name, result in results.items():
            if result.shape != self.outputs[name].shape:
                self._unstable.add(name)
            else:
                moved = distance(result, self.outputs[name])
                self._spreads[name] = np.maximum(moved, self._spreads.get(name, 0))

    @np.errstate(all="ignore")
    def _difference(self, name: str, got: Array | None, wanted: Array) -> Difference | None:
        if got is None:
            return Difference(name, "is missing")
        if name in self._unstable and got.dtype == wanted.dtype:
            return None
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return Difference(name, f"is {_described(got)}, not {_described(wanted)}")
        error, tolerance = distance(got, wanted), self._tolerance(name, wanted)
        is_wrong = error > tolerance
        if not is_wrong.any():
            return None
        worst = np.unravel_index(np.where(is_wrong, error, 0).argmax(), wanted.shape)
        at, count, allowed = tuple(map(int, worst)), int(is_wrong.sum()), float(tolerance[worst])
        problem = (
            f"is wrong in {count:,} of {wanted.size:,} elements; at {list(at)} it is "
            f"{got[worst]!s}, not {wanted[worst]!s} "
            f"(error {error[worst]:.3g}, where rounding explains {allowed:.3g})"
        )
        return Difference(name, problem, count, wanted.size, at, float(error[worst]), allowed)

    def _tolerance(self, name: str, wanted: Array) -> Array:
        spread = self._spreads.get(name)
        if spread is None or spread.shape != wanted.shape:
            spread = np.zeros(wanted.shape)
        tolerance = MARGIN * spread
        if not _is_real(wanted) and (wanted.itemsize > 1 or wanted.dtype.kind == "b"):
            return np.where(spread > 0, np.inf, 0)  # Positions that tie need not be neighbours.
        if self._pools_rows and spread.ndim and spread.size:
            tolerance = np.maximum(tolerance, MARGIN * np.median(spread, -1, keepdims=True))
        if self._pools:
            tolerance = np.maximum(tolerance, 2 * spread[np.isfinite(spread)].max(initial=0))
        if _is_real(wanted):
            limits = np.finfo(widened(wanted.dtype))
            size = np.nan_to_num(abs(wanted.astype(F64)), posinf=0)
            tolerance = tolerance + _LAST_PLACES * limits.eps * size + _UNDERFLOW * limits.tiny
        return np.asarray(tolerance)


def check(case: Case, leeway: Leeway, run: Callable[[], Arrays]) -> list[Difference]:
    """Returns how the results of `run` differ from the reference's."""
    got = attempt(run)
    if isinstance(got, Difference):
        case.evaluate()  # If the inputs are at fault, this says so.
        return [got]
    return Expectation(case, leeway, got if case.stepwise else None).differences(got)


def attempt(run: Callable[[], Arrays]) -> Arrays | Difference:
    try:
        return run()
    except InputError as error:
        return Difference("", f"the run stops, where the reference does not: {error}")


def first_of(differences: Iterable[Difference], order: Iterable[str]) -> Difference:
    positions = {name: position for position, name in enumerate(order)}
    return min(differences, key=lambda found: positions.get(found.output, len(positions)))


@np.errstate(all="ignore")
def distance(a: Array, b: Array) -> Array:
    """Two NaNs or equal infinities are at distance 0, and infinitely far from anything else."""
    a, b = (x.astype(widened(x.dtype), copy=False) for x in (a, b))
    gap = abs(a.astype(F64) - b.astype(F64))
    if a.dtype.kind != "f":  # Large integers that differ may be equal as floats.
        return np.where(a == b, 0, np.maximum(gap, 1))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def unchecked(got: Array, wanted: Array) -> int:
    """Counts the elements that passed but differ grossly, as they hang on a tie or on rounding."""
    if got.shape != wanted.shape:
        return int(wanted.size)
    if not _is_real(wanted):
        return int((distance(got, wanted) > 0).sum())
    sizes = np.nan_to_num(abs(wanted.astype(F64)), posinf=0)
    # A sum that cancels is judged by the typical result, which no large one can raise.
    typical = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 0
    return int((distance(got, wanted) > np.maximum(sizes, typical) / 100).sum())


def _is_real(x: Array) -> bool:
    return bool(widened(x.dtype).kind == "f")


def _decides(op: Operation) -> bool:
    if isinstance(op, nn.RoundOp | nn.FloorOp | nn.CeilOp):
        return True
    if not isinstance(op, nn.TensorOp) or widened(op.type.dtype).kind == "f" or _quantizes(op):
        return False
    return any(nn.type_of(operand).dtype.kind == "f" for operand in op.operands)


def _quantizes(op: Operation) -> bool:
    if not isinstance(op, nn.TensorOp) or op.type.dtype.name not in ("int8", "uint8"):
        return False
    return any(nn.type_of(operand).dtype.kind == "f" for operand in op.operands)


def _described(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"
