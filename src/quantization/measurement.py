"""Measuring the noise that quantizing adds, on the samples that calibration kept."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F64, Array
from nnopt.dialects.nn.builder import Tensor, building, located
from nnopt.dialects.nn.encodings import stated_encodings
from nnopt.dialects.nn.interpreter.reference import Evaluator, evaluate_graph
from nnopt.dialects.quantization_report import decibels
from nnopt.quantization.pairs import Scheme
from nnopt.quantization.samples import Sample
from nnopt.transforms.integer.matching import Layer


@dataclass
class Noise:
    signal: float = 0.0
    noise: float = 0.0
    has_nan: bool = False
    """Whether the exact values held any. Like infinities, they count for nothing."""

    def add(self, exact: Array, approximate: Array) -> None:
        if exact.shape != approximate.shape:  # A count that depends on the data has changed.
            self.noise = np.inf
            return
        finite = np.isfinite(exact)
        self.has_nan |= bool(np.isnan(exact[~finite]).any())
        signal = exact[finite].astype(F64)
        error = approximate[finite] - signal
        self.signal += float(signal @ signal)
        self.noise += float(error @ error)

    @property
    def snr(self) -> float:
        return decibels(self.signal, self.noise)


@dataclass
class LayerNoise:
    """Holds the noise in the result of each integer or dynamic layer that has run."""

    alone: dict[SSAValue, Noise] = field(default_factory=lambda: defaultdict(Noise))
    accumulated: dict[SSAValue, Noise] = field(default_factory=lambda: defaultdict(Noise))

    def measure(self, graph: nn.Graph, scheme: Scheme, sample: Sample) -> list[Array]:
        """Measure each layer's noise, and return the float model's outputs.

        Three runs go side by side: the float model, the model with pairs, and one in which every
        layer starts afresh from the float model's values.
        """
        plan = scheme.plan
        ends = {end for op, end in plan.ends.items() if op not in plan.dynamic}
        dynamic, sizes = _DynamicNoise(self, scheme), {**sample.sizes, **FIRST_RUN}
        runs = exact, alone, accumulated = (
            _Intercepting(dict(sizes), layers=scheme.dynamic, handle=dynamic.in_float),
            Evaluator(dict(sizes)),
            _Intercepting(dict(sizes), layers=scheme.dynamic, handle=dynamic.quantized),
        )
        for run in runs:
            run.values.update(zip(graph.block.args, sample.arrays, strict=True))

        def rounded(value: SSAValue, array: Array) -> Array:
            return scheme.qparams_of[value].decode(scheme.qparams_of[value].encode(array))

        def operands(op: Operation, run: Evaluator, paired_from: Evaluator) -> list[Array]:
            arrays = [
                rounded(x, paired_from.values[x]) if plan.reads_quantized(op, x) else run.values[x]
                for x in op.operands
            ]
            return scheme.weights[op].among(op, arrays) if op in scheme.weights else arrays

        *ops, terminator = graph.block.ops
        last_reader = {
            x: op for op in graph.block.ops for inner in op.walk() for x in inner.operands
        }
        for op in ops:
            _step(exact, op, [exact.values[x] for x in op.operands])
            _step(accumulated, op, operands(op, accumulated, accumulated))
            if op in plan.integer_ops:
                alone.sizes = exact.sizes
                _step(alone, op, operands(op, alone, exact))
            else:
                alone.values.update({x: exact.values[x] for x in op.results})
            for result in ends.intersection(op.results):
                bounds = scheme.cut.get(plan.qparams_source(result), (-np.inf, np.inf))
                wanted = np.clip(exact.values[result], *bounds)
                for run, noises in ((alone, self.alone), (accumulated, self.accumulated)):
                    array = run.values[result]
                    noises[result].add(
                        wanted, rounded(result, array) if result in plan.paired else array
                    )
            for dead in (x for x in op.operands if last_reader[x] is op):
                for run in runs:
                    run.values.pop(dead, None)
        return [exact.values[x] for x in terminator.operands]


@dataclass(kw_only=True)
class _Intercepting(Evaluator):
    """This hands some layers to a function, wherever they are: also inside loops and branches."""

    layers: Container[Operation]
    handle: Callable[[nn.TensorOp, list[Array], dict[str, int]], Array]

    def op(self, op: Operation, operands: list[Array]) -> list[Array]:
        if isinstance(op, nn.TensorOp) and op in self.layers:
            return [self.handle(op, operands, self.sizes)]
        return super().op(op, operands)


class _DynamicNoise:
    """Measures the dynamic layers on one sample. The float run must reach each of them first."""

    def __init__(self, noise: LayerNoise, scheme: Scheme) -> None:
        self.noise, self.layers = noise, scheme.dynamic
        self.waiting: dict[Operation, deque[Array]] = defaultdict(deque)

    def in_float(self, op: nn.TensorOp, operands: list[Array], sizes: dict[str, int]) -> Array:
        (exact,) = Evaluator(sizes).op(op, operands)
        self.noise.alone[op.result].add(exact, self._evaluate(op, operands, sizes))
        self.waiting[op].append(exact)
        return exact

    def quantized(self, op: nn.TensorOp, operands: list[Array], sizes: dict[str, int]) -> Array:
        result = self._evaluate(op, operands, sizes)
        if self.waiting[op]:  # The noise may have changed the course of a loop or a branch.
            self.noise.accumulated[op.result].add(self.waiting[op].popleft(), result)
        return result

    def _evaluate(self, op: nn.TensorOp, operands: list[Array], sizes: dict[str, int]) -> Array:
        block = Block(arg_types=op.operand_types)
        with building(block.add_op), located(op.location):
            result = self.layers[op].build(op, [*map(Tensor, block.args)])
        block.add_op(func.ReturnOp(result.value))
        return Evaluator(sizes).block(block, operands)[0]


def _step(run: Evaluator, op: Operation, operands: list[Array]) -> None:
    """Evaluate one op. An extra operand is a bias that bias correction has added."""
    results = run.op(op, operands[: len(op.operands)])
    if isinstance(op, Layer) and len(operands) > len(op.operands):
        trailing = results[0].ndim - op.channel_axis - 1
        results = [results[0] + operands[-1].reshape([-1] + [1] * trailing)]
    run.values.update(zip(op.results, results, strict=True))


def output_ratios(
    quantized: ModuleOp, samples: Sequence[Sample], expected: Sequence[Sequence[Array]]
) -> dict[str, float]:
    """Return each output's signal-to-noise ratio, for the integer model against the float one."""
    graph = nn.Graph.of(quantized)
    qparams_of = stated_encodings(quantized)
    noises = {name: Noise() for name in graph.outputs}
    for sample, exact in zip(samples, expected, strict=True):
        given = zip(graph.inputs, sample.arrays, strict=True)
        inputs = [
            qparams.encode(x) if (qparams := qparams_of.get(("input", name))) else x
            for name, x in given
        ]
        for name, wanted, got in zip(
            noises, exact, evaluate_graph(graph, inputs, sample.sizes), strict=True
        ):
            qparams = qparams_of.get(("output", name))
            noises[name].add(wanted, qparams.decode(got) if qparams else got)
    return {name: noise.snr for name, noise in noises.items()}
