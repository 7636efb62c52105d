"""A program of GPU kernels, with the plan by which the host launches them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal, Self

from nnopt.abi import Manifest
from nnopt.runtime.callable import Model
from nnopt.runtime.container import Container, Sections
from nnopt.runtime.gpu import cuda, opencl
from nnopt.runtime.gpu.device import Device
from nnopt.runtime.gpu.model import GpuModel
from nnopt.runtime.gpu.plan import Plan, decode_plan, encode_plan
from nnopt.runtime.memory import Weights
from nnopt.runtime.program import Program

Driver = Literal["cuda", "opencl"]


def open_device(driver: Driver, choice: str) -> Device[Any, Any]:
    """Each device is opened once in a process."""
    return cuda.open_device(int(choice or 0)) if driver == "cuda" else opencl.open_device(choice)


@dataclass(frozen=True)
class GpuProgram(Program):
    kind = "gpu"
    plan: Plan
    code: bytes
    """This is PTX or OpenCL C, which the driver compiles for the device that it has."""
    driver: Driver
    device: str
    """This names one of the driver's devices, or is empty for its first."""

    def load(self) -> Model:
        return GpuModel(self, open_device(self.driver, self.device))

    def own_sections(self) -> Sections:
        return {
            "plan": json.dumps(encode_plan(self.plan)).encode(),
            "code": self.code,
            "device": json.dumps([self.driver, self.device]).encode(),
        }

    @classmethod
    def from_sections(cls, manifest: Manifest, weights: Weights, container: Container) -> Self:
        plan = decode_plan(json.loads(container.read("plan")))
        driver, device = json.loads(container.read("device"))
        return cls(manifest, weights, plan, container.read("code"), driver, device)
