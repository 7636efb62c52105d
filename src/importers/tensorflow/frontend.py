"""The frontend for frozen TensorFlow graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.nn.signature import Specialization
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.tensorflow.graph import Importer
from nnopt.importers.tensorflow.sources import Frozen
from nnopt.importers.tensorflow.sources.frozen import check_frozen_stateless


@dataclass(frozen=True)
class TensorFlowFrontend(Frontend):
    frozen: Frozen
    fixed: Specialization
    finish: Callable[[ModuleOp], None]
    """The passes that each module needs once it is imported."""

    def inputs(self) -> list[Declared]:
        return [*self._usual.inputs.values(), *self._usual.overridable]

    def outputs(self) -> dict[str, Declared | None]:
        return dict.fromkeys(self._usual.outputs)

    def specialize(self, bindings: InputBindings) -> Imported:
        importer = self._importer(bindings.forms) if bindings.forms else self._usual
        module = importer.build(bindings)
        self.finish(module)
        return Imported(module, {}, tuple(importer.outputs))

    def apart_from(self, source: object) -> TensorFlowFrontend:
        return (
            replace(self, frozen=copy.deepcopy(self.frozen))
            if self.frozen.graph is source
            else self
        )

    @cached_property
    def _usual(self) -> Importer:
        importer = self._importer(())
        if self.frozen.outputs is None:  # Any other graph was checked when nnopt froze it.
            outputs = [str(port) for port in importer.outputs.values()]
            check_frozen_stateless(self.frozen.graph, importer.inputs, outputs)
        return importer

    def _importer(self, fed: Collection[str]) -> Importer:
        frozen = self.frozen
        return Importer(frozen.graph, frozen.inputs, frozen.outputs, self.fixed, fed)
