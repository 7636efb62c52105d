"""The quantized model in its portable form: float layers between quantize and dequantize pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.debug_info.history import amend_history
from nnopt.dialects.nn.builder import Tensor, build, constant, located, rebuild
from nnopt.dialects.nn.decompositions.requantization import dequantize, quantize
from nnopt.dialects.nn.encodings import ENCODINGS_ATTRIBUTE, Side, state_encodings, stated_encodings
from nnopt.dialects.nn.known_values import constant_name
from nnopt.dialects.nn.state import declare_states, states_of
from nnopt.quantization.calibration import Calibration
from nnopt.quantization.dynamic import DynamicLayer
from nnopt.quantization.plan import QuantPlan, has_own_weights
from nnopt.quantization.saturation import Bounds, narrow_ranges
from nnopt.quantization.settings import Settings
from nnopt.quantization.weights import (
    QuantWeights,
    input_channel_axis,
    quantize_table,
    quantize_weights,
)
from nnopt.transforms.canonicalize import cse
from nnopt.transforms.insertion import building_after, building_before
from nnopt.transforms.integer.matching import Layer


@dataclass(frozen=True)
class Scheme:
    """A scheme is a plan together with its scales, zero points and quantized weights."""

    plan: QuantPlan
    qparams_of: Mapping[SSAValue, QuantParams]
    weights: Mapping[Operation, QuantWeights]
    cut: Mapping[SSAValue, Bounds]
    """Clipping each value at these bounds does no harm, so it does not count as noise."""
    dynamic: Mapping[Operation, DynamicLayer]

    @staticmethod
    def of(
        plan: QuantPlan,
        calibration: Calibration,
        settings: Settings,
        layers: Mapping[nn.TensorOp, DynamicLayer],
    ) -> Scheme:
        """`layers` holds at least the plan's dynamic layers, which do not depend on the plan."""
        observed = calibration.observed
        sources = {plan.qparams_source(x) for x in plan.paired}
        own = {source: observed[source].qparams(settings) for source in sources}
        cut = narrow_ranges(plan, own)
        qparams_of = {x: own[plan.qparams_source(x)] for x in plan.paired}
        weights: dict[Operation, QuantWeights] = {
            op: quantize_table(op, settings) for op in plan.embeddings
        }
        for layer in filter(has_own_weights, plan.products):
            axis = input_channel_axis(layer)
            means = None if axis is None else observed[layer.input].means(axis)
            weights[layer] = quantize_weights(layer, qparams_of[layer.input].scale, means, settings)
        return Scheme(plan, qparams_of, weights, cut, {op: layers[op] for op in plan.dynamic})


def with_pairs(module: ModuleOp, scheme: Scheme, integer_io: bool) -> ModuleOp:
    """Return a copy of the float module with quantize and dequantize pairs in it."""
    twins: dict[SSAValue, SSAValue] = {}
    copy = module.clone(twins)
    graph, source = nn.Graph.of(copy), nn.Graph.of(module)
    ops = dict(zip(module.walk(), copy.walk(), strict=True))
    outputs = graph.outputs
    for value, qparams in scheme.qparams_of.items():
        twin, is_given = twins[value], integer_io and value in source.block.args
        if is_given:
            twin = Rewriter.replace_value_with_new_type(
                twin, nn.TensorType.of(qparams.dtype, Tensor(twin).shape)
            )
        with building_after(twin):
            quantized = Tensor(twin) if is_given else quantize(Tensor(twin), qparams)
            decoded = dequantize(quantized, qparams).value
        for use in value.uses:
            if is_given or scheme.plan.reads_quantized(use.operation, value):
                ops[use.operation].operands[use.index] = decoded
        for name, output in source.outputs.items():
            if output is value and (integer_io or value.owner in scheme.plan.integer_ops):
                outputs[name] = quantized.value if integer_io else decoded
    if integer_io:
        _state_interface(copy, source, scheme)
        outputs |= _fed_back(copy, source, scheme, outputs)
    graph.set_outputs(outputs)
    for layer, weights in scheme.weights.items():
        twin_layer = ops[layer]
        if isinstance(twin_layer, nn.GatherOp):
            _replace_table(twin_layer, weights)
        else:
            assert isinstance(twin_layer, Layer)
            _replace_weights(twin_layer, weights)
    for layer, dynamic in scheme.dynamic.items():
        _replace_layer(ops[layer], dynamic)
    graph.dce()
    if scheme.dynamic:
        cse(graph)  # The layers that read one input share its quantization.
        # The ops are counted anew, or a rotation would pass for the product that it serves.
        amend_history(graph.function, ops=None)
    return copy


def _state_interface(module: ModuleOp, source: nn.Graph, scheme: Scheme) -> None:
    """Record the interface's scales, which the pairs omit for an input that no layer reads."""
    sides: dict[Side, Mapping[str, SSAValue]] = {"input": source.inputs, "output": source.outputs}
    named = (((side, name), x) for side, values in sides.items() for name, x in values.items())
    state_encodings(module, {k: scheme.qparams_of[x] for k, x in named if x in scheme.qparams_of})


def _fed_back(
    module: ModuleOp, source: nn.Graph, scheme: Scheme, outputs: Mapping[str, SSAValue]
) -> dict[str, SSAValue]:
    """Convert each state output to the form of the input that it feeds."""
    graph, states, fed, encodings = nn.Graph.of(module), [], {}, stated_encodings(module)
    for state in states_of(module):
        old = scheme.qparams_of.get(source.inputs[state.input])
        new, x = scheme.qparams_of.get(source.outputs[state.output]), Tensor(outputs[state.output])
        if new != old:
            with building_before(graph.terminator):
                x = dequantize(x, new) if new else x
                x = quantize(x, old) if old else x
        encodings.pop(("output", state.output), None)
        if old:
            encodings["output", state.output] = encodings["input", state.input]
        fed[state.output] = x.value
        states.append(replace(state, fill=old.zero_point) if old else state)
    module.attributes.pop(ENCODINGS_ATTRIBUTE, None)
    state_encodings(module, encodings)
    declare_states(module, states)
    return fed


def _replace_layer(op: Operation, dynamic: DynamicLayer) -> None:
    assert isinstance(op, nn.TensorOp)
    with building_before(op), located(op.location):
        op.result.replace_all_uses_with(dynamic.build(op, [*map(Tensor, op.operands)]).value)


def _replace_weights(layer: Layer, weights: QuantWeights) -> None:
    name = constant_name(layer.weights)
    with building_after(layer.result):
        quantized = constant(weights.quantized, name=name)
        scale = constant(weights.scale, name=f"{name}.scale")
        operands = [Tensor(layer.input), build(nn.DequantizeOp, quantized, scale)]
        if weights.bias is not None:
            counted = constant(weights.bias, name=f"{name}.bias")
            operands.append(
                build(nn.DequantizeOp, counted, constant(weights.unit, name=f"{name}.unit"))
            )
        with located(layer.location):
            layer.result.replace_all_uses_with(rebuild(layer, *operands).value)


def _replace_table(embedding: nn.GatherOp, table: QuantWeights) -> None:
    """The rows are picked first, so that no runtime makes floats of the whole table."""
    name = constant_name(embedding.input)
    with building_after(embedding.result):
        quantized = constant(table.quantized, name=name)
        scale = constant(table.scale, name=f"{name}.scale")
        with located(embedding.location):
            rows = rebuild(embedding, quantized, Tensor(embedding.positions))
        embedding.result.replace_all_uses_with(build(nn.DequantizeOp, rows, scale).value)
