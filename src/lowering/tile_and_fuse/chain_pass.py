"""The pass `chain`, which is tile and fuse for a CPU or for a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.tile_and_fuse.calls import CallGraph
from nnopt.lowering.tile_and_fuse.merging import merge_chains


@dataclass(frozen=True)
class ChainPass(MachinePass):
    """Run chains of kernels tile by tile, so that attention scores and the like stay in cache."""

    name = "chain"

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        merge_chains(module, machine)

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        """Shared memory is too small for whole rows or images, so only attention gains."""
        from nnopt.lowering.tile_and_fuse.gpu.online_softmax import merge_attention

        calls = CallGraph(module)
        merge_attention(calls, machine)
        calls.erase_merged_kernels()
