"""The operators of the domain com.microsoft whose weights are quantized in blocks."""

from __future__ import annotations

from nnopt.dialects.dtypes import F32, I32, NAMES, U8, widened
from nnopt.dialects.nn.builder import Tensor, constant, iota, stack
from nnopt.dialects.nn.decompositions import quantization
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.registry import converts, converts_fused

_FP4 = [x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_BITSANDBYTES_LEVELS = {
    0: [*_FP4, *(-x for x in _FP4)],
    1: [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
}
"""These are the numbers that the 16 codes stand for, in FP4 and in NF4."""


@converts_fused("com.microsoft.MatMulBnb4", ignores=["training_mode"])
def matmul_bitsandbytes(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
) -> Tensor:
    """The blocks run on from one row of weights into the next, and a byte's high half is first."""
    if quant_type not in _BITSANDBYTES_LEVELS:
        raise ModelError(f"quant_type must be 0 (FP4) or 1 (NF4), not {quant_type}")
    if min(K, N, block_size) < 1:
        raise ModelError(f"{K} by {N} weights cannot come in blocks of {block_size}")
    packed = _bytes(b.reshape([(N * K + 1) // 2]), 4)
    codes = stack([packed >> 4, packed & 15], -1).reshape([2 * packed.size])[: N * K]
    levels = constant(_BITSANDBYTES_LEVELS[quant_type], a.dtype).take(codes.cast(I32))
    scales = quantization.per_block(
        absmax.reshape([absmax.size]), (N * K,), 0, block_size, "absmax"
    )
    weights = (levels * scales).reshape([N, K])
    return a @ (weights.transpose([1, 0]) if transB else weights)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """At an `accuracy_level` of 4, each block of the input is rounded to bytes first."""
    if block_size < 8 or block_size % 8 or min(K, N) < 1:
        raise ModelError(f"{K} by {N} weights cannot come in blocks of {block_size}")
    if widened(a.dtype).kind != "f" or not a.rank:
        raise ModelError(f"the input must be a tensor of floats, not of {NAMES[a.dtype]}")
    blocks = -(-K // block_size)
    x = with_shape(a.cast(F32), [*a.shape[:-1], K], "input")
    values = _bytes(b, bits).reshape([N, blocks, block_size * bits // 8])
    scales = scales.cast(F32).reshape([N, blocks])
    zeros: Tensor | int = 1 << bits - 1
    if zero_points is not None and zero_points.dtype == U8:
        zeros = unpacked(zero_points.reshape([N, -(-blocks * bits // 8)]), bits).narrow(
            1, 0, blocks
        )
    elif zero_points is not None:
        zeros = zero_points.cast(F32).reshape([N, blocks])
    bias = bias and bias.cast(F32)
    if groups is None:
        y = packed_matmul(x, values, scales, zeros, bits, bias, rounds_input=accuracy_level == 4)
        return y.declared_as(a.dtype)
    owners = groups.reshape([groups.size]).narrow(0, 0, K)
    steps = unpacked(values.reshape([N, blocks * block_size * bits // 8]), bits).narrow(1, 0, K)
    offsets = zeros if isinstance(zeros, int) else zeros.cast(F32).take(owners, 1)
    y = x @ ((steps.cast(F32) - offsets) * scales.take(owners, 1)).transpose([1, 0])
    return (y if bias is None else y + bias).declared_as(a.dtype)


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    data: Tensor,
    positions: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are picked are decoded."""
    picked, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    is_packed = data.dtype == U8
    if picked == blocked or block_size < 1 or (is_packed and blocked != data.rank - 1):
        raise UnsupportedError("its blocks must run along the rows that it gathers")
    axis = blocked + (positions.rank - 1) * (blocked > picked)
    values, steps = data.take(positions, picked), scales.take(positions, picked).cast(F32)
    zeros = zero_points and zero_points.take(positions, picked)
    if is_packed:
        values = unpacked(values, bits)
        zeros = zeros and unpacked(zeros, bits).narrow(axis, 0, steps.shape[axis])
    owners = iota(values.shape[axis]) / block_size
    middle = constant(1 << bits - 1 if is_packed else 0, values.dtype)
    offsets = middle if zeros is None else zeros.take(owners, axis)
    rows = quantization.dequantize(values, steps.take(owners, axis), offsets)
    return rows.declared_as(scales.dtype)


def _bytes(packed: Tensor, bits: int) -> Tensor:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported; use 2, 4 or 8")
    if packed.dtype != U8:
        raise ModelError(f"packed weights must be ui8, not {NAMES[packed.dtype]}")
    return packed


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte, lowest first, along the last axis."""
    packed = _bytes(packed, bits)
    fields = [(packed >> at) & (1 << bits) - 1 for at in range(0, 8, bits)]
    return stack(fields, -1).reshape([*packed.shape[:-1], packed.shape[-1] * len(fields)])
