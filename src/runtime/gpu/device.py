"""The interface of a driver: memory, kernels, and one queue that runs in order."""

from __future__ import annotations

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.errors import DeviceError, Error, InputError
from nnopt.runtime.faults import empty_output
from nnopt.runtime.inputs import Array, convert
from nnopt.runtime.memory import Bytes

Memory = TypeVar("Memory")
Kernel = TypeVar("Kernel")
T = TypeVar("T")

Command = Callable[[], object]
"""Puts work on the queue, and may do so any number of times."""

Scalar = np.int32 | np.int64


def bytes_of(array: Array) -> Bytes:
    """View the memory of a dense array as bytes."""
    return array.reshape(-1).view(np.uint8)


class BlockSize(NamedTuple):
    threads: int
    shared_bytes: int = 0
    """This counts only dynamic shared memory, which the kernel's code does not declare."""


@dataclass(frozen=True)
class Resident(Generic[Memory]):
    """A dense tensor in a device's memory."""

    memory: Memory
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Recording(ABC):
    """A command that does a sequence of others."""

    @abstractmethod
    def __call__(self) -> None: ...

    @abstractmethod
    def replace(self, position: int, launch: Command) -> None:
        """Put in the place of one launch another of the same kernel."""


class Replay(Recording):
    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = list(commands)

    def __call__(self) -> None:
        for command in self._commands:
            command()

    def replace(self, position: int, launch: Command) -> None:
        self._commands[position] = launch


class Device(ABC, Generic[Memory, Kernel]):
    """All but `owns` and `accept` is called inside `active`. Memory is freed when it is dropped."""

    clock: ClassVar[str]
    """This names the clock that `seconds` reads."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock, self._process = threading.Lock(), os.getpid()
        self._boxes: dict[int, list[Any]] = {}
        self._discarded: list[list[Any]] = []

    @abstractmethod
    def load(self, code: bytes, blocks: Mapping[str, BlockSize]) -> dict[str, Kernel]:
        """Load the one or more kernels named in `blocks`, each for blocks of that size."""

    @abstractmethod
    def allocate(self, sizes: Sequence[int]) -> list[Memory]:
        """Allocate a buffer for each number of bytes, even for 0, aligned to at least 16."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, blocks: int, threads: int, arguments: Sequence[Memory | Scalar]
    ) -> Command:
        """Prepare a launch of at least one block."""

    @abstractmethod
    def copy(self, destination: Memory, source: Memory, size: int, offset: int = 0) -> Command:
        """Prepare a copy of at least one byte, to `offset` in the destination."""

    @abstractmethod
    def set_word(self, memory: Memory, value: int) -> Command:
        """Prepare a store to the first 64 bits."""

    @abstractmethod
    def upload(self, memory: Memory, data: Bytes) -> None:
        """Queue a copy of at least one byte. `data` stays as it is until `finish`."""

    @abstractmethod
    def download(self, data: Bytes, memory: Memory) -> None:
        """Queue a copy of at least one byte. It has arrived after `finish`."""

    @abstractmethod
    def finish(self) -> None:
        """Wait until the queue is empty."""

    @abstractmethod
    def timed(self, launch: Command) -> Any:
        """Queue a launch, and give marks of when it starts and ends."""

    @abstractmethod
    def seconds(self, timed: Any) -> float:
        """After `finish`, return the time that a timed launch took."""

    def record(self, commands: Sequence[Command]) -> Recording:
        """Return one command that does all of these, as cheaply as the driver can."""
        return Replay(commands)

    def owns(self, value: object) -> bool:
        """Tell whether a caller's array is on the device. The outputs then stay there too."""
        return False

    def accept(self, spec: TensorSpec, value: object) -> Array | Resident[Memory]:
        """Check an input, and return it as a dense tensor of the right type."""
        return convert(spec, value)

    def write(self, memory: Memory, tensor: Array | Resident[Memory]) -> None:
        """Queue a copy of a dense tensor from the host or the device, unless it is there."""
        if not tensor.nbytes:
            return
        if isinstance(tensor, np.ndarray):
            self.upload(memory, bytes_of(tensor))
        elif tensor.memory is not memory:
            self.copy(memory, tensor.memory, tensor.nbytes)()

    def to_host(self, tensor: Resident[Memory]) -> Array:
        """Queue a copy into a new NumPy array, which holds the values after `finish`."""
        array = empty_output(tensor.shape, tensor.dtype)
        if array.size:
            self.download(bytes_of(array), tensor.memory)
        return array

    def export(self, tensor: Resident[Memory]) -> object:
        """Queue a copy into an array of the kind that `owns` knows, which the caller will own."""
        raise NotImplementedError

    def entered(self) -> AbstractContextManager[None]:
        """Let this thread call the driver, and turn the driver's errors into ours."""
        return nullcontext()

    @contextmanager
    def active(self) -> Iterator[None]:
        """One thread at a time has the queue."""
        require_process(self._process, self.name)
        try:
            with self._lock, self.entered():
                yield
        finally:
            self._free_discarded()

    def hold(self, owner: object, resource: T) -> list[T]:
        """Return a box that keeps `resource` while `owner` lives, then drops it inside `active`.

        The collector may run on any thread and in the middle of a run, where a driver may not
        be able to free anything.
        """
        box = [resource]
        self._boxes[id(box)] = box
        weakref.finalize(owner, self._discard, id(box)).atexit = False
        return box

    def no_memory(self, size: int, limit: str) -> InputError:
        return InputError(f"the model needs {size:,} bytes of memory on {self.name}, and {limit}")

    def too_many_threads(self, kernel: str, threads: int, limit: int) -> DeviceError:
        return DeviceError(
            f"kernel {kernel} runs {threads} threads to a block, and {self.name} allows it "
            f"{limit}; compile the model for this device, or at a lower level"
        )

    def _discard(self, key: int) -> None:
        self._discarded.append(self._boxes.pop(key))
        if os.getpid() == self._process:
            self._free_discarded()

    def _free_discarded(self) -> None:
        # If another call has the lock, it comes here when it is done.
        while self._discarded and self._lock.acquire(blocking=False):
            try:
                boxes = [self._discarded.pop() for _ in range(len(self._discarded))]
                with suppress(Error), self.entered():
                    self.finish()
                    for box in boxes:
                        box.clear()
            finally:
                self._lock.release()


def require_process(opener: int, what: str) -> None:
    """A driver's threads are not copied into a forked child, whose calls would wait for ever."""
    if os.getpid() != opener:
        raise DeviceError(
            f"{what} was opened before this process forked, and drivers do not survive that; "
            "start processes with multiprocessing's 'spawn' method"
        )
