"""Layers that only move data."""

from bench.layers.cases import add, single
from bench.layers.graph import Dims, Graph, image, tokens

add("pad_reflect", single, "Pad", image(32, 128), [0, 0, 3, 3] * 2, mode="reflect")
add("pad_edge", single, "Pad", image(32, 128), [0, 0, 1, 1] * 2, mode="edge")
add("pad_constant", single, "Pad", image(32, 128), [0, 0, 1, 1] * 2)
add("split_3", single, "Split", tokens(512, 2304), axis=2, num_outputs=3, results=3)
add("slice_strided", single, "Slice", image(3, 640), [0, 1], [640, 640], [2, 3], [2, 2])
add("slice_reversed", single, "Slice", tokens(512, 768), [-1], [-9999], [2], [-1])
add("transpose_2d", single, "Transpose", ["height=1024", "width=1024"], perm=[1, 0])
add("transpose_heads", single, "Transpose", ["batch=1", "length=512", 12, 64], perm=[0, 2, 1, 3])
add("transpose_to_nhwc", single, "Transpose", image(64, 112), perm=[0, 2, 3, 1])
add(
    "transpose_rgb",
    single,
    "Transpose",
    ["batch=1", "height=640", "width=640", 3],
    perm=[0, 3, 1, 2],
)
add("pixel_shuffle", single, "DepthToSpace", image(48, 128), blocksize=4, mode="CRD")
add("space_to_depth", single, "SpaceToDepth", image(16, 256), blocksize=2)
add("tile", single, "Tile", tokens(128, 256), [1, 4, 4])


def concat(g: Graph, dims: Dims, count: int, axis: int) -> str:
    return g.Concat(*[g.input(*dims) for _ in range(count)], axis=axis)


add("concat_channels", concat, image(64, 56), 4, 1)
add("concat_last_narrow", concat, tokens(65536, 2), 3, 2)
add("concat_32_inputs", concat, ["batch=256", 64], 32, 1)
