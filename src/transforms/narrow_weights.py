"""The part of `fold` that keeps narrow weights narrow. See `dialects/nn/narrow_weights.py`."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import HALVES, WIDER, unsigned_like
from nnopt.dialects.nn.builder import Tensor, rebuild
from nnopt.dialects.nn.narrow_weights import Decoder, is_decoder
from nnopt.transforms.rewriting import rewrite

MIN_COLUMNS = 16
"""Layers with fewer columns, such as depthwise ones, have schedules for float32 weights only."""

_Move = nn.ReshapeOp | nn.TransposeOp | nn.SliceOp | nn.PadOp | nn.GatherOp


def stays_narrow(op: Operation) -> bool:
    """Whether an op is a decoder, and all that its values reach can read them narrow."""
    return is_decoder(op) and _is_read_narrow(op.result, op)


def _is_read_narrow(value: SSAValue, decoder: Decoder) -> bool:
    def reads_narrow(reader: Operation, position: int) -> bool:
        if isinstance(reader, nn.MatmulOp | nn.ConvOp):
            return position == 1 and decodes_in_registers(reader)
        if not isinstance(reader, _Move) or position != 0 or not _can_precede(reader, decoder):
            return False
        return _is_lookup(reader) or _is_read_narrow(reader.result, decoder)

    return all(reads_narrow(use.operation, use.index) for use in value.uses)


def decodes_in_registers(layer: nn.MatmulOp | nn.ConvOp) -> bool:
    groups = layer.groups.data if isinstance(layer, nn.ConvOp) else 1
    columns = index.size_hint(layer.type.shape[layer.channel_axis]) // groups
    return columns >= MIN_COLUMNS and not isinstance(layer.input.owner, nn.ConstantOp)


def _is_lookup(op: _Move) -> bool:
    return isinstance(op, nn.GatherOp) and not isinstance(op.positions.owner, nn.ConstantOp)


def _can_precede(move: _Move, decoder: Decoder) -> bool:
    if index.symbols(*move.type.shape) and not _is_lookup(move):
        return False
    if isinstance(move, nn.PadOp):
        return isinstance(decoder, nn.CastOp) and move.fill.data == 0 and _can_pad(decoder.input)
    is_uniform = all(nn.type_of(x).size == 1 for x in decoder.operands[1:])
    return is_uniform or isinstance(move, nn.TransposeOp | nn.GatherOp)


def _can_pad(stored: SSAValue) -> bool:
    dtype = nn.type_of(stored).dtype
    return dtype in HALVES or dtype not in WIDER


@rewrite
def decode_last(op: _Move) -> Tensor | None:
    """move(decode(w))  ->  decode(move(w)), so that the move folds, or reads a narrow table."""
    decoder = op.operands[0].owner
    if not is_decoder(decoder) or not _can_precede(op, decoder):
        return None
    stored, *parameters = map(Tensor, decoder.operands)

    def moved(x: Tensor) -> Tensor:
        if isinstance(op, nn.PadOp) and x.dtype in HALVES:  # `pad` takes them only as their bits.
            return moved(x.bitcast(unsigned_like(x.dtype))).bitcast(x.dtype)
        return rebuild(op, x, *map(Tensor, op.operands[1:]))

    def moved_parameter(x: Tensor) -> Tensor:
        if x.size == 1:
            return x.reshape([])
        x = x.reshape([*[1] * (stored.rank - x.rank), *x.shape])
        if isinstance(op, nn.GatherOp) and x.shape[axis := op.axis.data] == 1:
            ones = [1] * len(nn.type_of(op.positions).shape)
            return x.reshape([*x.shape[:axis], *ones, *x.shape[axis + 1 :]])
        return moved(x)

    return rebuild(decoder, moved(stored), *map(moved_parameter, parameters))
