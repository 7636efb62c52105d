"""The conversion of each `gpu.func` to an LLVM function for NVPTX. The launches stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi.gpu import STATIC_SHARED_BYTES, VECTOR_BYTES
from nnopt.dialects import gpux, index, loop, nvvmx
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.lowering.gpu.arithmetic import GpuArithmetic
from nnopt.lowering.gpu.kernel import ThreadEmitter
from nnopt.lowering.llvm.code import Definition, Function, Global, Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.memory import stored_type
from nnopt.lowering.llvm.to_dialect import ops_of
from nnopt.lowering.llvm.types import POINTER, Type, array_type, i8, i32, i64, pointer_type
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.schedules.primitives.editing import loads_in


@dataclass(frozen=True)
class GpuToLlvmPass(MachinePass):
    """Unroll each thread's register tiles, and emit the llvm dialect with NVIDIA's intrinsics."""

    name = "gpu-to-llvm"
    stage: ClassVar[Stage] = Stage.GPU
    converts: ClassVar[bool] = True

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        raise UsageError("the module's loop.machine is a CPU, but its kernels are for a GPU")

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        library: dict[str, Function] = {}
        for op in [op for op in module.ops if isinstance(op, gpu.ModuleOp)]:
            entries = [gpux.KernelEntry(x) for x in op.body.ops if isinstance(x, gpu.FuncOp)]
            kernels = [x for entry in entries for x in _lower_entry(entry, machine, library)]
            Rewriter.replace_op(op, ops_of([*library.values(), *kernels]))
        module.attributes["llvm.target_triple"] = StringAttr(nvvmx.TRIPLE)


def _lower_entry(
    entry: gpux.KernelEntry, machine: loop.GpuMachine, library: dict[str, Function]
) -> list[Definition]:
    """Gives the kernel's shared arrays and its function. The math functions go to `library`."""
    ids, buffers, symbols = entry.ids, entry.buffers, entry.symbol_names
    parameters: list[Type] = [*(POINTER for _ in buffers), *(i64 for _ in symbols)]
    parameters += [POINTER, i32] if entry.is_checked else []
    word = i32 if ids.bits.data == 32 else i64
    function = IrBuilder(entry.name, parameters, exported=True, index=word)
    _mark_as_entry(function.built, entry)
    scalars = function.args[len(buffers) :]
    indices = Indices(
        function,
        Linkage(),
        function.undefined(POINTER),
        dict(zip(symbols, scalars, strict=False)).__getitem__,
    )
    arithmetic = GpuArithmetic(function, indices.linkage, library)
    kernel = loop.KernelOp.of(entry.name, entry.function.body.detach_block(0))
    emitter = ThreadEmitter(kernel, indices, arithmetic, machine, scalars[len(symbols) :])
    for buffer, pointer in zip(buffers, function.args, strict=False):
        emitter.define(buffer, pointer)
    arrays = [op.result for op in ids.walk() if isinstance(op, loop.AllocOp)]
    shared = _share(emitter, [x for x in arrays if gpux.space_of(x) == "shared"])
    for array in (x for x in arrays if gpux.space_of(x) != "shared"):
        # NVPTX turns an array into registers if all its indices are constants.
        one, kind = function.constant(1, i32), _array_type(array)
        emitter.define(array, function.emit("alloca", [one], POINTER, (kind, VECTOR_BYTES)))
    block, thread = ids.axes.data
    with (
        indices.bound(block.name, _special_register(function, "ctaid.x"), block.extent),
        indices.bound(thread.name, _special_register(function, "tid.x"), thread.extent),
    ):
        emitter.block(ids.body.block)
    return [*shared, function.finish()]


def _mark_as_entry(function: Function, entry: gpux.KernelEntry) -> None:
    """Buffers that are known to stay as they are can be read through the faster cache."""
    described: list[dict[str, int | None]] = [{} for _ in function.parameters]
    pipelined = _loaded_between_barriers(entry)
    for buffer, attributes in zip(entry.buffers, described, strict=False):
        attributes["align"] = VECTOR_BYTES
        if entry.may_restrict(buffer) and buffer not in pipelined:
            attributes["noalias"] = None
        if buffer not in entry.written:
            attributes["readonly"] = None
    function.parameter_attributes, function.is_gpu_kernel = described, True
    function.block_size, function.resident_blocks = (entry.threads,), _resident_blocks(entry)


def _loaded_between_barriers(entry: gpux.KernelEntry) -> set[SSAValue]:
    """Finds the buffers that are read in a loop with a barrier, such as a product's operands.

    ptxas moves a load from a constant buffer past barriers, to just before its use. That saves
    registers, but undoes the fetch of the next tile while this one is multiplied.
    """
    barriers = (op for op in entry.function.walk() if isinstance(op, gpu.BarrierOp))
    loops = {x for op in barriers for x in loop.ancestors(op) if isinstance(x, loop.ForOp)}
    return {load.buffer for nest in loops for load in loads_in(nest)}


def _resident_blocks(entry: gpux.KernelEntry) -> int | None:
    """How many blocks must fit a multiprocessor's registers, where ptxas would guess badly."""
    ops = list(entry.function.walk())
    axes = [axis for op in ops if isinstance(op, loop.ReduceOp) for axis in op.axes.data]
    if any(axis.is_dot for axis in axes):
        return 1  # It would spill a word or two to make room for one block more.
    if any(axis.kind == loop.AxisKind.MMA for axis in axes):
        return None
    arrays = (op.result for op in ops if isinstance(op, loop.AllocOp))
    held = (loop.buffer_type(x).bytes for x in arrays if gpux.space_of(x) == "registers")
    words = index.static_size(index.total(held)) // 4
    if entry.ids.bits.data == 64:  # Their divisions are calls, around which it likes to spill too.
        return 1 if axes and (words < 64 or entry.threads == 128) else None
    if entry.threads == 128 and axes and 48 <= words < 128:
        return 3  # It would spill to reach four.
    # The large tile fits in 128 registers. Given 130, no block computes while another waits.
    return 2 if entry.threads == 256 and 64 <= words <= 72 else None


def _special_register(function: IrBuilder, name: str) -> Value:
    value = function.intrinsic(f"nvvm.read.ptx.sreg.{name}", [], i32)
    return value if function.index is i32 else function.convert("zext", value, i64)


def _array_type(array: SSAValue) -> Type:
    buffer = loop.buffer_type(array)
    return array_type(stored_type(buffer.dtype), max(index.static_size(buffer.size), 1))


def _share(emitter: ThreadEmitter, arrays: Sequence[SSAValue]) -> list[Definition]:
    """Defines a kernel's shared arrays. If they are too large to declare, they are parts of one."""
    function, space = emitter.function, nvvmx.SHARED_SPACE

    def pointer_to(name: str) -> Value:
        address = function.address_of(name, pointer_type(space))
        return function.emit("addrspacecast", [address], POINTER)

    *offsets, total = accumulate(map(gpux.aligned_bytes, arrays), initial=0)
    if total > STATIC_SHARED_BYTES:
        name = nvvmx.dynamic_array_of(function.name)
        for array, offset in zip(arrays, offsets, strict=True):
            emitter.define(array, function.advance(pointer_to(name), offset, i8))
        return [Global(name, array_type(i8, total), VECTOR_BYTES, space=space)]
    named = {f"{function.name}_shared{number}": array for number, array in enumerate(arrays)}
    for name, array in named.items():
        emitter.define(array, pointer_to(name))
    return [Global(name, _array_type(x), VECTOR_BYTES, space=space) for name, x in named.items()]
