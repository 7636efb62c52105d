"""A malformed image operator is refused with its cause."""

import numpy as np
import pytest
from onnx_graph import INT64_MAX, Graph, f32, i64

import nnopt

CASES = []


def ones(*shape):
    return np.ones(shape, np.float32)


def refused(cause, kind, *operands, **attributes):
    """The first input is always an image of shape [1, 4, 5, 6]."""
    CASES.append(pytest.param(cause, kind, operands, attributes, id=f"{kind}-{cause}"))


refused("must have the shape", "ConvTranspose", ones(3, 2, 2, 2))
refused("equal groups", "ConvTranspose", ones(4, 2, 2, 2), group=0)
refused("bias", "ConvTranspose", ones(4, 2, 2, 2), ones(3))
refused("window is empty", "ConvTranspose", ones(4, 2, 0, 2))
refused("spatial sizes", "ConvTranspose", ones(4, 2, 2, 2), pads=[9] * 4)
refused("limit", "ConvTranspose", ones(4, 2, 2, 2), strides=[INT64_MAX] * 2)
refused("limit", "ConvTranspose", ones(4, 2, 2, 2), strides=[2, 2], dilations=[INT64_MAX] * 2)
refused("offsets", "DeformConv", ones(2, 4, 2, 2), ones(1, 8, 5, 5))
refused("p must be", "LpPool", kernel_shape=[2, 2], p=0)
refused("indices", "MaxUnpool", i64([1]), kernel_shape=[2, 2])
refused("too large", "MaxUnpool", np.zeros((1, 4, 5, 6), np.int64), kernel_shape=[2**62, 2])
refused("exactly one", "Resize")
refused("4 entries", "Resize", "", f32([2, 2]))
refused("positive", "Resize", "", f32([1, 1, np.nan, 2]))
refused("limit", "Resize", "", f32([1, 1, 3e38, 2]))
refused("shape", "Resize", "", "", i64([1, 4, -1, 2]))
refused("repeat", "Resize", "", f32([2, 2]), axes=[3, -1])
refused("roi", "Resize", "", ones(4), coordinate_transformation_mode="tf_crop_and_resize")
refused("mode", "Pad", i64([0] * 8), mode="mirror")
refused("empty axis", "Pad", i64([0, 0, -5, 0, 0, 0, 1, 0]), mode="edge")
refused("limit", "Pad", i64([INT64_MAX] * 8), mode="wrap")
refused("scalar", "Pad", i64([0] * 8), ones(2))
refused("equal groups", "GroupNormalization", ones(4), ones(4), num_groups=3)
refused("size must be", "LRN", size=0)
refused("block size", "DepthToSpace", blocksize=0)
refused("cannot reshape", "SpaceToDepth", blocksize=2)
refused("grid", "GridSample", ones(1, 2, 2, 3))
refused("regions", "RoiAlign", ones(2, 5), i64([0, 0]))
refused("limit", "RoiAlign", ones(2, 4), i64([0, 0]), sampling_ratio=INT64_MAX)
refused("positive height", "MaxRoiPool", ones(2, 5), pooled_shape=[0, 2])


@pytest.mark.parametrize(("cause", "kind", "operands", "attributes"), CASES)
def test_refused(cause, kind, operands, attributes):
    g = Graph(opset=22)
    g.output("y", kind, g.input("x", ones(1, 4, 5, 6)), *operands, **attributes)
    with pytest.raises(nnopt.ModelError, match=rf"node 'y' \({kind}\): .*{cause}"):
        nnopt.evaluate(g.model(), g.feeds)
