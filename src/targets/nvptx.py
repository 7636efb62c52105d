"""PTX from the llvm stage, through LLVM's NVPTX back end.

That back end ends the process on what it cannot compile, so all that reaches it is checked first.
"""

from __future__ import annotations

import re
from functools import cache

import llvmlite.binding as binding
from xdsl.dialects import llvm
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from nnopt.dialects.nvvmx import TRIPLE, dynamic_array_of
from nnopt.errors import ModelError, UnsupportedError, UsageError
from nnopt.lowering.llvm.assembly import assembly_of
from nnopt.lowering.llvm.from_dialect import definitions_of
from nnopt.targets.older_llvm import for_installed_llvm

ARCHITECTURES = {
    **dict.fromkeys(("sm_50", "sm_52", "sm_53", "sm_60", "sm_61", "sm_62", "sm_70"), 60),
    "sm_72": 61, "sm_75": 63, "sm_80": 70, "sm_86": 71, "sm_87": 74, "sm_89": 78, "sm_90": 78,
    "sm_100": 86, "sm_120": 87,
}  # fmt: skip
"""Each architecture gets the oldest PTX that serves, as a driver refuses any newer than itself."""

_NAME = r"[a-zA-Z]\w*"

_INTRINSICS = {
    r"(fma|fmuladd|fabs|copysign|floor|ceil|roundeven|sqrt)\.f(32|64)": 50,
    r"[su](min|max)\.i\d+|fpto[su]i\.sat\.i\d+\.f(32|64)": 50,
    r"nvvm\.(read\.ptx\.sreg\.(tid|ctaid)\.x|barrier\.cta\.sync\.aligned\.all)": 50,
    r"nvvm\.shfl\.sync\.bfly\.i32": 50,
    r"nvvm\.idp4a\.[su]\.[su]": 61,
    r"nvvm\.(f2tf32\.rna|mma\.m16n8k8\.row\.col\.tf32|mma\.m16n8k16\.row\.col\.f32\.f32)": 80,
}
"""Kernels may call these intrinsics, each from the given architecture on."""

_DYNAMIC_ARRAY = re.compile(
    rf'^(@"?{dynamic_array_of(_NAME)}"?) = internal (addrspace\(3\) global) \[\d+ x i8\] undef',
    re.M,
)
"""NVPTX takes dynamic shared memory as an external array of no size."""


def dynamic_shared_bytes(module: ModuleOp) -> dict[str, int]:
    """Gives the shared memory that each kernel's launches must ask for, where they must."""
    arrays = {
        op.sym_name.data: op.global_type for op in module.ops if isinstance(op, llvm.GlobalOp)
    }
    kernels = (op.sym_name.data for op in module.ops if isinstance(op, llvm.FuncOp))
    found = {name: arrays.get(dynamic_array_of(name)) for name in kernels}
    return {name: x.size.data for name, x in found.items() if isinstance(x, llvm.LLVMArrayType)}


def llvm_ir_text(module: ModuleOp, architecture: str) -> str:
    return str(_parse(module, architecture))


def ptx_text(module: ModuleOp, architecture: str) -> str:
    ptx = str(_target_machine(architecture).emit_assembly(_parse(module, architecture)))
    if _number(architecture) >= 90:
        # Rounding with ties to even is one instruction there, and with ties away it is three.
        return ptx.replace("cvt.rna.tf32.f32", "cvt.rn.tf32.f32")
    return ptx


def _parse(module: ModuleOp, architecture: str) -> binding.ModuleRef:
    layout = str(_target_machine(architecture).target_data)
    definitions = [op for op in module.ops if isinstance(op, llvm.FuncOp | llvm.GlobalOp)]
    for definition in definitions:
        _check(definition, architecture)
    if _number(architecture) < 80 and (kernels := dynamic_shared_bytes(module)):
        raise UnsupportedError(
            f"kernel {next(iter(kernels))} has more shared memory than chips before sm_80 are sure "
            f"to allow; lower the model again for {architecture}"
        )
    text = for_installed_llvm(assembly_of(definitions_of(definitions)))
    try:
        parsed = binding.parse_assembly(_DYNAMIC_ARRAY.sub(r"\1 = external \2 [0 x i8]", text))
        parsed.triple, parsed.data_layout = TRIPLE, layout
        parsed.verify()
    except RuntimeError as error:
        raise ModelError(f"LLVM rejects the module: {error}") from error
    return parsed


def _check(definition: llvm.FuncOp | llvm.GlobalOp, architecture: str) -> None:
    name = definition.sym_name.data
    is_import = isinstance(definition, llvm.FuncOp) and not definition.body.blocks
    if is_import or not re.fullmatch(_NAME, name, re.ASCII):
        raise UnsupportedError(f"@{name} is not a GPU's function; lower the model for this target")
    for intrinsic in dict.fromkeys(filter(None, map(_intrinsic, definition.walk()))):
        first = _first_architecture(intrinsic)
        if first is None:
            raise UnsupportedError(f"kernel {name} calls {intrinsic}, which PTX does not have")
        if first > _number(architecture):
            raise UnsupportedError(
                f"kernel {name} calls {intrinsic}, which needs sm_{first}; "
                f"lower the model again for {architecture}"
            )


def _number(architecture: str) -> int:
    return int(architecture.removeprefix("sm_"))


def _intrinsic(op: Operation) -> str | None:
    return op.intrin.data if isinstance(op, llvm.CallIntrinsicOp) else None


@cache
def _first_architecture(intrinsic: str) -> int | None:
    known = (n for form, n in _INTRINSICS.items() if re.fullmatch(rf"llvm\.({form})", intrinsic))
    return next(known, None)


def _target_machine(architecture: str) -> binding.TargetMachine:
    if architecture not in ARCHITECTURES:
        raise UsageError(f"unknown GPU '{architecture}'; choose from {', '.join(ARCHITECTURES)}")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(TRIPLE).create_target_machine(
        architecture, f"+ptx{ARCHITECTURES[architecture]}", opt=2, codemodel="small"
    )
