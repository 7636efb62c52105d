"""minilm, compiled once with open shapes, beside onnxruntime at several sentence lengths."""

import argparse
from functools import partial

import numpy as np
import onnxruntime

import nnopt
from bench.models import MODELS
from nnopt.reports.timing import paired_rounds, speed_ratio
from nnopt.support.real_onnxruntime import real_session
from nnopt.verification.onnxruntime_peer import relative_error

LENGTHS = (7, 11, 19, 33, 64, 101, 160)
ROUNDS = 9


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.lengths", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads, model = parser.parse_args().threads, MODELS["minilm"]
    ours = nnopt.compile(model.path(), threads=threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    theirs = real_session(model.path(), options)
    print("length  speed  error")
    for length in LENGTHS:
        inputs = model.draw_inputs(
            dict.fromkeys(model.shapes, (1, length)), np.random.default_rng(0)
        )
        runs = {"ours": partial(ours.run, inputs), "theirs": partial(theirs.run, None, inputs)}
        error = max(map(relative_error, ours.run(inputs).values(), theirs.run(None, inputs)))
        print(f"{length:6} {speed_ratio(*paired_rounds(runs, ROUNDS).values()):6.2f}  {error:.0e}")


if __name__ == "__main__":
    main()
