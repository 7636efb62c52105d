"""Fourier transforms over the last one to three axes, and the speech ops that are built on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    iota,
    log,
    maximum,
    size_value,
    sqrt,
    stack,
    where,
)
from nnopt.dialects.nn.decompositions import fourier
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tensorflow.complex_numbers import Complex
from nnopt.importers.tensorflow.registry import converts, on_complex

_SMALLEST_BAND = 1e-12
"""Mfcc takes the logarithm of no less than this."""


def _forms(stem: str) -> tuple[str, ...]:
    return stem, f"{stem}2D", f"{stem}3D"


def _axes(node: Node, x: Tensor) -> range:
    count = int(node.op_type[-2]) if node.op_type.endswith("D") else 1
    if x.rank < count:
        raise ModelError(f"the input needs at least {count} axes, not the shape {listed(x.shape)}")
    return range(x.rank - count, x.rank)


def _lengths(node: Node, axes: Sequence[int], fft_length: Tensor) -> dict[int, Index]:
    lengths = node.sizes(fft_length, "fft_length")
    if len(lengths) != len(axes):
        raise ModelError(f"fft_length must have {len(axes)} entries, not {len(lengths)}")
    for length in lengths:
        nn.Requirements().at_most(1, length, "the length of the transform must be positive")
    return dict(zip(axes, lengths, strict=True))


def _transformed(signal: Tensor, lengths: dict[int, Index], sign: int) -> Tensor:
    for axis, length in lengths.items():
        moved = fourier.resized(signal.move_axis(axis, -2), length)
        signal = fourier.transform(moved, sign).move_axis(-2, axis)
    return signal


def _interleaved(z: Complex) -> Tensor:
    return stack([z.real, z.imag], -1)


def _parts(signal: Tensor) -> Complex:
    return Complex(signal[..., 0], signal[..., 1])


def _normalized(signal: Tensor, lengths: dict[int, Index]) -> Tensor:
    return signal / size_value(index.product(lengths.values()), signal.dtype)


@on_complex(*_forms("FFT"), *_forms("IFFT"))
def fft(node: Node, z: Complex) -> Complex:
    lengths = {axis: z.real.shape[axis] for axis in _axes(node, z.real)}
    if node.op_type.startswith("FFT"):
        return _parts(_transformed(_interleaved(z), lengths, fourier.FORWARD))
    return _parts(_normalized(_transformed(_interleaved(z), lengths, fourier.INVERSE), lengths))


@on_complex(*_forms("RFFT"))
def rfft(node: Node, x: Tensor, fft_length: Tensor) -> Complex:
    lengths = _lengths(node, _axes(node, x), fft_length)
    _, last = lengths.popitem()
    half = fourier.first_half(fourier.resized(x.unsqueeze([-1]), last))
    return _parts(_transformed(half, lengths, fourier.FORWARD))


@on_complex(*_forms("IRFFT"))
def irfft(node: Node, z: Complex, fft_length: Tensor) -> Tensor:
    lengths = _lengths(node, _axes(node, z.real), fft_length)
    *outer, (_, last) = lengths.items()
    half = _transformed(_interleaved(z), dict(outer), fourier.INVERSE)
    return _normalized(fourier.inverse_of_half(half, last), lengths).squeeze([-1])


@converts("AudioSpectrogram")
def spectrogram(audio: Tensor, *, window_size: int, stride: int, magnitude_squared: bool) -> Tensor:
    """Frames under a periodic Hann window, padded to a power of two."""
    require_rank(audio, 2, "audio")
    if window_size < 2 or stride < 1:
        raise ModelError("the window must have at least 2 samples, and the stride at least 1")
    starts = iota(index.maximum((audio.shape[0] - window_size) // stride + 1, 0)) * stride
    frames = audio.transpose([1, 0]).take(starts.unsqueeze([1]) + iota(window_size), axis=1)
    window = 0.5 - 0.5 * build(nn.CosOp, iota(window_size).cast(F64) * (math.tau / window_size))
    signal = (frames.cast(F64) * window).unsqueeze([-1])
    z = _parts(fourier.first_half(fourier.resized(signal, 1 << (window_size - 1).bit_length())))
    power = (z.real * z.real + z.imag * z.imag).cast(F32)
    return power if magnitude_squared else sqrt(power)


@converts("Mfcc")
def mfcc(
    power: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    """The cosine transform of the logarithms of triangular bands, evenly spaced in mels."""
    require_rank(power, 3, "spectrogram")
    low, high, bands = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count
    if not (0 <= low < high and 1 <= dct_coefficient_count <= bands):
        raise ModelError("its frequency limits, or its counts, are out of order")
    bins = iota(power.shape[2]).cast(F64).unsqueeze([1])
    hertz_per_bin = sample_rate.reshape(()).cast(F64) / 2 / size_value(power.shape[2] - 1, F64)
    first, last = (build(nn.FloorOp, x) for x in (low / hertz_per_bin + 1.5, high / hertz_per_bin))
    bottom, top = (math.log1p(hertz / 700) for hertz in (low, high))
    place = (build(nn.Log1pOp, bins * hertz_per_bin / 700) - bottom) * (
        (bands + 1) / (top - bottom)
    )
    band = iota(bands).cast(F64)
    triangles = where((first <= bins) & (bins <= last), maximum(1 - abs(place - band - 1), 0), 0)
    energies = maximum(sqrt(power.cast(F64)) @ triangles, _SMALLEST_BAND)
    angles = (band.unsqueeze([1]) + 0.5) * iota(dct_coefficient_count).cast(F64) * (math.pi / bands)
    return (log(energies) @ (build(nn.CosOp, angles) * math.sqrt(2 / bands))).cast(F32)
