"""Quantizing a model, from first step to last."""

from __future__ import annotations

import bisect
import difflib
import fnmatch
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.encodings import attach_report
from nnopt.dialects.nn.known_values import constant_value
from nnopt.dialects.quantization_report import (
    DYNAMIC,
    FloatEntry,
    LayerEntry,
    OutputEntry,
    Report,
    TensorEntry,
)
from nnopt.dialects.stages import Stage, new_context
from nnopt.errors import InputError, ModelError, UnsupportedError, UsageError
from nnopt.quantization.calibration import Calibration, calibrate
from nnopt.quantization.dynamic import DynamicLayer, dynamic_layer
from nnopt.quantization.measurement import LayerNoise, output_ratios
from nnopt.quantization.pairs import Scheme, with_pairs
from nnopt.quantization.plan import KNOCK_ON_REASONS, QuantPlan, make_plan, name_of, touches_floats
from nnopt.quantization.preparation import prepare
from nnopt.quantization.samples import Samples, stream
from nnopt.quantization.settings import Settings
from nnopt.quantization.synthetic import synthetic_samples
from nnopt.quantization.weights import stored_weights
from nnopt.runtime.inputs import is_float
from nnopt.support.progress import Progress
from nnopt.targets.signatures import feedback_of
from nnopt.transforms.fuse import dissolve_groups
from nnopt.transforms.integer.layers import IntegerLayersPass
from nnopt.transforms.integer.survey import kind, layer_names, survey


@dataclass(frozen=True)
class Quantized:
    module: ModuleOp
    """This form of the model has integer layers."""
    pairs: ModuleOp
    """This form has float layers between pairs, which is how ONNX describes it."""
    report: Report


def quantize(
    module: ModuleOp, samples: Samples | None, settings: Settings, progress: Progress
) -> Quantized:
    """Quantize `module`, which is changed and cannot be used afterwards."""
    settings = settings.without_samples() if samples is None else settings
    graph = _float_graph(module)
    named = _matching_names(graph, settings.keep_float)
    size = _weight_bytes(module)
    prepare(module, settings)
    kept = {
        op: "it was named"
        for op in graph.block.walk()
        if op.results and named.intersection(layer_names(op))
    }
    plan = make_plan(graph, settings, kept)
    if settings.integer_only:
        _refuse_floats(plan.reasons)
    job = _Job(module, settings, progress)
    attempt = job.without_samples(plan) if samples is None else job.calibrated(plan, samples)
    if settings.min_snr is not None and attempt.worst < settings.min_snr:
        attempt = job.within_budget(attempt, kept, settings.min_snr)
    report = job.report(attempt, size)
    for form in (attempt.module, attempt.pairs):
        attach_report(form, report)
    return Quantized(attempt.module, attempt.pairs, report)


@dataclass(frozen=True)
class _Attempt:
    scheme: Scheme
    pairs: ModuleOp
    module: ModuleOp
    ratios: Mapping[str, float]

    @property
    def worst(self) -> float:
        return min(self.ratios.values())


class _Job:
    def __init__(self, module: ModuleOp, settings: Settings, progress: Progress) -> None:
        self.module, self.graph, self.settings = module, nn.Graph.of(module), settings
        self.calibration, self.progress = Calibration({}), progress
        self._is_synthetic, self._unmeasured = False, ""
        self._dynamic: dict[nn.TensorOp, DynamicLayer] = {}
        self._expected: list[list[Array]] = []
        self._noise: tuple[Scheme, LayerNoise] | None = None

    def calibrated(self, plan: QuantPlan, samples: Samples) -> _Attempt:
        feedback = feedback_of(self.module)
        given = stream(samples, feedback.inputs, are_frames=bool(feedback.states))
        self.calibration = calibrate(self.module, plan, given, self.settings, self.progress)
        return self.attempt(plan)

    def without_samples(self, plan: QuantPlan) -> _Attempt:
        """Synthetic inputs only measure the noise, so a model that refuses them goes unmeasured."""
        self._is_synthetic = True
        try:
            samples = synthetic_samples(self.module, feedback_of(self.module).inputs)
            attempt = self.calibrated(plan, samples)
            if not self._has_met_nan(attempt.scheme):
                return attempt
            self._unmeasured = "it computes NaN"
        except InputError as error:
            self._unmeasured = str(error)
        if self.settings.min_snr is not None:
            raise UsageError(
                f"an error budget needs samples here, since the model fails on synthetic inputs: "
                f"{self._unmeasured}; give some with --calibration, or samples="
            )
        self.calibration, self._expected, self._noise = Calibration({}), [], None
        return replace(self.attempt(plan), ratios={})

    def _has_met_nan(self, scheme: Scheme) -> bool:
        """The layers count too, since an argmax or a comparison after them would hide it."""
        outputs = (x for run in self._expected for x in run if is_float(x.dtype))
        layers = self.layer_noise(scheme).alone.values()
        return any(np.isnan(x).any() for x in outputs) or any(x.has_nan for x in layers)

    def dynamic_layers(self, plan: QuantPlan) -> Mapping[nn.TensorOp, DynamicLayer]:
        """Each layer's weights are quantized once, and dense layers that share them still do."""
        shared: dict[Hashable, DynamicLayer] = {}
        for op in (x for x in plan.dynamic if x not in self._dynamic):
            self.progress(f"quantizing weights: layer {len(self._dynamic) + 1}")
            key = (
                op if isinstance(op, nn.ConvOp) else (op.name, nn.constant_blob(stored_weights(op)))
            )
            if key not in shared:
                shared[key] = dynamic_layer(op, self.settings)
            self._dynamic[op] = shared[key]
        return self._dynamic

    def attempt(self, plan: QuantPlan) -> _Attempt:
        scheme = Scheme.of(plan, self.calibration, self.settings, self.dynamic_layers(plan))
        pairs = with_pairs(self.module, scheme, integer_io=self.settings.io == "int8")
        module = pairs.clone()
        IntegerLayersPass(fixed_point=self.settings.integer_only).apply(new_context(), module)
        _locate_conversions(module)
        if self.settings.integer_only:
            _refuse_floats(dict.fromkeys(_float_arithmetic(module), "its scales are too far apart"))
        if not self._expected:
            self.layer_noise(scheme)
        ratios = output_ratios(module, self.calibration.kept, self._expected)
        return _Attempt(scheme, pairs, module, ratios)

    def layer_noise(self, scheme: Scheme) -> LayerNoise:
        if self._noise is None or self._noise[0] is not scheme:
            self.progress("measuring the layers")
            noise, samples = LayerNoise(), self.calibration.kept
            self._expected = [noise.measure(self.graph, scheme, sample) for sample in samples]
            self._noise = scheme, noise
        return self._noise[1]

    def within_budget(
        self, full: _Attempt, kept: Mapping[Operation, str], budget: float
    ) -> _Attempt:
        """Keep the noisiest layers in float, as few as a bisection finds to be enough."""
        noise, ends = self.layer_noise(full.scheme), full.scheme.plan.ends
        ranked = sorted(ends, key=lambda op: noise.alone[ends[op]].snr)
        reasons = [
            (
                op,
                f"{noise.alone[ends[op]].snr:.1f} dB alone is too noisy for {budget:g} dB in all",
            )
            for op in ranked
        ]

        @cache
        def without(count: int) -> _Attempt:
            self.progress(f"searching: {count} layers in float")
            return self.attempt(
                make_plan(self.graph, self.settings, {**kept, **dict(reasons[:count])})
            )

        counts = range(1, len(ranked) + 1)
        first = bisect.bisect_left(counts, True, key=lambda count: without(count).worst >= budget)
        if first == len(counts):
            raise UsageError(
                f"{budget:g} dB is out of reach: with every layer in float the outputs have "
                f"{without(len(ranked)).worst:.1f} dB; ask for less, or for float outputs"
            )
        return without(counts[first])

    def report(self, attempt: _Attempt, size_before: int) -> Report:
        plan, noise = attempt.scheme.plan, self.layer_noise(attempt.scheme)
        kept = self.calibration.kept
        layers = (
            LayerEntry(
                layer_names(op)[0], kind(op), noise.alone[end].snr, noise.accumulated[end].snr
            )
            for op, end in plan.ends.items()
            if end in noise.accumulated
        )
        floats: dict[str, FloatEntry] = {}
        for op, reason in plan.reasons.items():  # A source node may have become several ops.
            name = layer_names(op)[0]
            floats.setdefault(name, FloatEntry(name, kind(op), reason))
        return replace(
            survey(attempt.module),
            method=DYNAMIC if self.settings.activations == "dynamic" else self.settings.method,
            samples=0 if self._is_synthetic else self.calibration.count,
            unmeasured=self._unmeasured,
            dynamic_layers=len(plan.dynamic),
            int4_layers=sum(isinstance(x, nn.MatmulOp) for x in plan.dynamic)
            * (self.settings.weights == "int4"),
            measured_samples=sum(1 if self._is_synthetic else x.rows for x in kept),
            integer_only=self.settings.integer_only,
            weight_bytes_before=size_before,
            weight_bytes_after=_weight_bytes(attempt.module),
            tensors=tuple(self._tensors(attempt.scheme)),
            layers=tuple(layers),
            float_layers=tuple(floats.values()),
            outputs=tuple(OutputEntry(*item) for item in attempt.ratios.items()),
        )

    def _tensors(self, scheme: Scheme) -> Iterator[TensorEntry]:
        values = [
            *self.graph.block.args,
            *(x for op in self.graph.block.walk() for x in op.results),
        ]
        for value in values:
            if isinstance(op := value.owner, Operation) and op in scheme.weights:
                yield _weights_entry(stored_weights(op), scheme.weights[op].scale, self.graph)
            if isinstance(op, Operation) and op in scheme.dynamic:
                steps = np.abs(scheme.dynamic[op].scales.array)  # They are too many to list.
                ends = np.array([steps.min(), steps.max()])
                yield _weights_entry(stored_weights(op), ends, self.graph)
            if qparams := scheme.qparams_of.get(value):
                low, high = self.calibration.observed[value].extremes
                name = name_of(value, self.graph)
                yield TensorEntry(name, "activation", low, high, qparams.scale, qparams.zero_point)


def _weights_entry(stored: SSAValue, scales: Array, graph: nn.Graph) -> TensorEntry:
    exact = constant_value(stored)
    assert exact is not None
    steps = [float(f"{x:.7g}") for x in scales.ravel()]
    low, high, scale = float(exact.min()), float(exact.max()), steps if steps[1:] else steps[0]
    return TensorEntry(name_of(stored, graph), "weights", low, high, scale, 0)


def _float_graph(module: ModuleOp) -> nn.Graph:
    if (stage := Stage.of(module)) != Stage.NN:
        raise UsageError(f"a model is quantized in the nn stage, and this one is at {stage}")
    graph = nn.Graph.of(module)
    dissolve_groups(graph)
    if any(isinstance(op, nn.QuantizedOp) for op in module.walk()):
        raise ModelError(
            "the model is quantized already; compile it as it is, or give the float model"
        )
    if any(isinstance(op, nn.WinogradOp) for op in module.walk()):
        raise ModelError(
            "Winograd's transforms do not survive rounding; quantize the model before -O3"
        )
    return graph


def _matching_names(graph: nn.Graph, patterns: tuple[str, ...]) -> set[str]:
    known = dict.fromkeys(name for op in graph.block.walk() for name in provenance.sources(op))
    matched: set[str] = set()
    for pattern in patterns:
        found = (
            [pattern] if pattern in known else [x for x in known if fnmatch.fnmatchcase(x, pattern)]
        )
        if not found:
            near = difflib.get_close_matches(pattern, known, 1)
            hint = f"did you mean '{near[0]}'?" if near else "`nnopt inspect` lists the names"
            raise UsageError(f"the model has no layer '{pattern}' to keep in float; {hint}")
        matched.update(found)
    return matched


def _refuse_floats(reasons: Mapping[Operation, str]) -> None:
    """Raise an error for a layer in float, preferring one that is itself the cause."""
    for op, reason in sorted(reasons.items(), key=lambda item: item[1] in KNOCK_ON_REASONS):
        raise UnsupportedError(
            f"{provenance.describe(op)} cannot run without floating point: {reason}; "
            "cut the model before it with --outputs, or do without the integer-only mode"
        )


def _float_arithmetic(module: ModuleOp) -> Iterator[Operation]:
    for op in module.walk():
        is_boundary = isinstance(op, nn.QuantizeOp | nn.DequantizeOp | nn.ConstantOp)
        if isinstance(op, nn.TensorOp) and not is_boundary and touches_floats(op):
            yield op


def _locate_conversions(module: ModuleOp) -> None:
    """Attribute each remaining conversion to the layer whose input or result it converts."""
    for op in module.walk():
        if isinstance(op, nn.QuantizeOp | nn.DequantizeOp) and not provenance.sources(op):
            near = (op.input.owner, *(use.operation for use in op.result.uses))
            located = (x for x in near if isinstance(x, Operation) and provenance.sources(x))
            op.location = next(located, op).location


def _weight_bytes(module: ModuleOp) -> int:
    blobs = {op.value.data for op in module.walk() if isinstance(op, nn.ConstantOp)}
    return sum(blob.array.nbytes for blob in blobs)
