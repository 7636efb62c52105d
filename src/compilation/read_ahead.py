"""Importing the compiler, while other cores read the weights and compile the thread pool."""

from __future__ import annotations

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nnopt.errors import Error
from nnopt.options import Options
from nnopt.runtime.cpu.pool import pool_code
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.support.chunks import sharing_the_gil
from nnopt.support.files import Watch
from nnopt.support.garbage_collection import making_long_lived
from nnopt.targets.cpu import Cpu

_COMPILER = "nnopt.compilation.steps"


@making_long_lived()
def load_compiler(source: ResolvedSource, options: Options, watch: Watch) -> None:
    """Any fault in this early work is left for the compiler to meet again, and to report."""
    if _COMPILER not in sys.modules and source.threads > 1:
        with ThreadPoolExecutor(1) as background, sharing_the_gil():
            if isinstance(options.target, Cpu):
                with suppress(RuntimeError):  # There is no thread to be had.
                    background.submit(pool_code, options.target.triple)
            if source.format == Format.ONNX and source.files and options.fixed.outputs is None:
                _import_while_reading(source, source.files.main.path, watch)
            importlib.import_module(_COMPILER)


def _import_while_reading(source: ResolvedSource, path: Path, watch: Watch) -> None:
    from nnopt.importers.onnx.reading import reading_onnx

    with suppress(Error, OSError):
        with reading_onnx(path, source.threads, watch) as file:
            importlib.import_module(_COMPILER)
            importlib.import_module("nnopt.importers.onnx.frontend")
        source.read_ahead.append(file)
