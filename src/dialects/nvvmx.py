"""How the `llvm` dialect states a kernel for NVIDIA's GPUs, and its shared memory."""

from __future__ import annotations

from xdsl.dialects import llvm
from xdsl.dialects.builtin import DenseArrayBase, IntAttr, UnitAttr, i32
from xdsl.ir import Operation

from nnopt.dialects import llvmx

TRIPLE = "nvptx64-nvidia-cuda"

KERNEL = "nvvm.kernel"

BLOCK_SIZE = "nvvm.reqntid"
"""The attribute that gives the number of threads in a kernel's blocks."""

RESIDENT_BLOCKS = "nvvm.minctasm"
"""The attribute that makes ptxas leave registers for that many blocks on a multiprocessor."""

SHARED_SPACE = 3


def dynamic_array_of(kernel: str) -> str:
    """Names the one shared array of a kernel that needs more than PTX can declare."""
    return f"{kernel}_dynamic"


def mark_as_kernel(function: llvm.FuncOp, threads: int) -> None:
    function.attributes[KERNEL] = UnitAttr()
    function.attributes[BLOCK_SIZE] = DenseArrayBase.from_list(i32, [threads])


def shared_array(name: str, array: llvm.LLVMArrayType) -> tuple[llvm.GlobalOp, list[Operation]]:
    """Give an array in each block's shared memory, and ops that make a generic pointer to it."""
    address = llvm.AddressOfOp(name, llvm.LLVMPointerType(IntAttr(SHARED_SPACE)))
    definition = llvm.GlobalOp(array, name, "internal", SHARED_SPACE, alignment=16)
    return definition, [address, llvmx.AddrSpaceCastOp(address, llvmx.POINTER)]
