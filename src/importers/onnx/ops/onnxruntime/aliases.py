"""The operators that com.microsoft had before ONNX took them up, which older exporters write."""

from __future__ import annotations

from nnopt.dialects.nn.builder import Tensor
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops.indexing import gather_nd, trilu
from nnopt.importers.onnx.ops.sampling import grid_sample
from nnopt.importers.onnx.registry import OnnxNode, converts, converts_fused

converts("com.microsoft.GatherND", takes=Takes.NARROW)(gather_nd)
converts("com.microsoft.Trilu", takes=Takes.NARROW)(trilu)
converts_fused("com.microsoft.GridSample")(grid_sample)


@converts("com.microsoft.ExpandDims", takes=Takes.NARROW)
def expand_dims(node: OnnxNode, x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(node.ints(axis, "axis"))
