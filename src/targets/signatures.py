"""The inputs and the state of a module, at any stage."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.dialects import loop, nn
from nnopt.dialects.nn.encodings import describe_tensors
from nnopt.dialects.nn.signature import input_symbols
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.stages import Stage
from nnopt.lowering.manifest import manifest_of, stored_manifest
from nnopt.runtime.state import Feedback


def feedback_of(module: ModuleOp) -> Feedback:
    """Give the module's state, and the inputs that are left for a caller to give."""
    return Feedback(states_of(module), input_specs(module))


def input_specs(module: ModuleOp) -> tuple[TensorSpec, ...]:
    """Describe all of a module's inputs, including those that hold state."""
    if Stage.of(module) == Stage.NN:
        types = {name: nn.type_of(x) for name, x in nn.Graph.of(module).inputs.items()}
        input_symbols(types)
        return describe_tensors(module, "input", types)
    if Stage.of(module) == Stage.LOOP:
        return manifest_of(loop.ProgramOp.within(module)).inputs
    return stored_manifest(module).inputs
