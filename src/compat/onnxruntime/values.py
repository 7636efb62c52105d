"""`OrtValue`, and ONNX's names and numbers for element types, without importing onnx."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnopt.errors import InputError, UnsupportedError, UsageError
from nnopt.runtime.gpu.cuda_arrays import DeviceArray, Pointer, interface_of
from nnopt.runtime.gpu.device import Device
from nnopt.runtime.inputs import Array

Gpu = Device[Pointer, Any]
Tensor = Array | DeviceArray

_ELEMENT_TYPES = {
    "float32": (1, "float"),
    "uint8": (2, "uint8"),
    "int8": (3, "int8"),
    "uint16": (4, "uint16"),
    "int16": (5, "int16"),
    "int32": (6, "int32"),
    "int64": (7, "int64"),
    "bool": (9, "bool"),
    "float16": (10, "float16"),
    "float64": (11, "double"),
    "uint32": (12, "uint32"),
    "uint64": (13, "uint64"),
    "bfloat16": (16, "bfloat16"),
    "float8_e4m3fn": (17, "float8e4m3fn"),
    "float8_e4m3fnuz": (18, "float8e4m3fnuz"),
    "float8_e5m2": (19, "float8e5m2"),
    "float8_e5m2fnuz": (20, "float8e5m2fnuz"),
    "float8_e8m0fnu": (24, "float8e8m0"),
}
"""Types of under a byte are left out, because onnxruntime packs them and NumPy does not."""

_STRING = 8
_DTYPE_NAMES = {code: name for name, (code, _) in _ELEMENT_TYPES.items()}


def type_name(dtype: np.dtype[Any]) -> str:
    """The dtype `object` stands for a type that is not known until the model has its inputs."""
    other = "undefined" if dtype.hasobject else dtype.name.replace("_", "").removesuffix("fn")
    name = "string" if dtype.kind in "UST" else _ELEMENT_TYPES.get(dtype.name, (0, other))[1]
    return f"tensor({name})"


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """Accept a NumPy type, or one of `onnx.TensorProto`'s numbers."""
    import ml_dtypes  # noqa: F401  It teaches NumPy the names of the narrow floats.

    try:
        is_number = isinstance(element_type, int)
        dtype = np.dtype(_DTYPE_NAMES[element_type] if is_number else element_type)
        if dtype.isnative and dtype.name in _ELEMENT_TYPES:
            return dtype
    except (KeyError, TypeError):
        pass
    raise UsageError(f"a buffer cannot have the element type {element_type!r}")


def device_named(device_type: str, device_id: int) -> Gpu | None:
    """The host is None."""
    if device_type.lower() == "cpu":
        return None
    if device_type.lower() != "cuda":
        raise UnsupportedError(
            "nnopt's IOBinding and OrtValue take memory on the 'cpu' or on 'cuda', "
            f"not on '{device_type}'"
        )
    from nnopt.runtime.gpu.cuda import open_device

    return open_device(operator.index(device_id))


def moved(tensor: Any, device: Gpu | None) -> Any:
    """Give a tensor that is on a device, or on the host, which copies it if it is elsewhere."""
    if isinstance(tensor, DeviceArray) and device is not tensor.device:
        tensor = np.asarray(tensor)
    if device is None or not isinstance(tensor, np.ndarray):
        return tensor
    array = DeviceArray.empty(device, tensor.shape, dtype_of(tensor.dtype))
    array.assign(tensor)
    return array


def copy_into(buffer: Tensor, source: Tensor) -> None:
    """Both have the same type, and as many elements."""
    if isinstance(buffer, DeviceArray):
        buffer.assign(source if isinstance(source, np.ndarray) else moved(source, buffer.device))
    else:
        np.copyto(buffer, np.asarray(source).reshape(buffer.shape))


def array_at(
    address: int, shape: Sequence[int], element_type: Any, device: Gpu | None, owner: object = None
) -> Tensor:
    """View the caller's memory as an array, which keeps `owner` alive."""
    dtype, sizes = dtype_of(element_type), tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise UsageError(f"a buffer cannot have the shape {list(sizes)}")
    if 0 in sizes:
        return np.empty(sizes, dtype) if device is None else DeviceArray.empty(device, sizes, dtype)
    if not address:
        raise UsageError(f"a buffer of shape {list(sizes)} cannot be at the address 0")
    if device is not None:
        return DeviceArray.at(device, Pointer(operator.index(address), owner), sizes, dtype)
    memory = _Memory(operator.index(address), math.prod(sizes) * dtype.itemsize, owner)
    return np.asarray(memory).view(dtype).reshape(sizes)


class _Memory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def is_ort_value(value: object) -> bool:
    """Recognise onnxruntime's own as well as ours."""
    return hasattr(value, "is_tensor_sequence")


def array_of(value: Any) -> Any:
    """Give the contents of an `OrtValue`, ours or onnxruntime's, in the memory that it has."""
    if isinstance(value, OrtValue):
        return value.contents
    if not is_ort_value(value):
        raise UsageError(f"an OrtValue is needed, not {type(value).__name__}")
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise UnsupportedError("nnopt takes onnxruntime's OrtValue only if it holds a dense tensor")
    # It does not tell which GPU it is on. With several, a wrong guess is refused when it is read.
    device = device_named(value.device_name(), 0)
    if value.element_type() == _STRING:
        return value.numpy()
    return array_at(value.data_ptr(), value.shape(), value.element_type(), device, owner=value)


class OrtValue:
    """A tensor on the host or a GPU. A result may also be a list of them, or None for no value."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the host, the value shares the array's memory, unless the array is strided."""
        device = device_named(device_type, device_id)
        if not isinstance(numpy_obj, np.ndarray):
            raise UsageError(f"a NumPy array is needed, not {type(numpy_obj).__name__}")
        return cls(moved(np.require(numpy_obj, requirements=["C"]), device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Read the array's bits as another type of the same width, such as bfloat16."""
        if (dtype := dtype_of(onnx_element_type)).itemsize != data.itemsize:
            raise UsageError(f"{data.dtype} and {dtype} differ in width")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        device = device_named(device_type, device_id)
        return cls(moved(np.zeros(tuple(shape), dtype_of(element_type)), device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        if interface_of(data) is not None:
            raise _no_dlpack()
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self.contents, np.ndarray | DeviceArray):
            raise UsageError("this OrtValue holds no tensor")
        return self.contents

    def numpy(self) -> Array:
        """A tensor on a GPU is copied."""
        return x if isinstance(x := self._tensor, np.ndarray) else np.asarray(x)

    def data_ptr(self) -> int:
        return x.lend() if isinstance(x := self._tensor, DeviceArray) else x.ctypes.data

    def device_name(self) -> str:
        return "cuda" if isinstance(self.contents, DeviceArray) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({type_name(self.contents[0].dtype if self.contents else np.dtype('O'))})"
        return type_name(self._tensor.dtype)

    def element_type(self) -> int:
        dtype = self._tensor.dtype
        return _STRING if dtype.kind in "OUST" else _ELEMENT_TYPES[dtype_of(dtype).name][0]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor.shape) * self._tensor.dtype.itemsize

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def update_inplace(self, data: Any) -> None:
        """Copy in as many elements of the same type, so that the address stays."""
        mine, given = self._tensor, array_of(data) if is_ort_value(data) else data
        given = given if isinstance(given, DeviceArray) else np.asarray(given)
        if (given.dtype, math.prod(given.shape)) != (mine.dtype, math.prod(mine.shape)):
            raise InputError(
                f"an OrtValue of {mine.dtype}{self.shape()} cannot be updated "
                f"with {given.dtype}{list(given.shape)}"
            )
        copy_into(mine, given)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._shared_by_dlpack().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._shared_by_dlpack().__dlpack_device__()

    def _shared_by_dlpack(self) -> Array:
        if isinstance(tensor := self._tensor, DeviceArray):
            raise _no_dlpack()
        return tensor


def _no_dlpack() -> UnsupportedError:
    return UnsupportedError(
        "an OrtValue on 'cuda' is not shared by DLPack; use data_ptr, bind_input and bind_output"
    )
