"""TensorFlow as a peer to measure against."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from nnopt.errors import UsageError
from nnopt.runtime.inputs import Array
from nnopt.sources.sniff import Format, format_of


def prepare_tensorflow(path: str, threads: int) -> None:
    """Call this before reading the model: TensorFlow sizes its pool once, at its first use."""
    if format_of(path) in (Format.ONNX, Format.MLIR):
        raise UsageError("--against tensorflow needs a TensorFlow or Keras model")
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)


def tensorflow_runner(
    path: str,
    signature: str | None,
    threads: int,
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
) -> Callable[[], list[Array]]:
    """Returns a function that runs the frozen graph that nnopt compiled, without XLA."""
    from nnopt.importers.tensorflow.sources import freeze
    from nnopt.importers.tensorflow.sources.session import session_runner

    return session_runner(freeze(path, signature, outputs), threads, inputs, outputs)
