"""Reading a model's weights on the spare cores, while this one imports the compiler."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress

from nnopt.errors import Error
from nnopt.options import Fixed
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.support.files import Watch
from nnopt.support.quick_imports import importing_quickly

_COMPILER = "nnopt.compilation.steps"


@importing_quickly()
def load_compiler(source: ResolvedSource, fixed: Fixed, watch: Watch) -> None:
    """Any fault in the model's files is left for the importer to find again, and to report."""
    is_whole_file = source.format == Format.ONNX and source.files and fixed.outputs is None
    if is_whole_file and source.path and source.threads > 1 and _COMPILER not in sys.modules:
        from nnopt.importers.onnx.reading import reading_onnx

        with suppress(Error, OSError):
            with reading_onnx(source.path, source.threads, watch) as file:
                importlib.import_module(_COMPILER)
                importlib.import_module("nnopt.importers.onnx.frontend")
            source.read_ahead.append(file)
    importlib.import_module(_COMPILER)
