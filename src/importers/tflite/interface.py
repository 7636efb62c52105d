"""Which subgraph of a model is compiled, and what its inputs and outputs are called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnopt.dialects import index
from nnopt.errors import InputError, ModelError
from nnopt.importers.frontend import Declared
from nnopt.importers.tflite.model import Signature, Subgraph, TFLiteModel
from nnopt.importers.tflite.tensors import TensorInfo
from nnopt.names import quoted, spelled

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Interface:
    """Names are the signature's, or else the tensors'. The order is that of the subgraph."""

    signature: str | None
    subgraph: int
    graph: Subgraph
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    @staticmethod
    def of(model: TFLiteModel, signature: str | None, outputs: Sequence[str] | None) -> Interface:
        """`outputs` may name any tensors."""
        signature = _chosen_signature(model, signature)
        chosen = Signature(0, {}, {}) if signature is None else model.signatures[signature]
        graph = model.subgraphs[chosen.subgraph]
        named = _named(graph, graph.outputs, chosen.outputs)
        if outputs is not None:
            known = {info.name: number for number, info in enumerate(graph.tensors)} | named
            if absent := [name for name in outputs if spelled(name, known) not in known]:
                raise InputError(
                    f"the model has no output or tensor '{absent[0]}'; its outputs are "
                    f"{quoted(named)}"
                )
            named = {name: known[spelled(name, known)] for name in outputs}
        if not named:
            raise ModelError("the model has no outputs")
        inputs = _named(graph, graph.inputs, chosen.inputs)
        if sorted(inputs.values()) != sorted(graph.inputs):
            raise ModelError("the model's signature does not give each input one name")
        return Interface(signature, chosen.subgraph, graph, inputs, named)

    def tensor(self, input_name: str) -> TensorInfo:
        return self.graph.tensors[self.inputs[input_name]]

    def declared(self, name: str) -> Declared:
        """Each dynamic size gets a symbol of its own, since the file ties none to another."""
        info, stem = self.tensor(name), name.removesuffix(":0")
        if any(size < 0 and axis not in info.dynamic_axes for axis, size in enumerate(info.shape)):
            raise ModelError(f"input '{name}' has a negative size")
        shape = (
            index.symbol(f"{stem}_{axis}") if axis in info.dynamic_axes else size
            for axis, size in enumerate(info.shape)
        )
        return Declared(name, info.dtype, tuple(shape))


def _chosen_signature(model: TFLiteModel, wanted: str | None) -> str | None:
    """Choose `wanted`, or the default, or the first subgraph's, which LiteRT's `invoke` runs."""
    known = model.signatures
    if wanted is not None and wanted not in known:
        raise InputError(f"the model has no signature '{wanted}'; it has {quoted(known)}")
    if wanted is not None or DEFAULT_SIGNATURE in known:
        return DEFAULT_SIGNATURE if wanted is None else wanted
    return next((name for name, x in known.items() if x.subgraph == 0), None)


def _named(graph: Subgraph, tensors: Sequence[int], names: Mapping[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for number in tensors:
        own = [name for name, tensor in names.items() if tensor == number]
        found |= dict.fromkeys(own or [graph.tensors[number].name], number)
    return found
