"""The two ways of running GPU kernels without a GPU. Each makes a model of a module."""

import pytest
from gpu_host import lowered, on_host
from ptxas import assemble

from nnopt.compilation.codegen import make_program
from nnopt.dialects.stages import Stage
from nnopt.errors import DeviceError
from nnopt.targets import nvptx
from nnopt.targets.gpu.devices import find_gpu


def through_nvptx(module, passes=0):
    """It runs on the host, and NVPTX and ptxas must accept the same code."""
    module = lowered(module, passes)
    assemble(nvptx.ptx_text(module, "sm_80"), "sm_80")
    return on_host(module)


def require_opencl():
    try:
        find_gpu("opencl").check_runs_here()
    except DeviceError:
        pytest.skip("there is no OpenCL device; pip install 'pyopencl[pocl]'")


def through_opencl(module, passes=0):
    require_opencl()
    return make_program(lowered(module, passes, "opencl", Stage.GPU), find_gpu("opencl")).load()


GPU_ENGINES = {"nvptx": through_nvptx, "opencl": through_opencl}

both_engines = pytest.mark.parametrize("engine", GPU_ENGINES.values(), ids=GPU_ENGINES)
