"""Fourier transforms and mel filters. The window functions come from their function bodies."""

from __future__ import annotations

import math

from onnx import TensorProto

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, equal, iota, size_value, where
from nnopt.dialects.nn.decompositions import fourier
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.tensors import element_type


def _size(node: OnnxNode, given: Tensor, role: str) -> Index:
    (size,) = node.sizes(given.reshape(()), role)
    nn.Requirements().at_most(0, size, f"the {role} cannot be negative")
    return size


def _in_float64(node: OnnxNode, signal: Tensor) -> Tensor:
    """Check a signal and widen it, since sums that should cancel leave noise in float32."""
    if signal.dtype.kind != "f" or signal.rank < 2:
        raise ModelError("the signal must be floats, with at least two axes")
    if node.static(signal.shape[-1:], "number of parts of a sample") not in ([1], [2]):
        raise ModelError(f"the last axis of {listed(signal.shape)} must be 1 (real) or 2 (complex)")
    return signal.cast(F64)


@converts("DFT")
def dft_by_attribute(
    node: OnnxNode,
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal, axis = _in_float64(node, x), x.axis(axis)
    if axis == x.rank - 1:
        raise ModelError("the last axis holds the parts of complex numbers, not the signal")
    signal = signal.move_axis(axis, -2)
    if dft_length is not None:
        length = _size(node, dft_length, "dft_length")
    else:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    nn.Requirements().at_most(1, length, "the length of the transform must be positive")
    if not inverse:
        result = _spectrum(fourier.resized(signal, length), onesided)
    elif onesided:
        result = fourier.inverse_of_half(signal, length)
    else:
        result = fourier.transform(fourier.resized(signal, length), fourier.INVERSE)
    result = result / size_value(length, F64) if inverse else result
    return result.move_axis(-2, axis).cast(x.dtype)


@converts("DFT", since=20)
def dft(
    node: OnnxNode,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (chosen,) = [-2] if axis is None else node.ints(axis.reshape(()), "axis")
    return dft_by_attribute(node, x, dft_length, axis=chosen, inverse=inverse, onesided=onesided)


def _spectrum(signal: Tensor, onesided: int) -> Tensor:
    return fourier.first_half(signal) if onesided else fourier.transform(signal)


@converts("STFT")
def stft(
    node: OnnxNode,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if x.rank not in (2, 3):
        raise ModelError(f"the signal must be batch, samples and parts, not {listed(x.shape)}")
    # PyTorch's exporter leaves out the last axis of a real signal.
    signal = _in_float64(node, x if x.rank == 3 else x.unsqueeze([2]))
    (step,) = node.ints(frame_step.reshape(()), "frame_step")
    length = samples = x.shape[1]
    if frame_length is not None:
        length = _size(node, frame_length, "frame_length")
    if window is not None:
        window = with_shape(window, [window.size if frame_length is None else length], "window")
        length = window.size
    require = nn.Requirements()
    require.at_most(1, index.minimum(step, length), "frame_step and frame_length must be positive")
    require.at_most(length, samples, f"a frame of {length} is longer than the signal of {samples}")
    starts = iota(index.maximum((samples - length) // step + 1, 0)) * step
    frames = signal.take(starts.unsqueeze([1]) + iota(length), axis=1)
    if window is not None:
        frames = frames * window.cast(F64).unsqueeze([1])
    return _spectrum(frames, onesided).cast(x.dtype)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    node: OnnxNode,
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    bands, length = _size(node, num_mel_bins, "num_mel_bins"), _size(node, dft_length, "dft_length")
    low = _to_mels(lower_edge_hertz.reshape(()).cast(F64))
    high = _to_mels(upper_edge_hertz.reshape(()).cast(F64))
    mels = iota(bands + 2).cast(F64) * ((high - low) / size_value(bands + 2, F64)) + low
    rate = sample_rate.reshape(()).cast(F64)
    corners = build(nn.FloorOp, _to_hertz(mels) * size_value(length + 1, F64) / rate)
    left, peak, right = (corners.narrow(0, first, bands) for first in range(3))
    bins = iota(length // 2 + 1).cast(F64).unsqueeze([1])
    slopes = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    inside = (bins > left) & (bins < right)
    weights = where(equal(bins, peak), 1, where(inside, slopes, 0))
    return weights.cast(element_type(output_datatype))


_MELS_PER_E_FOLD = 2595 / math.log(10)


def _to_mels(hertz: Tensor) -> Tensor:
    return build(nn.Log1pOp, hertz / 700) * _MELS_PER_E_FOLD


def _to_hertz(mels: Tensor) -> Tensor:
    return build(nn.Expm1Op, mels / _MELS_PER_E_FOLD) * 700
