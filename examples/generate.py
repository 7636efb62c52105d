"""Greedy text generation with distilgpt2 and a key-value cache, from one compilation.

    python examples/generate.py "$(python -m bench.models distilgpt2-cache)" "The compiler"

The number of new tokens and the length of the cache are symbolic, so the same code runs the
prompt and then each single token. The tokenizer comes from the `tokenizers` package.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import nnopt


def generate(session: Any, prompt: Sequence[int], count: int) -> Iterator[int]:
    """`session` is an `InferenceSession`, nnopt's or onnxruntime's."""
    _, *cache_inputs = session.get_inputs()
    cache = [
        np.zeros([size if isinstance(size, int) else 0 for size in entry.shape], np.float32)
        for entry in cache_inputs
    ]
    tokens = list(prompt)
    for _ in range(count):
        past = {entry.name: array for entry, array in zip(cache_inputs, cache, strict=True)}
        logits, *cache = session.run(None, {"input_ids": np.array([tokens]), **past})
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continue a text with distilgpt2.")
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2")
    session = nnopt.InferenceSession(arguments.model)
    started = time.perf_counter()
    tokens = list(generate(session, tokenizer.encode(arguments.prompt).ids, arguments.tokens))
    seconds = time.perf_counter() - started
    print(arguments.prompt + tokenizer.decode(tokens))
    print(f"{len(tokens) / seconds:.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
