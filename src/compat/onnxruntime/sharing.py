"""Programs for bindings in which an output has the memory of an input, as a KV cache does.

The usual program may read any input until its end. So the first run with such a binding compiles
another, which orders its reads and writes for those pairs and writes only what changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnopt.abi.assumptions import OTHER_SIZE
from nnopt.compat.onnxruntime.binding import Buffers
from nnopt.compilation import compile_model
from nnopt.errors import InputError
from nnopt.options import Options
from nnopt.runtime.callable import Model
from nnopt.sources.resolved import ResolvedSource
from nnopt.support.api_calls import api_call


class SharingModels:
    def __init__(self, source: ResolvedSource, options: Options) -> None:
        self._source, self._options = source, options
        self._models: dict[frozenset[tuple[str, str]], Model | None] = {}

    def run(self, feed: Mapping[str, object], buffers: Buffers) -> dict[str, Any] | None:
        """Returns None, with nothing written, if the call needs the usual program."""
        if (model := self._find(buffers.shared)) is None:
            return None
        try:
            return model.run_reusing(feed, buffers.arrays)
        except InputError as error:
            if OTHER_SIZE in str(error):  # The size may rest on a guess that this call refutes.
                return None
            raise

    def _find(self, shared: Mapping[str, str]) -> Model | None:
        """`shared` gives each output's input. There is no model once the file has changed."""
        if (key := frozenset(shared.items())) not in self._models:
            self._models[key] = self._compile(dict(sorted(key)))
        return self._models[key]

    @api_call()
    def _compile(self, shared: Mapping[str, str]) -> Model | None:
        try:
            if self._source.files is not None:
                self._source.files.check_unchanged()
        except OSError:
            return None
        fixed = replace(self._options.fixed, shared=shared)
        return compile_model(self._source, replace(self._options, fixed=fixed))
