"""Running the float model on the samples, once, to see what its tensors hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.abi.entropy import fixed_entropy
from nnopt.compilation.codegen import make_program
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError
from nnopt.options import choose_target
from nnopt.passes.manager import Pipeline
from nnopt.quantization.balance import find_channel_groups
from nnopt.quantization.plan import QuantPlan, has_own_weights, name_of
from nnopt.quantization.ranges import Histogram, Observed
from nnopt.quantization.samples import Sample
from nnopt.quantization.settings import Settings
from nnopt.quantization.weights import input_channel_axis
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.support.progress import Progress
from nnopt.targets.signatures import feedback_of

MAX_KEPT = 32
KEPT_ELEMENTS = 16_000_000
"""The kept samples hold at most this many observed elements, which bounds the time to measure."""

BUDGET_FACTOR = 4
"""A search for an error budget keeps so many times more, or it would fit those few samples."""

_WEIGHTS_PER_ELEMENT = 32
"""Decoding so many weights takes about as long as measuring one element of a result."""

_LAYER_OVERHEAD = 50_000
"""Interpreting a dynamic layer's ops takes as long as so many elements, however short it is."""


@dataclass
class Calibration:
    observed: dict[SSAValue, Observed]
    count: int = 0
    kept: list[Sample] = field(default_factory=list)
    """Errors are measured on these few samples, which are drawn evenly from the stream."""


def calibrate(
    module: ModuleOp,
    plan: QuantPlan,
    samples: Iterator[Sample],
    settings: Settings,
    progress: Progress,
) -> Calibration:
    """Observe the tensors' ranges and balance the channels, which changes the module's weights."""
    graph, first = nn.Graph.of(module), next(samples)  # Bad data is reported before slow work.
    streams = list(find_channel_groups(plan)) if settings.balances else []
    axes = {value: stream.axis for stream in streams for value in stream.values}
    result = Calibration({x: _observer(x, plan, settings, axes.get(x)) for x in plan.paired})
    given = itertools.chain([first], samples)
    if plan.paired or states_of(module):
        progress("compiling the float model")
        observations = _runs(module, _probing(module, list(result.observed)), given)
    else:
        observations = ((sample, list[Array]()) for sample in given)
    random, room = np.random.default_rng(0), MAX_KEPT
    elements = KEPT_ELEMENTS * (1 if settings.min_snr is None else BUDGET_FACTOR)
    for runs, (sample, tensors) in enumerate(observations):
        for (value, observed), tensor in zip(result.observed.items(), tensors, strict=False):
            if not observed.add(tensor):
                raise InputError(
                    f"{sample.place}: '{name_of(value, graph)}' becomes NaN or infinite, so it "
                    "has no range; check the data, or keep the layers around it in float"
                )
        result.count += sample.rows
        progress(f"{'calibrating' if plan.paired else 'reading'}: sample {result.count}")
        cost = sum(x.size for x in tensors) + _dynamic_cost(plan, sample)
        room = min(room, max(elements // max(cost, 1), 1))
        slot = runs if runs < room else int(random.integers(runs + 1))
        if slot < room:  # The caller may fill the same arrays again.
            copy = replace(sample, arrays=[x.copy() for x in sample.arrays])
            result.kept[slot : slot + 1] = [copy]
        del result.kept[room:]
    for stream in streams:
        stream.balance(result.observed)
    graph.dce()
    return result


def _dynamic_cost(plan: QuantPlan, sample: Sample) -> int:
    """Count the work of measuring the dynamic layers on a sample, in observed elements."""
    with index.using_hints(sample.sizes):
        return len(plan.dynamic) * _LAYER_OVERHEAD + sum(
            index.size_hint(op.type.size + nn.type_of(op.operands[1]).size // _WEIGHTS_PER_ELEMENT)
            for op in plan.dynamic
        )


def _runs(
    module: ModuleOp, model: Model, samples: Iterator[Sample]
) -> Iterator[tuple[Sample, list[Array]]]:
    """Yield each sample, with the state that the earlier ones left, and the tensors computed."""
    feedback, state = feedback_of(module), dict[str, Array]()
    for sample in samples:
        frame = {x.name: array for x, array in zip(feedback.inputs, sample.arrays, strict=True)}
        try:
            inputs = feedback.step_inputs(frame, state)
            with fixed_entropy():  # The same samples give the same scales.
                outputs = model.run(inputs)
        except InputError as error:
            raise InputError(f"{sample.place}: {error}") from None
        state = feedback.next_state(inputs, outputs)
        arrays, sizes = bind_inputs(model.inputs, inputs)
        yield replace(sample, arrays=arrays, sizes=sizes), list(feedback.outputs(outputs).values())


def _observer(
    value: SSAValue, plan: QuantPlan, settings: Settings, balanced: int | None
) -> Observed:
    layers = (x for x in plan.products if x.input is value and has_own_weights(x))
    axes = {input_channel_axis(layer) for layer in layers if settings.correct_bias}
    histogram = None if settings.method == "minmax" else Histogram()
    return Observed(histogram, frozenset(axis for axis in axes if axis is not None), balanced)


def _probing(module: ModuleOp, values: list[SSAValue]) -> Model:
    """Compile the model with those values as its outputs, bypassing the compile cache."""
    twins: dict[SSAValue, SSAValue] = {}
    copy = module.clone(twins)
    graph = nn.Graph.of(copy)
    if values:
        fed = {state.output: graph.outputs[state.output] for state in states_of(module)}
        graph.set_outputs({f"#{n}": twins[value] for n, value in enumerate(values)} | fed)
    target = choose_target("cpu", None)
    Pipeline.of(2, target).for_code().run(copy, Stage.LLVM)
    return make_program(copy, target).load()
