"""Arrays in a GPU's memory, given and taken through `__cuda_array_interface__`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnopt.errors import InputError
from nnopt.runtime.gpu.device import Device, Resident
from nnopt.runtime.inputs import Array


@dataclass(frozen=True)
class Pointer:
    address: int
    owner: object
    """This object keeps the memory allocated."""


def interface_of(value: object) -> dict[str, Any] | None:
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError, KeyError) as error:  # As for a tensor that wants gradients.
        raise InputError(f"an input cannot be shared with the GPU: {error}") from error


@dataclass(frozen=True)
class Described:
    """Holds the fields of an array's `__cuda_array_interface__`."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, name: str, interface: dict[str, Any]) -> Self:
        if interface.get("mask") is not None:
            raise InputError(f"input '{name}' has a mask; give a plain array")
        try:
            shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
            strides = tuple(map(int, interface.get("strides") or _dense_strides(shape, dtype)))
            return cls(int(interface["data"][0] or 0), shape, strides, dtype)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"input '{name}' has a faulty __cuda_array_interface__") from error

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape, self.dtype), strict=True)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in axes)

    def on_host(self, device: Device[Pointer, Any]) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        data = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        device.download(data, Pointer(self.address - before, None))
        device.finish()
        return np.ndarray(self.shape, self.dtype, data, before, self.strides)


def _dense_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


class DeviceArray:
    """A result on the GPU. `torch.as_tensor` and `cupy.asarray` share it; NumPy copies it."""

    def __init__(self, device: Device[Pointer, Any], tensor: Resident[Pointer]) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._device, self._address = device, tensor.memory.address if tensor.nbytes else 0
        device.hold(self, tensor)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The run has finished by the time that the caller has this, so there is no stream to await.
        return {
            "version": 3,
            "data": (self._address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": None,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach NumPy without a copy")
        with self._device.active():
            tensor = Resident(Pointer(self._address, self), self.shape, self.dtype)
            array = self._device.to_host(tensor)
            self._device.finish()
        return np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({list(self.shape)}, {self.dtype}, on {self._device.name})"
