"""Layers and attention in int16, on the data that scaling by a norm is bad at.

A layer's result is held to the error of TF32 on its own row. NaN and infinity must stand where the
definition puts them, and each row must give the same bits in any batch.
"""

import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from builds import random_build
from differential import SECONDS_PER_BUILD, GraphTrial
from hard_images import OVERFLOW, UNDERFLOW, random_image, random_weights
from onnx import TensorProto, helper, numpy_helper
from onnx_graphs.graph import IR_VERSION, OnnxCase
from onnx_graphs.reference import OPSET, run_node
from rounding import Exact
from sandbox import Failure

RUNS = 3

TOLERANCE = 2.5e-4
"""This is relative to the root of a row's squared products, and of their number."""


@dataclass(frozen=True)
class ScaledTrial(GraphTrial):
    node: object
    """This is the layer, or None for attention."""
    weights: np.ndarray

    @staticmethod
    def random(choose, max_steps, every_level, gpu=None):
        rng = np.random.default_rng(choose.seed())
        make = choose.one_of((_dense, _convolution, _convolution, _attention))
        case, node, weights = make(choose, rng)
        build = random_build(choose, choose.one_of(("O1", "O2", "O3", "O3")), gpu)
        place = build.passes.index("layout") + 1 if "layout" in build.passes else 0
        crossed = choose.one_of(("true", "false"))
        step = f"int16-products{{everywhere=true crossed={crossed}}}"
        passes = (*build.passes[:place], "layout{lanes=1}", step, *build.passes[place:])
        return ScaledTrial(case, (replace(build, kind="passes", passes=passes),), node, weights)

    def attempt(self, sandbox):
        return sandbox.call(2 * SECONDS_PER_BUILD, self._check)

    def _check(self):
        (build,) = self.builds
        with (
            tempfile.NamedTemporaryFile(suffix=".onnx") as file,
            build.guards.installed() as guards,
        ):
            Path(file.name).write_bytes(self.case.file)
            model = build.compile(file.name)
            for number, feeds in enumerate(self.case.runs):
                got = guards.run(model, feeds)["y"].copy()
                turned = guards.run(model, {name: x[::-1].copy() for name, x in feeds.items()})
                complaint = self._complaint(feeds, got)
                if not np.array_equal(got, turned["y"][::-1], equal_nan=True):
                    complaint = "a result depends on its place in the batch"
                if complaint:
                    return Failure("mismatch", f"{build}\nin run {number}, {complaint}")
        uses_int16 = any("int16" in kernel.name for kernel in model.kernels)
        return Counter({"runs": RUNS, "models with int16 kernels": int(uses_int16)})

    @np.errstate(all="ignore")
    def _complaint(self, feeds, got):
        inputs = [x.astype(np.float64) for x in feeds.values()]
        want, tolerance, is_free = (
            self._layer(*inputs) if self.node else _attended(*inputs, self.weights)
        )
        right = (got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= tolerance)
        if not (wrong := ~right & ~is_free(got)).any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"{wrong.sum()} elements are wrong; at {list(at)} it is {got[at]}, not {want[at]}"

    def _layer(self, x):
        def apply(x, w):
            return run_node(self.node, {"x": x, "w": w}, Exact())[0]

        w, is_dense = self.weights.astype(np.float64), self.node.op_type == "MatMul"
        column, channel, depth = (1, -1, len(w)) if is_dense else (0, 1, w.shape[1])
        within = tuple(axis for axis in range(w.ndim) if axis != column)
        norms = np.sqrt((w**2).sum(within, keepdims=True))
        shares = np.nan_to_num((w / norms) ** 2).mean(column, keepdims=True)
        shares = shares.mean(tuple(range(2, w.ndim)), keepdims=True)
        finite = np.where(np.isfinite(x), x, 0)
        tolerance = TOLERANCE * np.sqrt(
            depth * apply(finite**2, shares * norms**2 * np.ones_like(w))
        )
        terms = apply(abs(finite), abs(w))
        # A row with several infinities gives NaN, also where all their products have one sign.
        has_several = np.isinf(x).sum(channel, keepdims=True) > 1
        sees_several = apply(np.broadcast_to(has_several, x.shape) * 1.0, np.ones_like(w)) > 0
        want = apply(x, w)
        return (
            want,
            tolerance + UNDERFLOW,
            lambda y: (terms > OVERFLOW) | (sees_several & np.isnan(y)),
        )


def _attended(q, k, v, mask):
    scores = q @ k.swapaxes(-1, -2) + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    shares = powers / powers.sum(-1, keepdims=True)
    # Each channel is held to its own size among the keys that are seen.
    peaks = np.where(mask[:, None] == 0, abs(v), 0).max(-2, keepdims=True)
    return shares @ v, 4e-3 * peaks, lambda y: np.False_


def _dense(choose, rng):
    depth = choose.integer(*choose.one_of(((1, 9), (1, 200), (3000, 7000))))
    depth = -(-depth // 64) * 64 if choose.one_in(2) else depth
    weights = random_weights(choose, rng, (choose.integer(1, 80), depth)).T.copy()
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    declared, shapes = _shapes(choose, lambda: [choose.integer(1, 3), choose.integer(1, 30)])
    runs = [{"x": random_image(rng, (n, depth, m)).swapaxes(1, 2).copy()} for n, m in shapes]
    return _case([node], {"x": [*declared, depth]}, {"w": weights}, runs), node, weights


def _convolution(choose, rng):
    rank, channels = choose.one_of((1, 2, 2, 3)), choose.integer(1, 70)
    window, strides, dilations = ([choose.integer(1, n) for _ in range(rank)] for n in (3, 2, 2))
    pads = [choose.integer(0, 2) for _ in range(2 * rank)]
    if choose.one_in(4):
        channels, window, strides, pads = 64, [1] * rank, [1] * rank, [0] * 2 * rank
    weights = random_weights(choose, rng, (choose.integer(1, 80), channels, *window))
    settings = {"pads": pads, "strides": strides, "dilations": dilations, "group": 1}
    node = helper.make_node("Conv", ["x", "w"], ["y"], **settings)

    def shape():
        return [choose.integer(1, 3), *(choose.integer(5, 24 // rank) for _ in range(rank))]

    (batch, *space), shapes = _shapes(choose, shape)
    runs = [{"x": random_image(rng, (n, channels, *sizes))} for n, *sizes in shapes]
    return _case([node], {"x": [batch, channels, *space]}, {"w": weights}, runs), node, weights


def _attention(choose, rng):
    queries, keys, depth, width = (choose.integer(1, n) for n in (200, 200, 40, 40))
    declared, shapes = _shapes(choose, lambda: [choose.integer(1, 3), choose.integer(1, 4)])
    ends = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    runs, seen = [], choose.integer(1, keys)
    for batch in shapes:
        feeds = {
            name: rng.standard_normal((*batch, *end), np.float32) for name, end in ends.items()
        }
        feeds["q"] /= np.float32(depth**0.5)
        feeds[choose.one_of("kv")][..., seen:, :] *= np.float32(1e25)
        of_keys, of_values = (np.float32(10 ** rng.uniform(-4, 4, n)) for n in (depth, width))
        feeds["q"] /= of_keys
        feeds["k"] *= of_keys
        feeds["v"] *= of_values
        runs.append(feeds)
    nodes = [
        helper.make_node("Transpose", ["k"], ["turned"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "turned"], ["scores"]),
        helper.make_node("Add", ["scores", "mask"], ["masked"]),
        helper.make_node("Softmax", ["masked"], ["shares"], axis=-1),
        helper.make_node("MatMul", ["shares", "v"], ["y"]),
    ]
    mask = np.where(np.arange(keys) < seen, 0, -np.inf).astype(np.float32)
    inputs = {name: [*declared, *end] for name, end in ends.items()}
    return _case(nodes, inputs, {"mask": mask}, runs), None, mask


def _shapes(choose, draw):
    """Returns the declared sizes, of which some are dynamic, and those of each run."""
    fixed = [None if choose.one_in(3) else size for size in draw()]
    shapes = [[a or b for a, b in zip(fixed, draw(), strict=True)] for _ in range(RUNS)]
    return [size or f"n{axis}" for axis, size in enumerate(fixed)], shapes


def _case(nodes, inputs, constants, runs):
    rank = len(next(iter(inputs.values())))
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x, shape in inputs.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * rank)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return OnnxCase(model.SerializeToString(), runs)
