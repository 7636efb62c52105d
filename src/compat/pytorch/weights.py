"""Noticing that weights have changed since they were compiled in, without reading them each call.

PyTorch's version counter misses writes through `.data`, and inference tensors have none. So we mark
each storage as copy-on-write with no second owner. PyTorch clears that mark, and copies nothing,
the first time that anything asks for a pointer to write through. Only then is the weight hashed.

Memory that PyTorch does not own or has lent out, such as a mapped file or a NumPy array, cannot be
marked. There the version counter and a sample of the elements must do.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

import numpy as np
import torch

from nnopt.importers.pytorch.tensors import Array, read_only_array
from nnopt.sources.files import digest_of

SMALL_WEIGHT = 4096
"""A weight of up to this many elements that cannot be marked is compared whole at each call."""

SAMPLES = 16
"""About this many elements of a larger one are compared."""

_is_marked = torch._C._is_cow_tensor
_version = attrgetter("_version")

_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
"""Several models may watch one storage. A token tells each whether the mark is still its own."""

_latest_mark = object()


@dataclass
class _Weight:
    digest: str
    mark: object | None
    version: int | None
    sample: bytes
    copy: bytes | None = None
    """Inductor, for one, asks to write to weights that it only reads. A copy spares hashing."""


class WeightWatch:
    """Watches tensors of fixed addresses and layouts. It does not keep them alive."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], threads: int, on_release: Callable[[], object]
    ) -> None:
        self._threads = threads
        self._storages = [weakref.ref(x.untyped_storage(), lambda _: on_release()) for x in tensors]
        self._weights: Sequence[_Weight | None] = [None] * len(tensors)
        self.refresh(tensors)

    @property
    def digests(self) -> list[str]:
        return [weight.digest for weight in self._weights if weight]

    def is_fresh(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell cheaply that nothing has changed. If this fails, `refresh` finds out."""
        return (
            self._latest_mark is _latest_mark
            and all(map(_is_marked, compress(tensors, self._marked)))
            and list(map(_version, compress(tensors, self._versioned))) == self._versions
            and list(map(np.ndarray.tobytes, self._probes)) == self._samples
        )

    def refresh(self, tensors: Sequence[torch.Tensor]) -> None:
        """Bring the digests up to date, reading only the weights that may have changed."""
        weights = [self._refreshed(x, old) for x, old in zip(tensors, self._weights, strict=True)]
        self._weights, self._latest_mark = weights, _latest_mark
        self._marked = [weight.mark is not None for weight in weights]
        self._versioned = [weight.version is not None for weight in weights]
        self._versions = [weight.version for weight in weights if weight.version is not None]
        self._probes = [_probe(x) for x, w in zip(tensors, weights, strict=True) if not w.mark]
        self._samples = [weight.sample for weight in weights if not weight.mark]

    def _refreshed(self, tensor: torch.Tensor, old: _Weight | None) -> _Weight:
        mark = _mark(tensor)
        version = None if mark or tensor.is_inference() else tensor._version
        sample = b"" if mark else _probe(tensor).tobytes()
        if old and (old.mark, old.version, old.sample) == (mark, version, sample):
            return old
        data = np.ascontiguousarray(read_only_array(tensor)).reshape(-1).view(np.uint8).data
        if old and old.copy and old.copy.startswith(data):  # `==` would compare byte by byte.
            return _Weight(old.digest, mark, version, sample, old.copy)
        digest = digest_of(data, self._threads)
        is_false_alarm = old is not None and old.digest == digest
        return _Weight(digest, mark, version, sample, bytes(data) if is_false_alarm else None)


def _mark(tensor: torch.Tensor) -> object | None:
    """Mark the storage unless it is marked, and give the token. Give None if it cannot be."""
    global _latest_mark
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return None
    if not (_is_marked(tensor) and storage in _marks):
        _marks.pop(storage, None)
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            _marks[storage] = _latest_mark = object()
    return _marks.get(storage)


def _probe(tensor: torch.Tensor) -> Array:
    """View some of the elements. The view holds no reference, so it is valid only in a call."""
    if not tensor.numel():
        return np.empty(0)
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    step = 1 if count <= SMALL_WEIGHT else count // SAMPLES
    while math.gcd(step, tensor.numel()) > 1:  # It would stay in a few of a matrix's columns.
        step += 1
    size = tensor.element_size()
    memory = (ctypes.c_char * (count * size)).from_address(tensor.const_data_ptr())
    return np.frombuffer(memory, f"V{size}")[::step]
