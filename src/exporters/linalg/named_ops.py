"""The `nn` ops that upstream has names for. Its tools tile and vectorize these best."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import formula, index, nn
from nnopt.dialects.dtypes import lowest
from nnopt.dialects.index import Shape
from nnopt.exporters.linalg.formulas import Exporter
from nnopt.exporters.linalg.writer import Value, Writer, typed

_SPACE = {1: "w", 2: "hw", 3: "dhw"}


def export_named(w: Writer, op: nn.TensorOp, operands: Sequence[Value]) -> Value | None:
    """Write an op under upstream's name for it, or give None if there is none."""
    if any(0 in x.shape for x in operands) and not isinstance(op, nn.ReshapeOp):
        return None
    match op:
        case nn.ReshapeOp():
            return w.reshape(operands[0], op.type.shape)
        case nn.TransposeOp():
            return w.transpose(operands[0], op.order.data)
        case nn.PadOp() if all(index.at_most(0, pad) for pad in op.pads.data):
            rank = len(op.type.shape)
            return w.pad(operands[0], op.pads.data[:rank], op.pads.data[rank:], op.fill.data)
        case nn.SizesOp() if op.values.data:
            sizes = (
                w.scalar(f"arith.index_cast {w.size(x)} : index to i64") for x in op.values.data
            )
            return w.tensor(
                f"tensor.from_elements {', '.join(sizes)} :", op.type.dtype, op.type.shape
            )
        case nn.MatmulOp():
            return _matmul(w, op, operands)
        case nn.ConvOp() if len(op.strides.data) in _SPACE:
            return _convolution(w, op, operands)
        case nn.MaxPoolOp() if len(op.strides.data) in _SPACE:
            return _max_pool(w, op, operands[0])
    return None


def _matmul(w: Writer, op: nn.MatmulOp, operands: Sequence[Value]) -> Value | None:
    a, b = (_signed(w, op, x) for x in operands[:2])
    (*batch, rows, columns), depth = op.type.shape, a.shape[-1]
    count = index.product(batch)
    shapes: list[Shape]
    if len(b.shape) == 2:
        name, shapes = "matmul", [(count * rows, depth), (depth, columns), (count * rows, columns)]
    elif a.shape[:-2] == b.shape[:-2]:
        matrices = (rows, depth), (depth, columns), (rows, columns)
        name, shapes = "batch_matmul", [(count, *sizes) for sizes in matrices]
    else:
        return None
    inputs = [w.reshape(a, shapes[0]), w.reshape(b, shapes[1])]
    start = _start(w, op, operands[2:], shapes[2], len(shapes[2]) - 1)
    return w.reshape(_structured(w, name, inputs, start), op.type.shape)


def _convolution(w: Writer, op: nn.ConvOp, operands: Sequence[Value]) -> Value | None:
    rank, groups, is_last = len(op.strides.data), op.groups.data, op.channels_last.data
    filters, depth, *window = operands[1].shape
    is_depthwise = groups > 1 and depth == 1 and filters == groups
    if groups > 1 and not is_depthwise and rank != 2:
        return None
    x, weights = (
        _signed(w, op, _padded(w, op, operands[0], op.fill.data)),
        _signed(w, op, operands[1]),
    )
    start = _start(w, op, operands[2:], op.type.shape, op.channel_axis)
    space, spatial = _SPACE[rank], range(2, 2 + rank)
    image = f"n{space}c" if is_last else f"nc{space}"
    if is_depthwise:
        weights = w.reshape(weights, (filters, *window))
        weights = w.transpose(weights, [*range(1, 1 + rank), 0]) if is_last else weights
        name = f"depthwise_conv_{rank}d_{image}_{space + 'c' if is_last else 'c' + space}"
    elif groups == 1:
        weights = w.transpose(weights, [*spatial, 1, 0]) if is_last else weights
        name = f"conv_{rank}d_{image}_{space + 'cf' if is_last else 'fc' + space}"
    else:
        x, start = (_split(w, y, op.channel_axis, groups) for y in (x, start))
        weights = _split(
            w, w.transpose(weights, [0, *spatial, 1]) if is_last else weights, 0, groups
        )
        name = "conv_2d_nhwgc_gfhwc" if is_last else "conv_2d_ngchw_gfchw"
    return w.reshape(_structured(w, name + _steps(op), [x, weights], start), op.type.shape)


def _max_pool(w: Writer, op: nn.MaxPoolOp, x: Value) -> Value | None:
    space, is_last, fill = _SPACE[len(op.strides.data)], op.channels_last.data, lowest(x.dtype)
    if x.dtype.kind == "u" or (space == "dhw" and not is_last):
        return None
    inputs = [_padded(w, op, x, fill), w.empty(x.dtype, op.window.data)]
    name = f"pooling_{f'n{space}c' if is_last else f'nc{space}'}_max{_steps(op)}"
    return _structured(w, name, inputs, w.filled(fill, x.dtype, op.type.shape))


def _structured(w: Writer, name: str, inputs: Sequence[Value], start: Value) -> Value:
    text = f"linalg.{name} ins({typed(inputs)}) outs({typed([start])}) ->"
    return w.tensor(text, start.dtype, start.shape)


def _steps(op: nn.WindowOp) -> str:
    kind = f"tensor<{len(op.strides.data)}xi64>"
    dilations, strides = (f"dense<{list(x.data)}> : {kind}" for x in (op.dilations, op.strides))
    return f" {{dilations = {dilations}, strides = {strides}}}"


def _padded(w: Writer, op: nn.WindowOp, x: Value, fill: float) -> Value:
    rank, pads = len(op.strides.data), op.pads.data
    return w.pad(x, op.put_together(0, 0, pads[:rank]), op.put_together(0, 0, pads[rank:]), fill)


def _split(w: Writer, x: Value, axis: int, groups: int) -> Value:
    return w.reshape(x, nn.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def _signed(w: Writer, op: nn.TensorOp, x: Value) -> Value:
    """A named op widens its operands as signed numbers, so unsigned ones are widened before it."""
    if x.dtype.kind != "u" or x.dtype == op.type.dtype:
        return x
    return _spread(w, op, x, x.shape, range(len(x.shape)))


def _start(w: Writer, op: nn.TensorOp, bias: Sequence[Value], shape: Shape, axis: int) -> Value:
    """Give the tensor that a product adds to."""
    return _spread(w, op, bias[0], shape, [axis]) if bias else w.filled(0, op.type.dtype, shape)


def _spread(w: Writer, op: nn.TensorOp, x: Value, shape: Shape, along: Sequence[int]) -> Value:
    """Broadcast a tensor, whose axes become those in `along`, in the type of the op's result."""
    axes = {f"d{axis}": size for axis, size in enumerate(shape)}
    read = formula.Read(x.dtype, op.result, x.shape, tuple(index.variable(f"d{a}") for a in along))
    return Exporter(w, {op.result: x}).generic(axes, read.cast(op.type.dtype))
