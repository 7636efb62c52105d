"""A GPU program, ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nnopt.names import Outputs
from nnopt.runtime.callable import Model
from nnopt.runtime.gpu.device import Device, Resident, bytes_of
from nnopt.runtime.gpu.execution import Executor
from nnopt.runtime.inputs import Array, bind_inputs
from nnopt.runtime.measurement import Measurement

if TYPE_CHECKING:
    from nnopt.runtime.gpu.program import GpuProgram

Tensor = Array | Resident[Any]


class GpuModel(Model):
    """Calls from several threads take turns on the device's queue."""

    def __init__(self, program: GpuProgram, device: Device[Any, Any]) -> None:
        manifest = self.manifest = program.manifest
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.kernels, self.threads = manifest.kernels, 1
        self.device = device
        with device.active():
            self._held = device.hold(
                self, Executor(device, program.plan, manifest, program.code, program.weights)
            )

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        device = self.device
        tensors, sizes = bind_inputs(self.inputs, inputs, device.accept)
        fetch = device.export if any(map(device.owns, inputs.values())) else device.to_host
        with device.active():
            self._send(tensors, sizes)
            self._executor.queue()
            outputs = list(map(fetch, self._executor.outputs()))
            self._executor.finish()
        return Outputs(zip((spec.name for spec in self.outputs), outputs, strict=True))

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        tensors, sizes = bind_inputs(self.inputs, inputs, self.device.accept)
        with self.device.active():
            self._send(tensors, sizes)
            return self._executor.measure()

    def with_timers(self) -> Model:
        return self

    @property
    def _executor(self) -> Executor:
        return self._held[0]

    def _send(self, tensors: list[Tensor], sizes: Mapping[str, int]) -> None:
        """Even an array on the device is copied, so that recorded launches keep their addresses."""
        for memory, tensor in zip(self._executor.set_shapes(sizes), tensors, strict=True):
            if not tensor.nbytes:
                continue
            if isinstance(tensor, np.ndarray):
                self.device.upload(memory, bytes_of(tensor))
            else:
                self.device.copy(memory, tensor.memory, tensor.nbytes)()
