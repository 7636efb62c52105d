"""The code generators for PTX and for OpenCL C."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.errors import UnsupportedError
from nnopt.lowering.manifest import stored_manifest
from nnopt.runtime.gpu.program import Driver, GpuProgram
from nnopt.runtime.memory import Weights
from nnopt.targets import nvptx, opencl_c
from nnopt.targets.backend import TargetBackend, take_weights
from nnopt.targets.gpu.devices import Cuda, OpenCl
from nnopt.targets.gpu.planning import plan_of


def _program(module: ModuleOp, code: str, driver: Driver, device: str) -> GpuProgram:
    manifest = stored_manifest(module)
    plan = plan_of(loop.ProgramOp.within(module), manifest)
    weights = Weights.place(take_weights(module))
    return GpuProgram(manifest, weights, plan, code.encode(), driver, device)


@dataclass(frozen=True)
class CudaBackend(TargetBackend):
    target: Cuda
    forms = ("llvm-ir", "ptx", "asm")

    def text(self, module: ModuleOp, form: str) -> str:
        write = nvptx.llvm_ir_text if form == "llvm-ir" else nvptx.ptx_text
        return write(module, self.target.architecture)

    def program(self, module: ModuleOp) -> GpuProgram:
        return _program(module, self.text(module, "ptx"), "cuda", str(self.target.ordinal))


@dataclass(frozen=True)
class OpenClBackend(TargetBackend):
    target: OpenCl
    forms = ("opencl",)

    def text(self, module: ModuleOp, form: str) -> str:
        return opencl_c.opencl_text(module)

    def program(self, module: ModuleOp) -> GpuProgram:
        if not self.target.has_f64 and (kernels := opencl_c.kernels_using_f64(module)):
            raise UnsupportedError(
                f"kernel {kernels[0]} computes in float64, which this OpenCL device lacks; "
                "choose another device, or convert the model to float32"
            )
        return _program(module, self.text(module, "opencl"), "opencl", self.target.choice)
