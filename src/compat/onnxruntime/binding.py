"""`IOBinding`: inputs and outputs that stay attached to the caller's memory from run to run."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from nnopt.compat.onnxruntime.values import (
    Gpu,
    OrtValue,
    Tensor,
    array_at,
    array_of,
    copy_into,
    device_named,
    moved,
)
from nnopt.errors import InputError, UsageError
from nnopt.names import spelled
from nnopt.runtime.gpu.cuda_arrays import DeviceArray
from nnopt.runtime.inputs import Array

if TYPE_CHECKING:
    from nnopt.compat.onnxruntime.session import InferenceSession


@dataclass(frozen=True)
class Buffers:
    """The memory into which a run may write its results, by the outputs' names."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    shared: Mapping[str, str] = field(default_factory=dict)
    """Each of these is exactly the input that it maps to. The others overlap nothing."""
    on_device: Mapping[str, Tensor | None] = field(default_factory=dict)
    """These outputs are wanted on a GPU. Their memory may overlap anything, or not exist yet."""

    def unshared(self) -> dict[str, Array]:
        return {name: x for name, x in self.arrays.items() if name not in self.shared}


NO_BUFFERS = Buffers()

Infer = Callable[[Mapping[str, object], Buffers], Mapping[str, Any]]
"""Runs the model on inputs, and may write results straight into the buffers that it is offered."""


class IOBinding:
    """Memory that is bound by its address must stay allocated for as long as it is bound."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = [arg.name for arg in inputs]
        self._output_names = [arg.name for arg in session.get_outputs()]
        self._inputs: dict[str, object] = {}
        self._buffers: dict[str, Tensor] = {}
        self._devices: dict[str, Gpu | None] = {}
        self._outputs: dict[str, Any] = {}
        """These are in the order of binding. One without a buffer is None until it is computed."""

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        self._inputs[_known(name, self._input_names, "input")] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_named(device_type, device_id)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, array_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output, in whatever shape it has."""
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, None, device)
        elif element_type is None or shape is None:
            raise UsageError(f"the buffer for output '{name}' needs an element_type and a shape")
        else:
            self._bind_output(name, array_at(buffer_ptr, shape, element_type, device), device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        buffer = array_of(ortvalue)
        device = buffer.device if isinstance(buffer, DeviceArray) else None
        is_writable = device or (isinstance(buffer, np.ndarray) and buffer.flags.writeable)
        if buffer is not None and not is_writable:
            raise UsageError(f"the buffer for output '{name}' must be a tensor that can be written")
        self._bind_output(name, buffer, device)

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(moved(result, None)) for result in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._devices.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A run waits for the device itself, before it touches memory that others may use."""

    def synchronize_outputs(self) -> None:
        """A run returns only once its outputs are complete."""

    def run_with(self, infer: Infer) -> None:
        """A result that was not written straight into its buffer is copied there afterwards."""
        if not self._outputs:
            raise UsageError("no output is bound; call bind_output first")
        on_host = {name: x for name, x in self._buffers.items() if isinstance(x, np.ndarray)}
        buffers = _usable(on_host, self._inputs)
        if on_device := {k: self._buffers.get(k) for k, device in self._devices.items() if device}:
            buffers = replace(buffers, on_device=on_device)
        results = infer(self._inputs, buffers)
        for name, buffer in self._buffers.items():
            _check_fit(name, results[name], buffer)
        for name in self._outputs:
            if name not in self._buffers:
                self._outputs[name] = moved(results[name], self._devices[name])
            elif results[name] is not self._buffers[name]:
                copy_into(self._buffers[name], results[name])

    def _bind_output(self, name: str, buffer: Tensor | None, device: Gpu | None) -> None:
        name = _known(name, self._output_names, "output")
        self._outputs[name], self._devices[name] = buffer, device
        if buffer is None:
            self._buffers.pop(name, None)
        else:
            self._buffers[name] = buffer


def _known(name: str, names: Sequence[str], role: str) -> str:
    if (name := spelled(name, names)) not in names:
        raise InputError(f"the model has no {role} '{name}'; it has {', '.join(names)}")
    return name


def _check_fit(name: str, result: object, buffer: Tensor) -> None:
    is_tensor = isinstance(result, np.ndarray | DeviceArray)
    if result is not buffer and not (is_tensor and _describe(result) == _describe(buffer)):
        found = _describe(result) if is_tensor else "not a tensor"
        raise InputError(f"output '{name}' is {found}, but its buffer is {_describe(buffer)}")


def _describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _usable(buffers: Mapping[str, Array], inputs: Mapping[str, object]) -> Buffers:
    """Keep the buffers that overlap nothing, as kernels assume, or nothing but one equal input."""
    given = [(name, x) for name, v in inputs.items() for x in (v if type(v) is list else [v])]
    if not buffers or not all(isinstance(x, np.ndarray | int | float | None) for _, x in given):
        return NO_BUFFERS  # The memory of another library's tensor could be anywhere.
    tenants: dict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, named in enumerate((buffers.items(), given)):
        for name, x in named:
            if isinstance(x, np.ndarray) and x.size:
                tenants[np.lib.array_utils.byte_bounds(x)][side].append(name)
    overlapping, furthest = set(), (0, 0)
    for span in sorted(tenants):
        if span[0] < furthest[1]:
            overlapping |= {span, furthest}
        furthest = max(furthest, span, key=itemgetter(1))
    arrays, shared = dict(buffers), {}
    for span, (outputs, readers) in tenants.items():
        is_alone = span not in overlapping and len(outputs) == 1
        if is_alone and len(readers) == 1 and _lie_alike(buffers[outputs[0]], inputs[readers[0]]):
            shared[outputs[0]] = readers[0]
        elif readers or not is_alone:
            for name in outputs:
                del arrays[name]
    return Buffers(arrays, shared)


def _lie_alike(a: Array, b: object) -> bool:
    layout = attrgetter("dtype", "shape", "strides")
    return isinstance(b, np.ndarray) and layout(a) == layout(b)
