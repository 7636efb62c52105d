"""GGUF files beside llama.cpp: reading a prompt, decoding, perplexity, tokens and memory.

It needs `llama-cpp-python`, compiled for this machine. That gets the better of its two attention
settings for each measure. The text is Python's own language reference.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import nnopt
from bench.arguments import add_timing_options
from bench.footprint import status_bytes
from bench.report import markdown_table

CONTEXT, STEPS, SCORED = 4096, 16, 1024
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "naming", "import", "types"))
VARIED = "naïve café, 東京 👩‍👩‍👧🎉\n\n  def f(x):\n\treturn x**2 + 1234567  # It's\r\n"


class LlamaCpp:
    """Offers what the benchmark uses of `nnopt.LanguageModel`."""

    def __init__(self, path: Path, threads: int, flash_attn: bool) -> None:
        import llama_cpp

        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attn}
        self._model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, verbose=False, **settings)
        self._logits = partial(llama_cpp.llama_get_logits_ith, self._model.ctx, -1)
        self.reset = self._model.reset

    def eval(self, tokens: list[int]) -> Any:
        self._model.eval(tokens)
        return np.ctypeslib.as_array(self._logits(), (self._model.n_vocab(),))

    def tokenize(self, text: str) -> list[int]:
        return list(self._model.tokenize(text.encode(), special=True))


OPENERS: dict[str, Callable[[Path, int], Any]] = {
    "nnopt": partial(nnopt.LanguageModel, context=CONTEXT),
    "llama.cpp": partial(LlamaCpp, flash_attn=False),
    "flash": partial(LlamaCpp, flash_attn=True),
}


def _read(model: Any, tokens: list[int]) -> None:
    model.reset()
    model.eval(tokens)


def _decode(model: Any, tokens: list[int]) -> None:
    for token in tokens:
        model.eval([token])


def _perplexity(model: Any, tokens: list[int]) -> float:
    """Scores one token at a time, after a prompt that was read at once."""
    model.reset()
    logits, losses = model.eval(tokens[:64]), []
    for token in tokens[64:]:
        losses.append(np.logaddexp.reduce(logits.astype(float)) - logits[token])
        logits = model.eval([token])
    return float(np.exp(np.mean(losses)))


def _resident_mebibytes(name: str, path: Path, threads: int) -> float:
    command = [sys.executable, "-m", "bench.language_models", str(path), "--memory-of", name]
    return int(subprocess.check_output([*command, "--threads", str(threads)])) / 2**20


def compare(path: Path, threads: int, rounds: int) -> list[dict[str, str]]:
    from nnopt.reports.timing import paired_rounds, speed_ratio

    models = {name: opener(path, threads) for name, opener in OPENERS.items()}
    ours, theirs, _ = models.values()
    tokens, rows = theirs.tokenize(TEXT), []

    def add(measure: str, a: float, b: float, ratio: float | None = None) -> None:
        figures = {"nnopt": f"{a:.4g}", "llama.cpp": f"{b:.4g}", "Ratio": f"{ratio or a / b:.3g}"}
        rows.append({"File": path.name, "Measure": measure, **figures})

    def add_speed(measure: str, run: Callable[[Any, list[int]], None], part: list[int]) -> None:
        runs = {name: partial(run, model, part) for name, model in models.items()}
        own, *others = paired_rounds(runs, rounds).values()
        best = min(others, key=np.median)
        add(
            measure, len(part) / np.median(own), len(part) / np.median(best), speed_ratio(own, best)
        )

    for length in (512, 2048):
        add_speed(f"Prompt of {length}, tokens/s", _read, tokens[:length])
    add_speed("Decoding after 2048, tokens/s", _decode, tokens[2048:][:STEPS])
    for model in models.values():
        _read(model, tokens[:16])
    add_speed("Decoding after 16, tokens/s", _decode, tokens[16:][:STEPS])
    add("Perplexity", *(_perplexity(model, tokens[:SCORED]) for model in (ours, theirs)))
    own, *others = (_resident_mebibytes(name, path, threads) for name in OPENERS)
    add("Resident memory, MiB", own, min(others))
    if any(ours.tokenize(text) != theirs.tokenize(text) for text in (TEXT, VARIED)):
        raise SystemExit(f"error: the token ids for {path} differ from llama.cpp's")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.language_models", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.gguf")
    parser.add_argument("--memory-of", choices=OPENERS, help=argparse.SUPPRESS)
    add_timing_options(parser, threads=[2], rounds=5)
    args = parser.parse_args()
    if args.memory_of:
        model = OPENERS[args.memory_of](args.files[0], args.threads[0])
        tokens = model.tokenize(TEXT)
        _read(model, tokens[:512])
        _decode(model, tokens[512:][:STEPS])
        print(status_bytes("VmRSS"))
        return
    for threads in args.threads:
        rows = [row for path in args.files for row in compare(path, threads, args.rounds)]
        print(f"{markdown_table(rows)}\n\nOn {threads} threads. The token ids are equal.\n")


if __name__ == "__main__":
    main()
