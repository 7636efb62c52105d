"""The report on a model that another tool quantized: its scales, and what stayed in float and why.

There is no float model to compare with, so it has no signal-to-noise ratios.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import NAMES
from nnopt.dialects.nn.encodings import describe_tensors
from nnopt.dialects.nn.known_values import constant_value
from nnopt.dialects.quantization_report import FloatEntry, InterfaceEntry, Report, TensorEntry
from nnopt.transforms.integer.interface import producer_qparams
from nnopt.transforms.integer.matching import Layer, is_bytes, is_move


def survey(module: ModuleOp) -> Report:
    """Report on a module whose integer layers have been formed."""
    ops = [op for op in module.walk() if isinstance(op, nn.TensorOp)]
    floats = {layer_names(op)[0]: (op, reason) for op in ops if (reason := _why_in_float(op))}
    products = [op for op in ops if isinstance(op, Layer | nn.PackedMatmulOp)]
    products = [op for op in products if not _is_rotation(op)]
    return Report(
        products=len(products),
        integer_products=sum(op.type.dtype.kind != "f" or _multiplies_bytes(op) for op in products),
        interface=tuple(_interface(module)),
        tensors=tuple(_tensors(ops)),
        float_layers=tuple(FloatEntry(name, kind(op), why) for name, (op, why) in floats.items()),
    )


def layer_names(op: Operation) -> tuple[str, ...]:
    """Return an op's source nodes. One that has none is called after its kind and its place."""
    assert op.parent is not None
    return provenance.sources(op) or (f"{op.name[3:]}_{op.parent.get_operation_index(op)}",)


def kind(op: Operation) -> str:
    return op.kind.data if isinstance(op, nn.ReduceOp) else op.name.removeprefix("nn.")


def _interface(module: ModuleOp) -> Iterator[InterfaceEntry]:
    graph = nn.Graph.of(module)
    for side, values in (("input", graph.inputs), ("output", graph.outputs)):
        types = {name: nn.type_of(value) for name, value in values.items()}
        for spec in describe_tensors(module, side, types):  # type: ignore[arg-type]
            if spec.encoding is not None:
                yield InterfaceEntry(side, spec.name, f"{spec.dtype} with {spec.encoding}")


def _tensors(ops: list[nn.TensorOp]) -> Iterator[TensorEntry]:
    for op in ops:
        if isinstance(op, nn.QuantizedOp) and (qparams := producer_qparams(op.result, {})):
            limits = (
                (op.low.data, op.high.data) if isinstance(op, nn.RequantizeOp) else qparams.limits
            )
            low, high = qparams.decode(limits).tolist()
            name = layer_names(op)[-1]
            yield TensorEntry(name, "activation", low, high, qparams.scale, qparams.zero_point)


def _why_in_float(op: nn.TensorOp) -> str | None:
    """Explain why a contraction, or another op between pairs, stayed in float."""
    if op.type.dtype.kind != "f" or isinstance(op, nn.QuantizedOp | nn.ConstantOp) or is_move(op):
        return None
    if isinstance(op, nn.PackedMatmulOp):
        reason = "the model quantizes only its weights, which stay packed"
        return None if _multiplies_bytes(op) else reason
    if _is_rotation(op):
        return None
    if not isinstance(op, Layer):
        is_encoded = all(isinstance(use.operation, nn.QuantizeOp) for use in op.result.uses)
        is_paired = op.result.first_use and is_encoded and any(map(_decoder, op.operands))
        return "it has no integer form for these operands" if is_paired else None
    x, weights = _decoder(op.input), _decoder(op.weights)
    if weights is None:
        return "the model does not quantize its weights" + " or its input" * (x is None)
    if x is None:
        return "the model does not quantize its input"
    for quantized in (x.input, weights.input):
        if not is_bytes(quantized):
            return f"it reads {NAMES[nn.type_of(quantized).dtype]}, and integer layers take bytes"
    return "its scales are not constants that hold for a whole sum, or the sum could overflow"


def _is_rotation(op: nn.TensorOp) -> bool:
    """Tell whether a product only mixes the elements of the blocks that a layer then quantizes."""
    if not isinstance(op, nn.MatmulOp) or constant_value(op.input) is None:
        return False
    value: SSAValue = op.result
    while isinstance(view := value.get_user_of_unique_use(), nn.ReshapeOp):
        value = view.result
    return {type(use.operation) for use in value.uses} == {nn.AbsOp, nn.QuantizeOp}


def _multiplies_bytes(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.PackedMatmulOp) and _decoder(op.input) is not None


def _decoder(value: SSAValue) -> nn.DequantizeOp | None:
    while isinstance(op := value.owner, nn.TensorOp) and is_move(op):
        value = op.operands[0]
    return op if isinstance(op, nn.DequantizeOp) else None
