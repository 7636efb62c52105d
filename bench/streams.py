"""ONNX decoders with `state="auto"`, beside onnxruntime, whose cache is fed back by hand.

It takes decoder-only exports, and the merged decoders of models such as Whisper and T5.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nnopt
from bench.arguments import add_timing_options
from bench.models import Arrays
from bench.report import markdown_table

STEPS, ENCODED, HEAD_SIZE = 8, 64, 64
LONGEST_ANSWER = 256
SOUND_FRAMES = 1500
"""An encoder's output with no mask is Whisper's, which always has this length."""


class CarriedByHand:
    """Offers a stream's `run` and `reset` on a session of onnxruntime."""

    def __init__(self, path: Path, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        from nnopt.support.real_onnxruntime import real_session

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session = real_session(path, options)
        self._names = [x.name for x in self._session.get_outputs()]
        self.caches = [x for x in self._session.get_inputs() if x.name.startswith("past")]
        self.reset()

    def reset(self) -> None:
        shapes = {x.name: (1, x.shape[1], 0, HEAD_SIZE) for x in self.caches}
        self._state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def run(self, inputs: Arrays) -> Arrays:
        outputs = dict(zip(self._names, self._session.run(None, inputs | self._state), strict=True))
        for name in self._state:
            if len(new := outputs.pop(name.replace("past_key_values", "present"))):
                self._state[name] = new  # An empty batch stands for an unchanged encoder cache.
        return outputs


class Text:
    """Feeds seeded tokens to a stream, with whatever else its model takes."""

    def __init__(self, stream: Any, shapes: dict[str, Any]) -> None:
        self._stream, self._names, self._held = stream, list(shapes), 0
        length = ENCODED if "encoder_attention_mask" in shapes else SOUND_FRAMES
        width = shapes.get("encoder_hidden_states", [0])[-1]
        states = np.random.default_rng(0).standard_normal((1, length, width), np.float32)
        self._encoder = {"encoder_hidden_states": states}
        self._encoder["encoder_attention_mask"] = np.ones((1, length), np.int64)

    def start(self, count: int) -> Any:
        self._stream.reset()
        self._held, self._prompt = 0, count
        return self.read(count)

    def read(self, count: int) -> Any:
        positions = np.arange(self._held, self._held + count)[None]
        known = self._encoder | {
            "input_ids": 100 + 37 * positions % 5000,
            "position_ids": positions,
        }
        known["attention_mask"] = np.ones((1, self._held + count), np.int64)
        known["use_cache_branch"] = np.array([self._held > 0])
        self._held += count
        return self._stream.run({name: known[name] for name in self._names})["logits"]

    def decode(self) -> None:
        if self._held > self._prompt + LONGEST_ANSWER:  # The median hides this rare restart.
            self.start(self._prompt)
        for _ in range(STEPS):
            self.read(1)


def compare(path: Path, threads: int, rounds: int) -> list[dict[str, str]]:
    from nnopt.reports.timing import paired_rounds, speed_ratio
    from nnopt.verification.onnxruntime_peer import relative_error

    theirs = CarriedByHand(path, threads)
    dims = {x.shape[3]: HEAD_SIZE for x in theirs.caches if isinstance(x.shape[3], str)}
    model = nnopt.compile(path, threads=threads, state="auto", dims=dims)
    shapes = {spec.name: spec.shape for spec in model.inputs}
    texts, rows = [Text(stream, shapes) for stream in (model.stream(), theirs)], []

    def add(measure: str, tokens: int, run: Callable[[Text], object]) -> None:
        times = paired_rounds({x: lambda x=x: run(x) for x in texts}, rounds).values()
        ours, peers = (f"{tokens / np.median(seconds):.4g}" for seconds in times)
        figures = {"nnopt": ours, "onnxruntime": peers, "Speed": f"{speed_ratio(*times):.2f}"}
        rows.append({"File": "/".join(path.parts[-2:]), "Tokens a second": measure, **figures})

    for length in (4,) if "encoder_hidden_states" in shapes else (16, 2048):
        if length > STEPS:
            add(f"Prompt of {length}", length, lambda text, count=length: text.start(count))
        for text in texts:
            text.start(length)
        error = relative_error(*(text.read(1) for text in texts))
        add(f"Decoding after {length} (error {error:.0e})", STEPS, Text.decode)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.streams", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.onnx")
    add_timing_options(parser, threads=[2], rounds=5)
    args = parser.parse_args()
    for threads in args.threads:
        rows = [row for path in args.files for row in compare(path, threads, args.rounds)]
        print(f"{markdown_table(rows)}\n\nOn {threads} threads.\n")


if __name__ == "__main__":
    main()
