"""Norms, softmax and reductions."""

from typing import Any

from bench.layers.cases import add, single
from bench.layers.graph import Dims, Graph, image, tokens


def norm(g: Graph, op: str, dims: Dims, axis: int, terms: int = 2, **attributes: Any) -> str:
    return g.node(
        op, g.input(*dims), *[g.weight(int(dims[axis])) for _ in range(terms)], **attributes
    )


add("instance_norm", norm, "InstanceNormalization", image(64, 128), 1)
add("group_norm", norm, "GroupNormalization", image(320, 64), 1, num_groups=32)
add("layer_norm", norm, "LayerNormalization", tokens(512, 768), -1)
add("layer_norm_narrow", norm, "LayerNormalization", tokens(16384, 32), -1)
add("rms_norm", norm, "RMSNormalization", tokens(256, 2048), -1, terms=1, opset=23)
add("lrn", single, "LRN", image(96, 55), size=5)
add("softmax_last", single, "Softmax", ["batch=12", "length=256", "length=256"])
add("softmax_narrow", single, "Softmax", tokens(65536, 4))
add("softmax_channels", single, "Softmax", image(21, 128), axis=1)
add("softmax_first", single, "Softmax", ["length=1024", 512], axis=0)
add("log_softmax", single, "LogSoftmax", ["batch=16", 32000])

CUBE: Dims = ["batch=64", "height=128", "width=256"]
for axis in range(3):
    add(f"reduce_sum_axis{axis}", single, "ReduceSum", CUBE, [axis])
    add(f"reduce_max_axis{axis}", single, "ReduceMax", CUBE, [axis])
add("reduce_mean_outer", single, "ReduceMean", CUBE, [0, 2])
add("reduce_sum_all", single, "ReduceSum", CUBE, tolerance=1e-3)
add("reduce_l2_narrow", single, "ReduceL2", ["points=262144", 3], [1])
add("reduce_log_sum_exp", single, "ReduceLogSumExp", ["batch=256", 1000], [1])
