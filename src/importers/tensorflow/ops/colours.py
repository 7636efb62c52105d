"""Ops on the colours of images, whose last axis holds the channels."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    concat,
    equal,
    maximum,
    minimum,
    where,
)
from nnopt.dialects.nn.decompositions.addressing import (
    with_shape,
)
from nnopt.importers.tensorflow.registry import converts


def _channels(images: Tensor) -> list[Tensor]:
    images = with_shape(images, (*images.shape[:-1], 3), "images")
    return [images.narrow(images.rank - 1, channel, 1) for channel in range(3)]


def _hue_saturation_value(images: Tensor) -> list[Tensor]:
    red, green, blue = _channels(images)
    value = maximum(maximum(red, green), blue)
    chroma = value - minimum(minimum(red, green), blue)
    not_red = where(equal(green, value), (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = where(chroma > 0, where(equal(red, value), (green - blue) / chroma, not_red) / 6, 0)
    return [where(hue < 0, hue + 1, hue), where(value > 0, chroma / value, 0), value]


def _red_green_blue(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    sixths = hue * 6
    ramps = concat([abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)], -1)
    return (1 - saturation + saturation * _within_one(ramps)) * value


def _within_one(x: Tensor) -> Tensor:
    return minimum(maximum(x, 0), 1)


@converts("RGBToHSV")
def rgb_to_hsv(images: Tensor) -> Tensor:
    return concat(_hue_saturation_value(images), -1)


@converts("HSVToRGB")
def hsv_to_rgb(images: Tensor) -> Tensor:
    return _red_green_blue(*_channels(images))


@converts("AdjustHue")
def adjust_hue(images: Tensor, delta: Tensor) -> Tensor:
    hue, saturation, value = _hue_saturation_value(images)
    turned = hue + delta.reshape(())
    return _red_green_blue(turned - build(nn.FloorOp, turned), saturation, value)


@converts("AdjustSaturation")
def adjust_saturation(images: Tensor, scale: Tensor) -> Tensor:
    hue, saturation, value = _hue_saturation_value(images)
    return _red_green_blue(hue, _within_one(saturation * scale.reshape(())), value)


@converts("AdjustContrastv2")
def adjust_contrast(images: Tensor, contrast_factor: Tensor) -> Tensor:
    mean = images.reduce("mean", [-3, -2])
    return (images - mean) * contrast_factor.reshape(()) + mean
