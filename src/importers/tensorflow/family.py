"""A frozen graph as a family of modules, one for each case."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

from nnopt.dialects.nn.signature import Specialization
from nnopt.importers.cases import Declared, Family, Givens, Imported
from nnopt.importers.tensorflow.graph import Importer
from nnopt.importers.tensorflow.sources import Frozen
from nnopt.names import respelled


@dataclass(frozen=True)
class TensorFlowFamily(Family):
    frozen: Frozen
    fixed: Specialization

    def inputs(self) -> list[Declared]:
        found = self._importer(self.fixed).inputs
        return [Declared(name, x.dtype, x.shape) for name, x in found.items()]

    def outputs(self) -> dict[str, Declared | None]:
        return dict.fromkeys(self._importer(self.fixed).outputs)

    def case(self, givens: Givens) -> Imported:
        exact = {name: form[0] for name, form in givens.forms.items() if isinstance(form, tuple)}
        shapes = respelled(self.fixed.shapes, exact) | exact
        importer = self._importer(replace(self.fixed, shapes=shapes))
        return Imported(importer.build(givens.constants), {}, tuple(importer.outputs))

    def apart_from(self, source: object) -> TensorFlowFamily:
        return (
            replace(self, frozen=copy.deepcopy(self.frozen))
            if self.frozen.graph is source
            else self
        )

    @property
    def overridable(self) -> tuple[str, ...]:
        return ()

    def _importer(self, fixed: Specialization) -> Importer:
        return Importer(self.frozen.graph, self.frozen.inputs, self.frozen.outputs, fixed)
