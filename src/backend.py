"""nnopt as an `onnx.backend`, for ONNX's test runner. The module itself serves as the backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from nnopt import api
from nnopt.errors import InputError, UsageError
from nnopt.importers.onnx.operators import NEWEST_OPSET
from nnopt.runtime.callable import Model
from nnopt.runtime.gpu.cuda_driver import device_count

_COMPILE_OPTIONS = ("opt_level", "threads", "passes", "target")


class BackendRep(base.BackendRep):
    def __init__(self, model: Model, graph: onnx.GraphProto) -> None:
        self.model = model
        self._listed_inputs = [info.name for info in graph.input]
        self._listed_outputs = [info.name for info in graph.output]  # A name may come twice.
        self._outputs = base.namedtupledict("Outputs", self._listed_outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The inputs are a dict, or a list in order, with or without the initializers."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            names: Sequence[str] = [spec.name for spec in self.model.inputs]
            names = self._listed_inputs if len(values) > len(names) else names
            if len(values) > len(names):
                raise InputError(
                    f"the model takes {len(names)} inputs, but was given {len(values)}"
                )
            inputs = dict(zip(names, values, strict=False))
        results = self.model.run(inputs)
        outputs: tuple[Any, ...] = self._outputs(*(results[name] for name in self._listed_outputs))
        return outputs


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.partition(":")
        if kind == "CUDA" and (number or "0").isdecimal():
            return int(number or 0) < device_count()
        return kind == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`opt_level`, `threads`, `passes` and `target` go to `nnopt.compile`."""
        kind = device.partition(":")[0]
        if kind not in ("CPU", "CUDA"):
            raise UsageError(f"the device must be CPU or CUDA, not {device}")
        options: dict[str, Any] = {"target": "cpu" if kind == "CPU" else device.lower()}
        options |= {key: kwargs[key] for key in _COMPILE_OPTIONS if key in kwargs}
        return BackendRep(api.compile(model, **options), model.graph)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", NEWEST_OPSET))
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs), opset_imports=[opset]
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
