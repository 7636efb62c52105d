"""Printing the gpu stage as OpenCL C 1.2."""

from __future__ import annotations

import re

from xdsl.dialects.builtin import ModuleOp, f64

from nnopt.dialects import gpux
from nnopt.targets.opencl_c.expressions import HELPERS
from nnopt.targets.opencl_c.statements import KernelPrinter


def kernels_using_f64(module: ModuleOp) -> list[str]:
    return [entry.name for entry in gpux.KernelEntry.all_in(module) if _uses_f64(entry)]


def _uses_f64(entry: gpux.KernelEntry) -> bool:
    return any(f64 in op.result_types for op in entry.function.walk())


def opencl_text(module: ModuleOp) -> str:
    entries = gpux.KernelEntry.all_in(module)
    # Contraction would round a product and a sum once, where the model rounds twice.
    pragmas = ["#pragma OPENCL FP_CONTRACT OFF"]
    if any(map(_uses_f64, entries)):
        pragmas.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    kernels = [KernelPrinter(entry).text() for entry in entries]
    called = {name for text in kernels for name in re.findall(r"(\w+)\(", text)}
    helpers = [text for name, text in HELPERS.items() if name in called]
    return "\n\n".join(["\n".join(pragmas), *helpers, *kernels]) + "\n"
