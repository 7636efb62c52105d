"""The reference evaluator, with errors put in wherever floating point may make them.

No fixed tolerance suits both a sum that cancels and a probability of 1e-9. Running the model with
noise of the size of each op's rounding shows how far every single element can honestly move. What
an op may round is read from its formula, so exact ops, and all on integers, get no noise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from nnopt.dialects import formula, index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.history import history_of
from nnopt.dialects.dtypes import F32, F64, HALVES, WIDER, Array
from nnopt.dialects.index import Index, static_size
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.dialects.nn.known_values import Constness
from nnopt.dialects.nn.tracing import trace
from nnopt.dialects.operation import walk

ULPS = 4
"""The most that the noise moves an operand or a result, in units of the last place."""

WINOGRAD_ULPS, WINOGRAD_REACH = 8, 5
"""Its error follows the largest input in a tile, and F(4, 3) mixes inputs this far apart."""

WINOGRAD_RANGE = 32
"""Its guard lets no input through that is larger than this many times its neighbours."""

INT16_ULPS = 192
"""A scaled row's elements move by half a step, or 2^-16 of its norm, and the weights' by less."""

TF32_ULPS = 2**13
"""Each of two operands is rounded to 10 bits of fraction."""

FOURIER_ULPS = 128
"""A float32 FFT's error follows its largest bin, even in a part that should be exactly zero."""

QUANTIZED_ULPS = 64
"""A scale may be this far off, as another runtime may compute an integer layer in floats."""

_EXACT = frozenset(
    ("max", "min", "fmax", "neg", "abs", "copysign", "floor", "ceil", "round", "select", "cast")
) | {"bitcast"}
_BOUNDED = frozenset(("erf", "tanh", "sin", "cos"))
"""Approximations of these are good to a fixed number of places, and not of digits."""

_HUGE = 1e30
"""Masks use such numbers for infinity. They swallow whatever is added, in any order."""


class Scaling(Enum):
    """How a product in int16 scales its operands."""

    ALONE = auto()
    SHARED = auto()
    """Other layers read the same scaled rows, and so have a say in the channels' factors."""
    BOTH = auto()
    """The second operand is scaled at run time too, as in attention."""

    @staticmethod
    def of(op: nn.ScaledProductOp) -> Scaling:
        if not isinstance(op.weights.owner, nn.ConstantOp):
            return Scaling.BOTH
        return Scaling.ALONE if op.input.has_one_use() else Scaling.SHARED


@dataclass(frozen=True)
class Leeway:
    """Lists the computations that may round more than the reference's own order of operations."""

    winograd: frozenset[str] = frozenset()
    """The source nodes that are computed by Winograd's method."""
    strassen: bool = False
    foreign: bool = False
    """Whether the other result is another runtime's."""
    fourier: frozenset[str] = frozenset()
    """The Fourier transforms among the source nodes, if the other runtime has them in float32."""
    int16: Mapping[str, Scaling] = field(default_factory=dict)
    """The source nodes whose products run in int16."""
    tf32: bool = False

    def within(self, module: ModuleOp) -> Leeway:
        """Adds what follows from the kinds of a model's source nodes."""
        nodes = history_of(module).nodes if self.foreign else ()
        names = (x.name for x in nodes if x.op in ("DFT", "STFT") or "FFT" in x.op)
        return replace(self, fourier=frozenset(names))

    @staticmethod
    def of(optimized: ModuleOp, passes: Sequence[ModulePass], foreign: bool = False) -> Leeway:
        found = (op for op in optimized.walk() if isinstance(op, nn.WinogradOp))
        transforms = (op for op in found if op.type.dtype.kind == "f")  # Integers stay exact.
        strassen = any(step.name == "strassen" for step in passes)
        scaled = (x for x in optimized.walk() if isinstance(x, nn.ScaledProductOp))
        int16 = {node: Scaling.of(op) for op in scaled for node in provenance.sources(op)}
        return Leeway(frozenset(provenance.sources(*transforms)), strassen, foreign, int16=int16)


@dataclass(frozen=True)
class Inexactness:
    """How an op's formula rounds."""

    terms: Index
    """The op's longest sum has this many terms."""
    is_bounded: bool

    @staticmethod
    def of(op: nn.TensorOp) -> Inexactness | None:
        if isinstance(op, nn.ConstantOp) or op.type.size == 0:
            return None
        terms: Index = 1
        rounded: set[str] = set()
        for write in trace([op]):
            terms = index.maximum(terms, index.product(write.axes.get(x, 1) for x in write.ordered))
            for node in formula.nodes(*write.roots):
                if isinstance(node, formula.Apply | formula.Reduce) and node.dtype.kind == "f":
                    rounded.add(node.function)
                    if isinstance(node, formula.Reduce):
                        terms = index.maximum(terms, index.product(node.axes.values()))
        is_bounded = bool(rounded & _BOUNDED) or isinstance(op, nn.SigmoidOp | nn.GeluOp)
        return Inexactness(terms, is_bounded) if rounded - _EXACT else None


class Jitter:
    """The errors of one run. `mirrored` negates them all, so a tie goes the other way."""

    def __init__(self, leeway: Leeway, half_epsilon: float, seed: int, mirrored: bool) -> None:
        self._leeway, self._random = leeway, np.random.default_rng(seed)
        self._half_epsilon = half_epsilon if leeway.foreign else 0
        self._sign = -1 if mirrored else 1

    @np.errstate(all="ignore")
    def evaluate(
        self, op: nn.TensorOp, rounds: Inexactness | None, args: list[Array], sizes: dict[str, int]
    ) -> Array:
        """Runtimes differ in which of a 16-bit model's results they round, so any may be."""
        if self._half_epsilon and isinstance(op, nn.CastOp) and op.type.dtype in HALVES:
            args = [self._in_16_bits(args[0])]
        result = self._evaluate(op, rounds, args, sizes)
        if self._gives_bins(op):
            bins = range(-1 if isinstance(op, nn.MatmulOp) else -2, 0)
            largest = _largest_nearby(result, bins, math.inf).astype(F32)
            result = result + self._error(largest, FOURIER_ULPS)
        return self._in_16_bits(result) if self._half_epsilon and rounds else result

    def _gives_bins(self, op: nn.TensorOp) -> bool:
        """Matches the sums of a Fourier transform, and the step that makes some exactly real."""
        is_step = isinstance(op, nn.MatmulOp | nn.SelectOp) and len(op.type.shape) > 1
        is_inside = is_step and not self._leeway.fourier.isdisjoint(provenance.sources(op))
        return is_inside and op.type.dtype in (F32, F64)

    def _in_16_bits(self, x: Array) -> Array:
        is_real = x.dtype in (F32, F64)
        return (
            self._relative(x, self._half_epsilon / float(np.finfo(x.dtype).eps)) if is_real else x
        )

    def _evaluate(
        self, op: nn.TensorOp, rounds: Inexactness | None, args: list[Array], sizes: dict[str, int]
    ) -> Array:
        dtype = op.type.dtype
        if isinstance(op, nn.ScaleRowsOp):  # The least change may round any element the other way.
            return evaluate_op(op, [self._in_steps(args[0], _norms(args[0], -1))], sizes)
        if rounds is not None and isinstance(op, nn.ConvOp | nn.MatmulOp) and dtype == F32:
            args = [*self._coarser(op, *args[:2]), *args[2:]]
        if rounds is None or (dtype.kind != "f" and not self._leeway.foreign):
            return evaluate_op(op, args, sizes)
        if dtype.kind != "f":
            return evaluate_op(op, [self._relative(x, QUANTIZED_ULPS) for x in args], sizes)
        mixed = self._mixed_axes(op)
        on_whole_numbers = not mixed and all(map(_is_whole, args))  # As in `1 - mask`.
        if on_whole_numbers and _is_whole(result := evaluate_op(op, args, sizes)):
            return result
        # The roundings of a long sum add up as a random walk does.
        ulps = ULPS * max(1, math.sqrt(static_size(rounds.terms, sizes)) / 2)
        moved = [self._relative(x, ulps) if _carries(op, n) else x for n, x in enumerate(args)]
        for position, axes, reach in mixed:
            nearby = _largest_nearby(args[position], axes, reach)
            if isinstance(op, nn.ConvOp):
                own = abs(args[position]).max(op.channel_axis, keepdims=True, initial=0)
                nearby = np.fmin(nearby, WINOGRAD_RANGE * own)
            moved[position] = moved[position] + self._error(nearby, WINOGRAD_ULPS)
        result = self._relative(evaluate_op(op, moved, sizes), ulps)
        if rounds.is_bounded:
            size = np.nan_to_num(abs(args[0]), posinf=0) if isinstance(op, nn.GeluOp) else 1
            result = result + self._error(np.ones_like(result) * size, 1)
        return np.asarray(result, dtype)

    def _coarser(self, op: nn.ConvOp | nn.MatmulOp, x: Array, w: Array) -> tuple[Array, Array]:
        """Adds the errors of `precision="high"` to a product's operands."""
        kinds = {self._leeway.int16.get(node) for node in provenance.sources(op)} - {None}
        if Scaling.BOTH in kinds:
            steps = _largest_nearby(w, range(-1, 0), math.inf) * math.sqrt(x.shape[-1])
            return self._in_steps(x, _norms(x, -1)), self._in_steps(w, steps)
        if not kinds or (isinstance(op, nn.ConvOp) and op.groups.data > 1):
            return self._relative(x, TF32_ULPS) if self._leeway.tf32 else x, w
        axis = op.channel_axis if isinstance(op, nn.ConvOp) else -1
        rows = np.moveaxis(x, axis, -1)
        factors = _channel_sizes(op, w)
        steps = np.nan_to_num(_norms(rows * factors, -1) / factors, posinf=0)
        steps += _norms(rows, -1) if Scaling.SHARED in kinds else 0
        return np.moveaxis(self._in_steps(rows, steps), -1, axis), w

    def _in_steps(self, x: Array, norms: Array) -> Array:
        scale = np.broadcast_to(np.nan_to_num(norms, posinf=0) * np.finfo(F32).eps, x.shape)
        return np.asarray(x + self._error(scale / np.finfo(scale.dtype).eps, INT16_ULPS), x.dtype)

    def _mixed_axes(self, op: nn.TensorOp) -> list[tuple[int, range, float]]:
        """Lists the operands, axes and distances over which a fast algorithm mixes errors."""
        if isinstance(op, nn.ConvOp) and self._leeway.winograd & {*provenance.sources(op)}:
            first = 1 if op.channels_last.data else 2
            return [(0, range(first, first + len(op.strides.data)), WINOGRAD_REACH)]
        if isinstance(op, nn.MatmulOp) and self._leeway.strassen:
            return [(position, range(-2, 0), math.inf) for position in (0, 1)]
        return []

    def _error(self, scale: Array, ulps: float) -> Array:
        draws = self._random.random(scale.shape, np.float32) - np.float32(0.5)
        return np.asarray(scale * (draws * (2 * self._sign * ulps * np.finfo(scale.dtype).eps)))

    def _relative(self, x: Array, ulps: float) -> Array:
        if x.dtype.kind != "f" or x.dtype in WIDER:
            return x
        limit = np.inf if x.dtype == F64 else _HUGE
        return np.asarray(x + self._error(np.where(abs(x) < limit, x, 0), ulps), x.dtype)


def half_epsilon(module: ModuleOp) -> float:
    """Give the precision of a model's 16-bit activations, or 0 if it only stores weights so."""
    constants = Constness()
    casts = (op for op in walk(module) if isinstance(op, nn.CastOp) and op.input not in constants)
    dtypes = {nn.type_of(x).dtype for op in casts for x in (op.input, op.result)}
    return max((float(ml_dtypes.finfo(x).eps) for x in dtypes.intersection(HALVES)), default=0)


def _carries(op: nn.TensorOp, position: int) -> bool:
    """Whether to move an operand. Weights are large, and moving the other one does as well."""
    if isinstance(op, nn.PowOp):
        return position == 0  # A negative number has powers only at whole exponents.
    return not (position == 1 and isinstance(op, nn.ConvOp | nn.MatmulOp))


def _is_whole(x: Array) -> bool:
    """Arithmetic on small whole numbers is exact."""
    if x.dtype.kind != "f":
        return True
    return all(((part == np.rint(part)) & (abs(part) < 1 << 24)).all() for part in (x.flat[:8], x))


def _norms(x: Array, axis: int | tuple[int, ...]) -> Array:
    return np.asarray(np.sqrt(np.square(x, dtype=F64).sum(axis, keepdims=True)))


def _channel_sizes(op: nn.ConvOp | nn.MatmulOp, weights: Array) -> Array:
    """Returns the norm of the weights that each input channel meets, once columns have norm 1."""
    column, channel = (0, 1) if isinstance(op, nn.ConvOp) else (-1, -2)
    matrix = np.moveaxis(weights, (channel, column), (0, 1))
    matrix = matrix.reshape(*matrix.shape[:2], math.prod(matrix.shape[2:]))
    return _norms(np.nan_to_num(matrix / _norms(matrix, (0, 2))), (1, 2)).ravel()


def _largest_nearby(x: Array, axes: range, reach: float) -> Array:
    largest = abs(x)
    for axis in axes:
        if reach >= x.shape[axis]:
            largest = np.broadcast_to(largest.max(axis, keepdims=True, initial=0), x.shape)
            continue
        line = np.moveaxis(largest, axis, 0).copy()
        for _ in range(int(reach)):
            pairs = np.maximum(line[1:], line[:-1])
            line[1:] = pairs
            np.maximum(line[:-1], pairs, out=line[:-1])
        largest = np.moveaxis(line, 0, axis)
    return np.asarray(largest)
