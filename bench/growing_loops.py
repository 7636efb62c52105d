"""Loops that append, each compiled once, beside onnxruntime at small and large counts."""

import argparse
import statistics
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import nnopt
from nnopt.reports.timing import paired_rounds
from nnopt.support.real_onnxruntime import real_session
from nnopt.verification.onnxruntime_peer import relative_error

COUNTS = (10, 1000)
ROUNDS = 3

# Each step appends a row to a sequence.
LIST = """
list (int64 n, float[1, 512] x) => (float[?, ?] y) <bool go = {1}> {
  empty = SequenceEmpty()
  last, items = Loop(n, go, x, empty) <body = step (
      int64 i, bool on, float[1, 512] h, seq(float[1, 512]) old
  ) => (bool again, float[1, 512] next, seq(float[1, 512]) new) {
    again = Identity(on)
    next = Tanh(h)
    new = SequenceInsert(old, next)
  }>
  y = ConcatFromSequence<axis = 0>(items)
}
"""

# Each step reads the last row of a tensor, and concatenates another.
TENSOR = """
tensor (int64 n, float[1, 512] x) => (float[?, ?] y) <bool go = {1}, int64[1] end = {-1}> {
  y = Loop(n, go, x) <body = step (
      int64 i, bool on, float[?, 512] old
  ) => (bool again, float[?, 512] new) {
    again = Identity(on)
    last = Gather(old, end)
    next = Tanh(last)
    new = Concat<axis = 0>(old, next)
  }>
}
"""

# Each step extends the keys and values of 8 heads, and attends to them.
ATTENTION = """
attention (int64 n, float[1, 512] x) => (float[?, ?] y)
<bool go = {1}, int64[4] heads = {1, 8, 1, 64}, int64[2] flat = {1, 512}> {
  first = Reshape(x, heads)
  y, keys, values = Loop(n, go, x, first, first) <body = step (
      int64 i, bool on, float[1, 512] h, float[1, 8, ?, 64] old_k, float[1, 8, ?, 64] old_v
  ) => (bool again, float[1, 512] next, float[1, 8, ?, 64] new_k, float[1, 8, ?, 64] new_v) {
    again = Identity(on)
    hq = MatMul(h, wq)
    hk = MatMul(h, wk)
    hv = MatMul(h, wv)
    q = Reshape(hq, heads)
    k = Reshape(hk, heads)
    v = Reshape(hv, heads)
    new_k = Concat<axis = 2>(old_k, k)
    new_v = Concat<axis = 2>(old_v, v)
    columns = Transpose<perm = [0, 1, 3, 2]>(new_k)
    scores = MatMul(q, columns)
    shares = Softmax(scores)
    mixed = MatMul(shares, new_v)
    row = Reshape(mixed, flat)
    next = Add(row, x)
  }>
}
"""


def model_of(text: str, rng: np.random.Generator) -> onnx.ModelProto:
    model = parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)
    for name in (name for name in ("wq", "wk", "wv") if name in text):
        weights = rng.standard_normal((512, 512), np.float32) / 64
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def main() -> None:
    arguments = argparse.ArgumentParser(prog="python -m bench.growing_loops", description=__doc__)
    arguments.add_argument("--threads", type=int, default=2)
    threads, rng = arguments.parse_args().threads, np.random.default_rng(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    print("model       steps  nnopt ms  onnxruntime ms  error")
    for model in (model_of(text, rng) for text in (LIST, TENSOR, ATTENTION)):
        ours = nnopt.compile(model, threads=threads)
        theirs = real_session(model.SerializeToString(), options)
        for count in COUNTS:
            inputs = {"n": np.array(count), "x": rng.standard_normal((1, 512), np.float32)}
            runs = {"ours": partial(ours.run, inputs), "theirs": partial(theirs.run, None, inputs)}
            error = relative_error(ours.run(inputs)["y"], theirs.run(None, inputs)[0])
            a, b = (1e3 * statistics.median(x) for x in paired_rounds(runs, ROUNDS).values())
            print(f"{model.graph.name:10} {count:6} {a:9.3f} {b:15.3f}  {error:.0e}")


if __name__ == "__main__":
    main()
