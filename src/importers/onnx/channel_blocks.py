"""Finding how many channels make a block in a model of the domain com.microsoft.nchwc.

onnxruntime uses the width of the vectors of the processor that it saves the model on, and the file
does not state it. Padding often gives it away. Where it does not, the size is the host's, as in
onnxruntime, unless the weights are evidently in the other order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from nnopt.dialects.dtypes import Array
from nnopt.errors import UnsupportedError
from nnopt.importers.onnx.structure import all_graphs
from nnopt.importers.onnx.tensors import OnnxTensorReader

DOMAIN = "com.microsoft.nchwc"
NARROW, WIDE = 8, 16

WAY_OUT = "optimize the original model again on this machine, or at ORT_ENABLE_EXTENDED"

_DEVIATIONS = 4
"""A vote counts if its margin is this many standard deviations of a vote by tossing coins."""


def host_block_size() -> int:
    vectors = np.show_config("dicts")["SIMD Extensions"]
    features = {*vectors.get("baseline", ()), *vectors.get("found", ())}
    return WIDE if features & {"AVX512F", "X86_V4", "NEON"} else NARROW


def block_size_of(graph: GraphProto, reader: OnnxTensorReader) -> int:
    """Give 0 for a model that has no blocks."""
    graphs = all_graphs(graph)
    nodes = [node for each in graphs for node in each.node if node.domain == DOMAIN]
    if not nodes:
        return 0
    stored = {tensor.name: tensor for each in graphs for tensor in each.initializer}
    plain = {x.name for x in graph.input}
    convolutions = list(_convolutions(nodes, stored, plain, reader))
    sizes = [n for n in (NARROW, WIDE) if all(x.fits(n) for x in convolutions)]
    if len(sizes) == 1:
        return sizes[0]
    host = host_block_size()
    if sizes and (likely := _likely_size(convolutions)) not in (None, host):
        raise UnsupportedError(
            f"the model's weights appear to be in blocks of {likely} channels, as onnxruntime "
            f"saves them on another kind of processor, and not in this one's of {host}; {WAY_OUT}"
        )
    return host


@dataclass(frozen=True)
class _Convolution:
    weights: Array
    bias: Array | None
    groups: int
    reads_blocks: bool | None
    """Whether its image is in blocks, if the image's source tells."""
    kept: int | None
    """How many of its channels are not padding, if the node that reads them tells."""

    def fits(self, size: int) -> bool:
        filters, depth = self.weights.shape[:2]
        if (filters // self.groups if depth > 1 else filters) % size:
            return False
        if (depth >= size and depth % size) or filters - (self.kept or filters) >= size:
            return False
        if self.groups == 1 and self.reads_blocks not in (None, depth >= size):
            return False
        return size == WIDE or not self._has_wide_padding()

    def _has_wide_padding(self) -> bool:
        """Tell whether the last wide block, and no other, is at least half filters of zeros."""
        if len(self.weights) % WIDE or (self.bias is not None and self.bias.flat[-NARROW:].any()):
            return False
        blocks = self.weights.reshape(len(self.weights) // WIDE, -1, WIDE)
        if blocks[-1, :, NARROW:].any() or not blocks[-1, :, 0].any():
            return False
        return all(block[:, -1].any() for block in blocks[:-1])

    def votes(self) -> Array:
        """Give a positive number for each sign of wide blocks, and a negative one for narrow ones.

        Trained filters differ in strength. Lay 16 filters' weights out in rows of 16. In a wide
        block each column is one filter, so the top and the bottom half are alike. In two narrow
        blocks the columns repeat after 8, so the left and the right half are alike.
        """
        filters, depth = self.weights.shape[:2]
        if depth < WIDE:
            return np.empty(0)
        quarters = self.weights.reshape(filters // WIDE, 2, -1, 2, NARROW)
        strength = np.log(abs(quarters).mean(axis=2, dtype=np.float64) + 1e-30)
        strength -= np.median(strength, axis=-1, keepdims=True)
        down, across = (np.square(np.diff(strength, axis=n)).sum(axis=(1, 2)) for n in (1, 2))
        return np.asarray(across - down).reshape(-1)


def _likely_size(convolutions: list[_Convolution]) -> int | None:
    votes = np.concatenate([np.empty(0), *(x.votes() for x in convolutions)])
    wide, narrow = int(np.sum(votes > 0)), int(np.sum(votes < 0))
    margin = abs(wide - narrow)
    if margin <= _DEVIATIONS * math.sqrt(wide + narrow) or margin < min(wide, narrow):
        return None
    return WIDE if wide > narrow else NARROW


def _convolutions(
    nodes: list[NodeProto],
    stored: Mapping[str, TensorProto],
    inputs: set[str],
    reader: OnnxTensorReader,
) -> Iterator[_Convolution]:
    """Malformed nodes are left out, for their converters to report."""
    is_blocked = dict.fromkeys(inputs, False)
    is_blocked |= {name: x.op_type != "ReorderOutput" for x in nodes for name in x.output}
    reorders = (x for x in nodes if x.op_type == "ReorderOutput")
    kept = {name: _integer(x, "channels") for x in reorders for name in x.input}
    for node in (x for x in nodes if x.op_type == "Conv" and x.output):
        image, names = next(iter(node.input), ""), [*node.input[1:], "", ""]
        weights, bias = (reader.read(stored[x]) if x in stored else None for x in names[:2])
        if weights is not None and weights.ndim == 4 and weights.size and weights.dtype.kind == "f":
            groups = _integer(node, "group") or 1
            yield _Convolution(
                weights, bias, groups, is_blocked.get(image), kept.get(node.output[0])
            )


def _integer(node: NodeProto, name: str) -> int | None:
    return next((x.i for x in node.attribute if x.name == name), None)
