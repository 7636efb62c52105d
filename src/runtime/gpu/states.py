"""State that stays in a device's memory from call to call.

As on a CPU, a state's value never changes. One that only grows, such as a KV cache, has its growing
axis first and room after it, and the first call that extends it appends there.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnopt.abi import moved_back
from nnopt.runtime.gpu.device import Device, Resident
from nnopt.runtime.inputs import Array

GROWTH = 2
"""A state that grows gets memory for this many times its rows."""

LEAST_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Lease:
    """Memory of a pool, which becomes idle when this is dropped."""

    number: int
    size: int


class StatePool:
    """Owns the memory of one model's states. It is used, and dropped, inside `Device.active`."""

    def __init__(self, device: Device[Any, Any]) -> None:
        self._device, self._numbers = device, itertools.count()
        self._blocks: dict[int, tuple[int, Any]] = {}
        self._idle: list[int] = []

    def memory(self, lease: Lease) -> Any:
        return self._blocks[lease.number][1]

    def lease(self, size: int) -> Lease:
        """Idle memory can be used at once, as only the device's one queue ever touched it."""
        fitting = (n for n in list(self._idle) if size <= self._blocks[n][0] <= GROWTH * size)
        if (number := next(fitting, None)) is None:
            self._free_idle()
            self._blocks[number := next(self._numbers)] = size, self._device.allocate([size])[0]
        else:
            self._idle.remove(number)
        lease = Lease(number, self._blocks[number][0])
        weakref.finalize(lease, self._idle.append, number).atexit = False
        return lease

    def _free_idle(self) -> None:
        if self._idle:
            self._device.finish()
        while self._idle:
            del self._blocks[self._idle.pop()]


class DeviceState:
    """One value of a state, with its axes in the model's order. NumPy copies it to the host."""

    def __init__(self, owner: StateOwner, lease: Lease, tensor: Resident[Any], axis: int) -> None:
        """`tensor` has the program's layout, in which `axis` comes first."""
        self.owner, self.lease, self.axis = owner, lease, axis
        self.shape = moved_back(tensor.shape, axis) if axis else tensor.shape
        self.stored_shape, self.dtype, self._is_extended = tensor.shape, tensor.dtype, False

    def claim(self, size: int) -> Lease | None:
        """Give the memory to append in, if it has the room and no other call has appended there."""
        if self._is_extended or size > self.lease.size:
            return None
        self._is_extended = True
        return self.lease

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a state on the GPU cannot reach NumPy without a copy")
        with (device := self.owner.device).active():
            rows = device.to_host(self.owner.resident(self))
            device.finish()
        return np.asarray(np.moveaxis(rows, 0, self.axis) if self.axis else rows, dtype)


class StateOwner:
    """Keeps a pool for as long as its model or any of the states lives."""

    def __init__(self, device: Device[Any, Any]) -> None:
        self.device, self._held = device, device.hold(self, StatePool(device))

    @property
    def pool(self) -> StatePool:
        return self._held[0]

    def resident(self, state: DeviceState) -> Resident[Any]:
        return Resident(self.pool.memory(state.lease), state.stored_shape, state.dtype)

    def room_for(self, old: object, size: int) -> Lease:
        """Find memory for the `size` bytes that a state will have once it has grown."""
        lease = old.claim(size) if isinstance(old, DeviceState) else None
        return lease or self.pool.lease(max(GROWTH * size, LEAST_BYTES))

    def kept(self, tensor: Resident[Any]) -> DeviceState:
        """Queue a copy of a result out of the arena."""
        lease = self.pool.lease(tensor.nbytes)
        self.device.write(self.pool.memory(lease), tensor)
        return DeviceState(self, lease, tensor, 0)
