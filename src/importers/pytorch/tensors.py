"""Sharing memory between PyTorch tensors and NumPy arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from nnopt.errors import UnsupportedError
from nnopt.support.serialization import dtype_named

Array = npt.NDArray[Any]

_UNSIGNED = {1: torch.uint8, 2: torch.uint16}
"""NumPy's DLPack lacks bfloat16 and the 8-bit floats, so they cross as integers of their size."""


class _Capsule:
    """Hands NumPy a DLPack capsule. `Tensor.__dlpack__` would take four times as long."""

    __slots__ = ("capsule",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.capsule = torch._C._to_dlpack_versioned(tensor)

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


class _Memory:
    """Shows NumPy a tensor's memory as read-only, and keeps that memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage, size = tensor.untyped_storage(), tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.const_data_ptr(), True),
            "typestr": f"V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(size * stride for stride in tensor.stride()),
        }


def to_array(tensor: torch.Tensor) -> Array:
    """Share a tensor's memory by DLPack. A complex number becomes a last axis of size 2."""
    if torch._C._is_cow_tensor(tensor := _plain(tensor)):  # DLPack would count as a write.
        return read_only_array(tensor)
    if _is_narrow(dtype := tensor.dtype):
        return to_array(tensor.view(_UNSIGNED[dtype.itemsize])).view(_numpy_dtype(dtype))
    return np.from_dlpack(_Capsule(tensor))


def read_only_array(tensor: torch.Tensor) -> Array:
    """Share a weight's memory in a way that PyTorch does not take for a write."""
    dtype = _numpy_dtype((tensor := _plain(tensor)).dtype)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    return np.asarray(_Memory(tensor)).view(dtype)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.isbuiltin != 1:
        bits = to_tensor(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch._C._from_dlpack(array.__dlpack__())


def on_cuda(tensor: torch.Tensor) -> torch.Tensor:
    """Give a dense tensor of real values, which `__cuda_array_interface__` can describe."""
    return _resolved(tensor.detach()).contiguous()


def to_cuda_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """Share a result's memory. PyTorch reads no narrow type from the interface, so those travel."""
    if isinstance(array, np.ndarray) or array.dtype.isbuiltin != 1 or 0 in array.shape:
        return to_tensor(np.asarray(array)).to(device)
    return torch.as_tensor(array, device=device)


def check_tensor(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise UnsupportedError(
            f"nnopt takes PyTorch tensors on the CPU, but one is on '{tensor.device}'; "
            "move the model and its inputs there with .cpu(). Only the inputs of a call may be on "
            "a GPU, after nnopt.compile(module, example_inputs=..., target='cuda')"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("nnopt takes dense tensors, and not sparse or nested ones")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    check_tensor(tensor)
    return _resolved(tensor)


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Give a real tensor whose memory holds its values, which a lazy negation's does not."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(
            f"a {type(tensor).__name__} holds no plain values that nnopt can read"
        )
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.resolve_neg() if tensor.is_neg() else tensor


@cache
def _is_narrow(dtype: torch.dtype) -> bool:
    return _numpy_dtype(dtype).isbuiltin != 1


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return dtype_named(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"the element type {dtype} is not supported") from None
