"""Arrays in a GPU's memory, given and taken through `__cuda_array_interface__`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.errors import InputError
from nnopt.runtime.gpu.device import Device, Resident
from nnopt.runtime.inputs import Array

DType = np.dtype[Any]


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
        self.device, self._address = device, tensor.memory.address if tensor.nbytes else 0
        self._is_lent = False
        device.hold(self, tensor)

    @classmethod
    def empty(cls, device: Device[Pointer, Any], shape: Sequence[int], dtype: DType) -> Self:
        with device.active():
            (memory,) = device.allocate([math.prod(shape) * dtype.itemsize])
            return cls(device, Resident(memory, tuple(shape), dtype))

    @classmethod
    def at(
        cls, device: Device[Pointer, Any], memory: Pointer, shape: Sequence[int], dtype: DType
    ) -> Self:
        """View another library's memory."""
        array = cls(device, Resident(memory, tuple(shape), dtype))
        array.lend()
        return array

    def lend(self) -> int:
        """Give the address. Any stream may then use it, so we first wait for all whenever we do."""
        self._is_lent = True
        return self._address

    def assign(self, source: object) -> None:
        """Copy in as many elements, from the host or from this device."""
        own, given = self._settled(), self.device.accept(self._spec, source)
        assert given.nbytes == own.nbytes
        with self.device.active():
            self.device.write(own.memory, given)
            self.device.finish()

    @property
    def _spec(self) -> TensorSpec:
        return TensorSpec("a device array", self.shape, self.dtype)

    def _settled(self) -> Resident[Pointer]:
        tensor = self.device.accept(self._spec, self)
        assert isinstance(tensor, Resident)
        return tensor

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = {
            "version": 3,
            "data": (self._address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
        }
        # The run has finished by the time that the caller has this, so there is no stream to await.
        return interface if self._is_lent else interface | {"stream": None}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach NumPy without a copy")
        tensor = self._settled()
        with self.device.active():
            array = self.device.to_host(tensor)
            self.device.finish()
        return np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({list(self.shape)}, {self.dtype}, on {self.device.name})"
