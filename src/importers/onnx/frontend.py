"""The frontend for ONNX models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from onnx import ModelProto
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.encodings import adopt_report
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import Error
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.onnx.graph import import_model
from nnopt.importers.onnx.interface import declaration_of, declared_inputs
from nnopt.importers.onnx.tensors import ExternalData, Span
from nnopt.support.files import Watch
from nnopt.support.slabs import Slabs


@dataclass(frozen=True)
class OnnxFrontend(Frontend):
    model: ModelProto
    path: Path | None
    fixed: Specialization
    watch: Watch
    finish: Callable[[ModuleOp], None]
    """Runs on each module that is imported."""
    held: Mapping[str, Array] = field(default_factory=dict)
    """The external data that has been read: whole files, and tensors cut out of the model."""
    threads: int = 1
    """Reading weights uses this many."""
    ahead: dict[Span, Array] = field(default_factory=dict)
    has_loose_shapes: ClassVar[bool] = True

    def inputs(self) -> list[Declared]:
        return declared_inputs(self.model, self.fixed)

    def outputs(self) -> dict[str, Declared | None]:
        graph = self.model.graph
        infos = {info.name: info for info in (*graph.value_info, *graph.output)}

        def declared(name: str) -> Declared | None:
            try:
                return declaration_of(infos[name])
            except (KeyError, Error):
                return None

        return {x: declared(x) for x in self.fixed.outputs or [x.name for x in graph.output]}

    def specialize(self, bindings: InputBindings) -> Imported:
        external = ExternalData(self.path, self.watch, self.held, Slabs(self.threads), self.ahead)
        imported = import_model(self.model, external, self.fixed, bindings)
        metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        nodes = (node.SerializeToString() for node in self.model.graph.node)
        adopt_report(imported.module, metadata, nodes)
        self.finish(imported.module)
        return imported

    def apart_from(self, source: object) -> OnnxFrontend:
        model = copy.deepcopy(self.model) if self.model is source else self.model
        held = {**self.held, **ExternalData(self.path, self.watch).read_all()}
        return replace(self, model=model, held=held, ahead={})
