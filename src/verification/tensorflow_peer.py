"""TensorFlow as a peer to measure against."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from nnopt.errors import UsageError
from nnopt.runtime.inputs import Array
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format


def prepare_tensorflow(source: ResolvedSource, threads: int) -> None:
    """Call this before reading the model: TensorFlow sizes its pool once, at its first use."""
    if source.format in (Format.ONNX, Format.MLIR):
        raise UsageError("--against tensorflow needs a TensorFlow or Keras model")
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)


def tensorflow_runner(
    source: ResolvedSource,
    signature: str | None,
    threads: int,
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
) -> Callable[[], list[Array]]:
    """Returns a function that runs the frozen graph that nnopt compiled, without XLA."""
    from nnopt.importers.tensorflow.sources import freeze
    from nnopt.importers.tensorflow.sources.session import session_runner

    return session_runner(freeze(source, signature, outputs), threads, inputs, outputs)
