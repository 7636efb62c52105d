"""The `gpu.func`s of a module, while they are being made."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from xdsl.dialects import gpu
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block, Region

from nnopt.dialects import gpux, index, loop
from nnopt.dialects.parameters import Int
from nnopt.lowering.llvm.indices import index_type


class Functions:
    def __init__(self) -> None:
        self._entries: dict[str, gpux.KernelEntry] = {}

    def __getitem__(self, name: str) -> gpux.KernelEntry:
        return self._entries[name]

    def add(self, stem: str, body: Block, axes: Sequence[loop.Axis]) -> gpux.KernelEntry:
        """`body` is one thread's code, in terms of the block's axis and the thread's."""
        name = _unused_name(stem, self._entries)
        entry = self._entries[name] = gpux.KernelEntry(_function(name, body, axes))
        return entry

    def keep(self, names: Container[str]) -> None:
        self._entries = {name: x for name, x in self._entries.items() if name in names}

    def as_module(self) -> gpu.ModuleOp:
        return gpu.ModuleOp.create(
            properties={"sym_name": StringAttr("kernels")},
            regions=[Region(Block(entry.function for entry in self._entries.values()))],
        )


def _unused_name(stem: str, taken: Container[str]) -> str:
    """The name ends in a number, as no keyword or function of OpenCL C or of PTX does."""
    stem = re.sub(r"^(?![a-z])", "k", re.sub(r"[^a-z0-9_]", "_", stem.lower()))
    return loop.unused_name(stem if re.search(r"_\d+$", stem) else f"{stem}_0", taken)


def _function(name: str, body: Block, axes: Sequence[loop.Axis]) -> gpu.FuncOp:
    used = [x for op in body.walk() if isinstance(op, loop.IndexedOp) for x in op.indices]
    used += [size for buffer in body.args for size in loop.buffer_type(buffer).shape]
    names = sorted(index.symbols(*used, *(axis.extent for axis in axes)))
    across = gpu.DimensionAttr(gpu.DimensionEnum.X)
    ids = gpu.BlockIdOp(across), gpu.ThreadIdOp(across)
    inside = Region(Block([body.detach_op(op) for op in list(body.ops)]))
    scope = gpux.IdsOp.of(axes, [x.result for x in ids], [*map(index.symbol, names)], 64, inside)
    body.add_ops([*ids, scope, gpu.ReturnOp([])])
    whole = loop.KernelOp.of(name, body)
    if not names:
        scope.bits = Int(index_type(whole, 32).bits)
    function = gpu.FuncOp(name, (body.arg_types, ()), Region(whole.body.detach_block(0)))
    function.attributes[gpux.KERNEL_ATTRIBUTE] = UnitAttr()
    return function
