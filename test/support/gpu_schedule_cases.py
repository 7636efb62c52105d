"""Small ONNX models that between them take every GPU schedule, with ragged and symbolic sizes.

The rules choose by the machine, so each case names its own. One with few processors gives small
models the tiles of large ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from ir_text import assert_close, on_machine
from onnx_graph import Graph, Tensors, i64

import nnopt
from nnopt.machine import GpuMachine

H100 = GpuMachine(132, 1024, 99 << 10, registers=255, warp_size=32, tensor_cores=True, dot="dp4a")
ONE_PROCESSOR = replace(H100, processors=1)
TF32 = replace(H100, tf32=True)
MODEST = GpuMachine(2, 64, 8192)
"""An OpenCL device with no warps, small blocks and little shared memory."""

PASSES = (
    "fold,canonicalize,recognize,layout{lanes=1},half-products,fuse{lanes=1},"
    "chain,schedule,apply-schedules"
)


@dataclass(frozen=True)
class Case:
    build: Callable[[Graph], list[Tensors] | None]
    """Fills in the graph, and may give inputs of other sizes."""
    machine: GpuMachine
    steps: tuple[str, ...]
    """Text that the schedules must hold, which shows that the case takes the rule it is for."""
    tolerance: float
    """As a share of each result."""

    def assert_close(self, actual, expected):
        """A tensor core rounds its factors, which shows most in the sums that cancel."""
        terms = np.std(expected, dtype=float) if self.tolerance > 1e-5 else None
        assert_close(actual, expected, self.tolerance, terms)

    def graph(self):
        """The model, and each set of inputs to run it on."""
        g = Graph(self.build.__name__)
        others = self.build(g) or []
        return g.model(), [g.feeds | change for change in ({}, *others)]

    def module(self):
        """The model in `nn`, marked with its machine."""
        return on_machine(nnopt.load(self.graph()[0]), self.machine)

    def scheduled(self):
        """The model in `loop`, scheduled for its machine."""
        module = self.module()
        nnopt.optimize(module, PASSES)
        return module


CASES: dict[str, Case] = {}


def case(*steps, machine=H100, tolerance=1e-5):
    def register(build):
        CASES[build.__name__] = Case(build, machine, steps, tolerance)
        return build

    return register


def _dense(g, rows, depth, columns, declared=None):
    x = g.input("x", g.normal(rows, depth), declared)
    product = g.op("Add", g.op("MatMul", x, g.normal(depth, columns)), g.normal(columns))
    g.output("y", "Relu", product)


def _conv(g, image, filters, **settings):
    """Between two pools, so that the convolution itself is channels last on both sides."""
    x = g.op("MaxPool", g.input("x", g.normal(*image)), kernel_shape=[1, 2])
    y = g.op("Conv", x, g.normal(*filters), g.normal(filters[0]), **settings)
    g.output("y", "MaxPool", g.op("Relu", y), kernel_shape=[1, 2])


# Products


@case("distribute(row, column, 8, 8)", "pipeline", machine=ONE_PROCESSOR)
def matmul_large_tile(g):
    _dense(g, 250, 68, 124)


@case("distribute", "pipeline")
def matmul_ragged(g):
    _dense(g, 37, 261, 35)


@case("distribute")
def matmul_one_step(g):
    _dense(g, 32, 8, 32)


@case("distribute", "pipeline", machine=MODEST)
def matmul_modest_device(g):
    _dense(g, 20, 36, 24)


@case("distribute", "pipeline")
def matmul_symbolic(g):
    a = g.input("a", g.normal(2, 9, 40), ["b", "m", "k"])
    g.output("y", "MatMul", a, g.input("b", g.normal(2, 40, 7), ["b", "k", "n"]))
    sizes = ((1, 70, 3, 66), (1, 3, 0, 2), (2, 0, 4, 5))
    return [{"a": g.normal(b, m, k), "b": g.normal(b, k, n)} for b, m, k, n in sizes]


@case("distribute")
def matmul_transposed(g):
    a, b = g.input("a", g.normal(40, 24)), g.input("b", g.normal(20, 40))
    g.output("y", "Gemm", a, b, transA=1, transB=1)


@case("partial", "distribute")
def matmul_split_k_symbolic(g):
    _dense(g, 5, 1100, 12, ["rows", 1100])
    return [{"x": g.normal(rows, 1100)} for rows in (0, 37)]


@case("versions", "share_sum", machine=replace(H100, processors=4))
def matmul_versions(g):
    _dense(g, 1, 300, 72, ["rows", 300])
    return [{"x": g.normal(rows, 300)} for rows in (0, 4, 5, 16, 17, 64, 65, 300)]


@case("partial", "distribute")
def matmul_split_k(g):
    _dense(g, 9, 1100, 12)


@case("distribute")
def matmul_float64(g):
    a = g.input("a", g.normal(18, 40).astype(np.float64))
    g.output("y", "MatMul", a, g.normal(40, 20).astype(np.float64))


@case("fragments", "pipeline", machine=TF32, tolerance=2e-3)
def matmul_tf32(g):
    _dense(g, 37, 136, 36)


@case("fragments(row, column, 2, 2)", machine=replace(TF32, processors=1), tolerance=2e-3)
def matmul_tf32_large_tile(g):
    a, b = g.input("a", g.normal(36, 128)), g.input("b", g.normal(125, 36))
    g.output("y", "Gemm", a, b, transA=1, transB=1)


def _halves(g, *shape):
    return g.normal(*shape).astype(np.float16)


@case("fragments", "pack", "pipeline", tolerance=1e-3)
def matmul_f16(g):
    g.output("y", "MatMul", g.input("x", _halves(g, 37, 264)), _halves(g, 264, 28))


@case("fragments(row, column, 2, 2)", machine=ONE_PROCESSOR, tolerance=1e-3)
def matmul_f16_large_tile(g):
    g.output("y", "MatMul", g.input("a", _halves(g, 125, 67)), g.input("b", _halves(g, 67, 128)))


@case("distribute", tolerance=1e-3)
def matmul_f32_by_f16(g):
    x = g.input("x", _halves(g, 37, 72) * 200)
    product = g.op("MatMul", g.op("Mul", x, x), _halves(g, 72, 28))
    g.output("y", "Mul", g.op("Abs", product), np.float16(1e-3))


@case("fragments", tolerance=1e-3)
def conv_f16(g):
    x = g.input("x", _halves(g, 1, 8, 5, 5))
    g.output("y", "Conv", x, _halves(g, 16, 8, 3, 3), _halves(g, 16), pads=[1, 1, 1, 1])


@case("dot", "pipeline", tolerance=0)
def matmul_int8(g):
    x = g.input("x", g.integers(0, 255, np.uint8, 19, 268))
    g.output("y", "MatMulInteger", x, g.integers(-63, 63, np.int8, 268, 22))


@case("dot", tolerance=0)
def conv_int8(g):
    x, w = (
        g.input("x", g.integers(0, 255, np.uint8, 1, 6, 5, 5)),
        g.integers(0, 255, np.uint8, 8, 6, 3, 3),
    )
    g.output("y", "ConvInteger", x, w, np.uint8(3), pads=[1, 1, 1, 1])


@case("dot", "pipeline", machine=ONE_PROCESSOR, tolerance=0)
def conv_int8_bytes_one_by_one(g):
    x = g.input("x", g.integers(0, 255, np.uint8, 1, 3, 16, 24))
    g.output("y", "ConvInteger", x, g.integers(0, 255, np.uint8, 16, 3, 9, 11))


@case("pack", "spread", "lead")
def matrix_times_vector(g):
    _dense(g, 1, 200, 21)


@case("pack", "distribute", "pipeline")
def conv_padded(g):
    _conv(g, (1, 32, 5, 5), (20, 32, 3, 3), pads=[1, 1, 1, 1])


@case("distribute")
def conv_strided_three_channels(g):
    _conv(g, (2, 3, 9, 12), (8, 3, 5, 5), pads=[2, 1, 2, 1], strides=[2, 2])


@case("group, member", "distribute")
def conv_grouped(g):
    _conv(g, (1, 8, 6, 6), (16, 4, 3, 3), pads=[1, 1, 1, 1], group=2)


@case("partial", "distribute")
def conv_split_k(g):
    _conv(g, (1, 128, 3, 4), (8, 128, 3, 3), pads=[1, 1, 1, 1])


@case("distribute")
def conv_symbolic(g):
    x = g.input("x", g.normal(1, 4, 5, 6), ["n", 4, "h", "w"])
    g.output("y", "Conv", x, g.normal(8, 4, 3, 3), pads=[1, 1, 1, 1])
    return [{"x": g.normal(2, 4, 9, 1)}, {"x": g.normal(0, 4, 3, 3)}]


# Windows and elementwise ops


@case("pack", "unroll(row)", "vectorize", machine=ONE_PROCESSOR)
def depthwise(g):
    _conv(g, (1, 32, 9, 9), (32, 1, 3, 3), pads=[1, 1, 1, 1], group=32)


@case("pack", "thread")
def depthwise_odd(g):
    _conv(g, (1, 5, 8, 8), (5, 1, 5, 5), pads=[2, 2, 2, 2], strides=[2, 2], group=5)


@case("vectorize")
def elementwise_vectors(g):
    g.output("y", "Tanh", g.op("Add", g.input("x", g.normal(3, 11, 20)), g.normal(20)))


@case("thread")
def joined_symbolic(g):
    x = g.input("x", g.normal(50, 19), ["rows", 19])
    pieces = g.ops("a b c", "Split", x, i64([8, 1, 10]), axis=1)
    g.outputs += pieces[:2]
    g.output("y", "Concat", *pieces[::-1], axis=1)
    return [{"x": g.normal(rows, 19)} for rows in (0, 1)]


@case("thread")
def elementwise_symbolic(g):
    x = g.input("x", g.normal(3, 50), ["m", "n"])
    g.output("y", "Mul", x, g.input("scale", g.normal(3, 1), ["m", 1]))
    return [{"x": g.normal(3, 0)}, {"x": g.normal(1, 1), "scale": g.normal(1, 1)}]


@case("vectorize")
def gather_rows(g):
    g.output("y", "Gather", g.normal(10, 12), g.input("ids", i64([3, -1, 0]), ["n"]))
    return [{"ids": i64([])}]


@case("cache", "in_shared")
def transpose(g):
    g.output("y", "Neg", g.op("Transpose", g.input("x", g.normal(2, 37, 40)), perm=[0, 2, 1]))


@case("cache", machine=MODEST)
def transpose_symbolic(g):
    g.output("y", "Transpose", g.input("x", g.normal(33, 5), ["m", "n"]))
    return [{"x": g.normal(1, 70)}, {"x": g.normal(0, 3)}]


# Reductions


@case("team", "in_registers")
def softmax_teams(g):
    g.output("y", "Softmax", g.input("x", 4 * g.normal(7, 50)))


@case("enclose", "spread", "in_registers")
def softmax_one_row(g):
    g.output("y", "Softmax", g.input("x", 4 * g.normal(1, 1000)))


@case("recompute", "spread")
def softmax_of_a_lookup(g):
    places = g.input("at", g.integers(-9, 8, np.int64, 5, 70), [5, "length"])
    g.output("y", "Softmax", g.op("Gather", g.input("table", g.normal(9)), places))


@case("recompute", "team")
def softmax_symbolic(g):
    g.output("y", "Softmax", g.input("x", 4 * g.normal(2, 3, 70), ["b", "m", "n"]))
    return [{"x": g.normal(1, 1, 1)}, {"x": g.normal(0, 2, 5)}]


def _layer_norm(g, rows, length):
    total = g.op("Add", g.input("x", g.normal(rows, length)), g.input("z", g.normal(rows, length)))
    g.output("y", "LayerNormalization", total, g.normal(length), g.normal(length))


@case("team", "in_registers", machine=ONE_PROCESSOR)
def layer_norm_warps(g):
    _layer_norm(g, 6, 384)


@case("spread", "in_registers")
def layer_norm_blocks(g):
    _layer_norm(g, 3, 600)


@case("team", machine=MODEST)
def layer_norm_modest_device(g):
    _layer_norm(g, 5, 90)


@case("team", "lead")
def row_maximum(g):
    g.output("y", "ReduceMax", g.input("x", g.normal(13, 49)), axes=[1])


@case("partial", "spread")
def long_sum(g):
    g.output("y", "ReduceMean", g.input("x", g.normal(3, 11003) + 1))


@case("partial", "spread")
def long_maximum_symbolic(g):
    g.output("y", "ReduceMax", g.input("x", g.normal(9, 600), ["m", 600]))
    return [{"x": g.normal(1, 600)}]


@case("partial", "thread")
def column_sums(g):
    g.output("y", "ReduceSum", g.input("x", g.normal(300, 40)), i64([0]))


# Attention


def _attention(g, heads, queries, keys, depth, width, names=(None, None), zeroes_nan=False):
    """With a mask of minus infinity, which hides whole tiles of keys from the last head."""
    m, n = names[0] or queries, names[1] or keys
    q = g.input("q", g.normal(heads, queries, depth), [heads, m, depth])
    k = g.input("k", g.normal(heads, keys, depth), [heads, n, depth])
    v = g.input("v", g.normal(heads, keys, width), [heads, n, width])
    mask = np.zeros((heads, 1, keys), np.float32)
    mask[-1, :, : keys - 3] = -np.inf
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 2, 1])), np.float32(0.5))
    weights = g.op("Softmax", g.op("Add", scores, g.input("mask", mask, [heads, 1, n])))
    if zeroes_nan:
        mask[0] = -np.inf
        weights = g.op("Where", g.op("IsNaN", weights), np.float32(0), weights)
    g.output("y", "Transpose", g.op("MatMul", weights, v), perm=[1, 0, 2])


@case("stage(keys", "team")
def attention(g):
    _attention(g, 2, 16, 64, 16, 16)


@case("stage(keys", "4, 4)", machine=ONE_PROCESSOR)
def attention_ragged(g):
    _attention(g, 2, 70, 41, 10, 21)


@case("stage(keys")
def attention_as_in_pytorch(g):
    _attention(g, 3, 9, 70, 8, 8, zeroes_nan=True)


@case("stage(keys", machine=MODEST)
def attention_symbolic(g):
    _attention(g, 2, 9, 40, 8, 8, names=("m", "n"))
    shapes = {"q": (2, 1, 8), "k": (2, 1, 8), "v": (2, 1, 8), "mask": (2, 1, 1)}
    return [{name: g.normal(*shape) for name, shape in shapes.items()}]


# The fallback


@case("hoist")
def scatter(g):
    x, at = g.input("x", g.normal(6, 5)), g.input("at", i64([[4], [1], [4]]))
    g.output("y", "ScatterND", x, at, g.input("updates", g.normal(3, 5)), reduction="add")


@case("hoist")
def running_sum(g):
    g.output("y", "CumSum", g.input("x", g.normal(3, 6, 4), ["a", "b", "c"]), i64(1))
    return [{"x": g.normal(2, 1, 70)}, {"x": g.normal(2, 0, 3)}]


@case("expand")
def softmax_down_columns(g):
    g.output("y", "Softmax", g.input("x", g.normal(3, 4100), ["m", 4100]), axis=0)
