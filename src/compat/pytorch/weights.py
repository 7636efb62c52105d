"""Noticing that weights have changed since they were compiled in, without reading them each call.

PyTorch's version counter misses writes through `.data`, and inference tensors have none. So we mark
each storage as copy-on-write with no second owner. PyTorch clears that mark, and copies nothing,
the first time that anything asks for a pointer to write through. Only then is the weight hashed.

Memory that PyTorch does not own or has lent out cannot be marked. If it maps a file, as that of
`from_pretrained` does, the system tells whether its pages were written. Any other, such as a NumPy
array's, is compared with a copy at each call.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch

from nnopt.importers.pytorch.tensors import read_only_array
from nnopt.sources.files import digest_of
from nnopt.support.file_pages import FilePages, Mappings, PageWatch

_is_marked = torch._C._is_cow_tensor

_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
"""Several models may watch one storage. A token tells each whether the mark is still its own."""

_latest_mark = object()


@dataclass
class _Weight:
    digest: str
    mark: object | None
    pages: FilePages | None
    copy: bytes | None
    """It is also kept after a false alarm: Inductor asks to write to weights that it only reads."""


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
            and self._pages.are_unwritten()
            and all(map(_is_copy_of, self._copies, self._compared))
        )

    def refresh(self, tensors: Sequence[torch.Tensor]) -> None:
        """Bring the digests up to date, hashing only the weights that may have changed."""
        mappings, pairs = Mappings(), zip(tensors, self._weights, strict=True)
        weights = [self._refreshed(x, old, mappings) for x, old in pairs]
        self._weights, self._latest_mark = weights, _latest_mark
        self._marked = [weight.mark is not None for weight in weights]
        self._pages = PageWatch([weight.pages for weight in weights if weight.pages])
        is_compared = [not (weight.mark or weight.pages) for weight in weights]
        self._copies = [weight.copy for weight in compress(weights, is_compared)]
        self._compared = list(map(_memory, compress(tensors, is_compared)))

    def _refreshed(self, tensor: torch.Tensor, old: _Weight | None, mappings: Mappings) -> _Weight:
        mark = _mark(tensor)
        if old and mark and old.mark is mark:
            return old
        if old and old.pages and PageWatch([old.pages]).are_unwritten():
            return old
        memory = _memory(tensor)
        if old and _is_copy_of(old.copy, memory):
            return _Weight(old.digest, mark, None, old.copy)
        pages = None if mark else mappings.unwritten_pages(tensor.const_data_ptr(), len(memory))
        data = np.ascontiguousarray(read_only_array(tensor)).reshape(-1).view(np.uint8).data
        digest = digest_of(data, self._threads)
        is_false_alarm = old is not None and old.digest == digest
        needs_copy = is_false_alarm if mark else not pages
        return _Weight(digest, mark, pages, bytes(memory) if needs_copy else None)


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


def _memory(tensor: torch.Tensor) -> memoryview:
    """View the bytes that a tensor spans. The view holds no reference, so use it only in a call."""
    if not tensor.numel():
        return memoryview(b"")
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    kind = ctypes.c_char * (count * tensor.element_size())
    return memoryview(kind.from_address(tensor.const_data_ptr()))


def _is_copy_of(copy: bytes | None, memory: memoryview) -> bool:
    return copy is not None and copy.startswith(memory)  # `==` would compare byte by byte.
