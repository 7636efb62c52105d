"""The code generators for PTX and for OpenCL C."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.errors import UnsupportedError
from nnopt.lowering.manifest import stored_manifest, take_weights
from nnopt.runtime.gpu.program import Driver, GpuProgram
from nnopt.runtime.memory import Weights
from nnopt.targets import nvptx, opencl_c
from nnopt.targets.gpu.devices import Cuda, OpenCl
from nnopt.targets.gpu.planning import plan_of


def _program(module: ModuleOp, code: str, driver: Driver, device: str) -> GpuProgram:
    manifest = stored_manifest(module)
    plan = plan_of(loop.ProgramOp.within(module), manifest, nvptx.dynamic_shared_bytes(module))
    weights = Weights.place(take_weights(module))
    return GpuProgram(manifest, weights, plan, code.encode(), driver, device)


def cuda_text(module: ModuleOp, target: Cuda, form: str) -> str:
    write = nvptx.llvm_ir_text if form == "llvm-ir" else nvptx.ptx_text
    return write(module, target.architecture)


def cuda_program(module: ModuleOp, target: Cuda) -> GpuProgram:
    return _program(module, cuda_text(module, target, "ptx"), "cuda", str(target.ordinal))


def opencl_program(module: ModuleOp, target: OpenCl) -> GpuProgram:
    if not target.has_f64 and (kernels := opencl_c.kernels_using_f64(module)):
        raise UnsupportedError(
            f"kernel {kernels[0]} computes in float64, which this OpenCL device lacks; "
            "choose another device, or convert the model to float32"
        )
    return _program(module, opencl_c.opencl_text(module), "opencl", target.choice)
