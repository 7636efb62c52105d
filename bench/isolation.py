"""Runs each measurement in a process of its own, so that a crash or a hang costs only that one."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from bench.runtimes import BenchError

T = TypeVar("T")

# The processes fork from a server that has imported these once.
_PRELOADED = [
    *("bench.layers", "bench.sessions", "nnopt.compilation.steps"),
    *("nnopt.importers.onnx", "nnopt.targets.cpu_backend"),
]


def isolated(function: Callable[[], T], seconds: float) -> T:
    """Return what `function`, which must pickle, gives. Any failure is a `BenchError`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(function, writer))
    process.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            raise BenchError(f"it took over {seconds:g} seconds")
        result: T | BenchError = reader.recv()
    except EOFError:
        process.join()
        raise BenchError(f"it crashed, with exit status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, BenchError):
        raise result
    return result


def summary(error: Exception) -> str:
    """Put an error on one line. A runtime's message can run to pages."""
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, BenchError) else f"{type(error).__name__}: {text}"


def _answer(function: Callable[[], object], pipe: Connection) -> None:
    try:
        pipe.send(function())
    except Exception as error:
        pipe.send(BenchError(summary(error)))
