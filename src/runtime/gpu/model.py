"""A GPU program, ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.names import Outputs
from nnopt.runtime.callable import Model
from nnopt.runtime.gpu.device import Device, Resident
from nnopt.runtime.gpu.execution import Executor
from nnopt.runtime.gpu.states import DeviceState, Lease, StateOwner
from nnopt.runtime.inputs import Array, bind_inputs, convert
from nnopt.runtime.measurement import Measurement

if TYPE_CHECKING:
    from nnopt.runtime.gpu.program import GpuProgram

Tensor = Array | Resident[Any] | DeviceState


class GpuModel(Model):
    """Calls from several threads take turns on the device's queue.

    An output that is a state stays on the device, whatever the inputs are.
    """

    def __init__(self, program: GpuProgram, device: Device[Any, Any]) -> None:
        manifest = self.manifest = program.manifest
        self.inputs = manifest.in_model_order(manifest.inputs)
        self.outputs = manifest.in_model_order(manifest.outputs)
        self.kernels, self.threads = manifest.kernels, 1
        self.device = device
        inputs, outputs = ([x.name for x in specs] for specs in (self.inputs, self.outputs))
        self._flags = {spec.unread.flag for spec in self.inputs if spec.unread}
        self._axes = {x.input: x.axis or 0 for x in manifest.states}
        self._kept = {outputs.index(x.output) for x in manifest.states}
        self._growing = {
            outputs.index(x.output): (inputs.index(x.input), x.axis)
            for x in manifest.states
            if x.axis is not None
        }
        """Each output that only grows has the position of its input, and its axis."""
        placed = {x for n, (old, _) in self._growing.items() for x in (old, len(inputs) + n)}
        with device.active():
            executor = Executor(
                device, program.plan, manifest, program.code, program.weights, placed
            )
            self._held, self._states = device.hold(self, executor), StateOwner(device)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        return self.run_reusing(inputs, {})

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Only buffers on the device are used, and may overlap inputs. None asks for a new one."""
        device = self.device
        tensors, sizes = bind_inputs(self.inputs, inputs, self._accept)
        offered = (spec for spec in self.outputs if device.owns(buffers.get(spec.name)))
        rooms = {x.name: device.accept(x, buffers[x.name]) for x in offered} if buffers else {}
        fetch = device.export if any(map(device.owns, inputs.values())) else device.to_host
        outputs: list[object] = []
        with device.active():
            leases = self._send(tensors, sizes)
            self._executor.queue()
            for position, spec in enumerate(self.outputs):
                tensor, room = self._executor.output(position), rooms.get(spec.name)
                if position in leases:
                    axis = self._growing[position][1]
                    outputs.append(DeviceState(self._states, leases[position], tensor, axis))
                elif position in self._kept:
                    outputs.append(self._states.kept(tensor))
                elif isinstance(room, Resident) and room.shape == tensor.shape:
                    device.write(room.memory, tensor)
                    outputs.append(buffers[spec.name])
                else:
                    stays = spec.name in buffers and buffers[spec.name] is None
                    outputs.append(device.export(tensor) if stays else fetch(tensor))
            self._executor.finish()
        return Outputs(zip((spec.name for spec in self.outputs), outputs, strict=True))

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        tensors, sizes = bind_inputs(self.inputs, inputs, self._accept)
        with self.device.active():
            self._send(tensors, sizes)
            return self._executor.measure()

    def with_timers(self) -> Model:
        return self

    @property
    def _executor(self) -> Executor:
        return self._held[0]

    def _accept(self, spec: TensorSpec, value: object) -> Tensor:
        axis = self._axes.get(spec.name, 0)
        if isinstance(value, DeviceState):
            is_ready = (value.owner, value.axis, value.dtype) == (self._states, axis, spec.dtype)
            return value if is_ready else convert(spec, value)
        tensor = self.device.accept(spec, value)
        if isinstance(tensor, Resident) and (axis or spec.name in self._flags):
            with self.device.active():  # The host turns its axes, or reads it to check shapes.
                tensor = self.device.to_host(tensor)
                self.device.finish()
        return tensor

    def _send(self, tensors: list[Tensor], sizes: Mapping[str, int]) -> dict[int, Lease]:
        """Put the inputs in place, and give the memory of the outputs that grow.

        Even an array on the device is copied, so that recorded launches keep their addresses. Only
        a state that grows is not: both its input and its output lie where its rows are.
        """
        executor, pool, leases = self._executor, self._states.pool, dict[int, Lease]()
        executor.set_shapes(sizes)
        placed: dict[int, Any] = {}
        for position, (old, axis) in self._growing.items():
            lease = self._states.room_for(given := tensors[old], executor.output(position).nbytes)
            leases[position] = lease
            placed[old] = placed[len(tensors) + position] = pool.memory(lease)
            if isinstance(given, np.ndarray):
                tensors[old] = np.ascontiguousarray(np.moveaxis(given, axis, 0))
        for memory, given in zip(executor.place(placed), tensors, strict=True):
            tensor = self._states.resident(given) if isinstance(given, DeviceState) else given
            self.device.write(memory, tensor)
        return leases
