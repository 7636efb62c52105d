"""The conversion of each `gpu.func` to an LLVM function for NVPTX. The launches stay."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import gpu, llvm
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    UnitAttr,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi.gpu import VECTOR_BYTES
from nnopt.dialects import gpux, index, loop, nvvmx
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.lowering.gpu.arithmetic import GpuArithmetic
from nnopt.lowering.gpu.kernel import ThreadEmitter
from nnopt.lowering.llvm.function import POINTER, IrBuilder
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.memory import stored_type
from nnopt.lowering.machine_pass import MachinePass


@dataclass(frozen=True)
class GpuToLlvmPass(MachinePass):
    """Unroll each thread's register tiles, and emit the llvm dialect with NVIDIA's intrinsics."""

    name = "gpu-to-llvm"
    stage: ClassVar[Stage] = Stage.GPU
    converts: ClassVar[bool] = True

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        raise UsageError("the module's loop.machine is a CPU, but its kernels are for a GPU")

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        library: dict[str, llvm.FuncOp] = {}
        for op in [op for op in module.ops if isinstance(op, gpu.ModuleOp)]:
            entries = [gpux.KernelEntry(x) for x in op.body.ops if isinstance(x, gpu.FuncOp)]
            kernels = [x for entry in entries for x in _lower_entry(entry, machine, library)]
            Rewriter.replace_op(op, [*library.values(), *kernels])
        module.attributes["llvm.target_triple"] = StringAttr(nvvmx.TRIPLE)


class _Arguments(Indices):
    """Symbols are arguments of the kernel, which has no context."""

    def __init__(self, function: IrBuilder, symbols: Mapping[str, SSAValue]) -> None:
        super().__init__(function, Linkage(()), function.undefined(POINTER))
        self._symbols = symbols

    def symbol(self, name: str) -> SSAValue:
        return self.function.as_index(self._symbols[name])


def _lower_entry(
    entry: gpux.KernelEntry, machine: loop.GpuMachine, library: dict[str, llvm.FuncOp]
) -> list[Operation]:
    """Gives the kernel's shared arrays and its function. The math functions go to `library`."""
    ids, buffers, symbols = entry.ids, entry.buffers, entry.symbol_names
    parameters: list[Attribute] = [*(POINTER for _ in buffers), *(i64 for _ in symbols)]
    parameters += [POINTER, i32] if entry.is_checked else []
    word = i32 if ids.bits.data == 32 else i64
    function = IrBuilder(entry.name, parameters, exported=True, index=word)
    _mark_as_entry(function.op, entry)
    scalars = function.args[len(buffers) :]
    indices = _Arguments(function, dict(zip(symbols, scalars, strict=False)))
    arithmetic = GpuArithmetic(function, indices.linkage, library)
    kernel = loop.KernelOp.of(entry.name, entry.function.body.detach_block(0))
    emitter = ThreadEmitter(kernel, indices, arithmetic, machine, scalars[len(symbols) :])
    for buffer, pointer in zip(buffers, function.args, strict=False):
        emitter.define(buffer, pointer)
    shared: list[Operation] = []
    for number, alloc in enumerate(x for x in ids.walk() if isinstance(x, loop.AllocOp)):
        emitter.define(alloc.result, _allocate(function, alloc, number, shared))
    block, thread = ids.axes.data
    with (
        indices.bound(block.name, _special_register(function, "ctaid.x"), block.extent),
        indices.bound(thread.name, _special_register(function, "tid.x"), thread.extent),
    ):
        emitter.block(ids.body.block)
    return [*shared, function.finish()]


def _mark_as_entry(function: llvm.FuncOp, entry: gpux.KernelEntry) -> None:
    """Buffers that are known to stay as they are can be read through the faster cache."""
    described: list[dict[str, Attribute]] = [{} for _ in function.function_type.inputs]
    for buffer, attributes in zip(entry.buffers, described, strict=False):
        attributes["llvm.align"] = IntegerAttr(VECTOR_BYTES, i64)
        if entry.may_restrict(buffer):
            attributes["llvm.noalias"] = UnitAttr()
        if buffer not in entry.written:
            attributes["llvm.readonly"] = UnitAttr()
    function.properties["arg_attrs"] = ArrayAttr(map(DictionaryAttr, described))
    nvvmx.mark_as_kernel(function, entry.threads)
    if (blocks := _resident_blocks(entry)) is not None:
        function.attributes[nvvmx.RESIDENT_BLOCKS] = IntegerAttr(blocks, i32)


def _resident_blocks(entry: gpux.KernelEntry) -> int | None:
    """How many blocks must fit a multiprocessor's registers, where ptxas would guess badly."""
    ops = list(entry.function.walk())
    axes = [axis for op in ops if isinstance(op, loop.ReduceOp) for axis in op.axes.data]
    if any(axis.is_dot for axis in axes):
        return 1  # It would spill a word or two to make room for one block more.
    if entry.ids.bits.data == 64 or any(axis.kind == loop.AxisKind.MMA for axis in axes):
        return None
    arrays = (op.result for op in ops if isinstance(op, loop.AllocOp))
    held = (loop.buffer_type(x).bytes for x in arrays if gpux.space_of(x) == "registers")
    words = index.static_size(index.total(held)) // 4
    # The large tile fits in 128 registers. Given 130, no block computes while another waits.
    return 2 if entry.threads == 256 and 64 <= words <= 72 else None


def _special_register(function: IrBuilder, name: str) -> SSAValue:
    value = function.intrinsic(f"nvvm.read.ptx.sreg.{name}", [], i32)
    return value if function.index is i32 else function.convert(llvm.ZExtOp, value, i64)


def _allocate(
    function: IrBuilder, alloc: loop.AllocOp, number: int, shared: list[Operation]
) -> SSAValue:
    """NVPTX turns an array into registers if all its indices are constants."""
    buffer = loop.buffer_type(alloc.result)
    size = IntAttr(max(index.static_size(buffer.size), 1))
    array = llvm.LLVMArrayType(size, stored_type(buffer.dtype))
    if gpux.space_of(alloc.result) == "shared":
        definition, pointer = nvvmx.shared_array(f"{function.name}_shared{number}", array)
        shared.append(definition)
        return [function.add(op) for op in pointer][-1].results[0]
    one = function.constant(1, i32)
    return function.add(llvm.AllocaOp(one, array, alignment=VECTOR_BYTES)).results[0]
