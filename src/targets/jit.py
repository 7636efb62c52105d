"""From a module in the `llvm` dialect to a program that the runtime can load."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from xdsl.dialects.builtin import ArrayAttr, ModuleOp

from nnopt.abi import Manifest, TensorSpec
from nnopt.dialects import loop, nn
from nnopt.dialects.blob import BlobAttr
from nnopt.dialects.nn.signature import describe_tensor, input_symbols
from nnopt.dialects.records import RecordAttr
from nnopt.dialects.stages import Stage
from nnopt.errors import ModelError
from nnopt.lowering.llvm.convert import MANIFEST_ATTRIBUTE, WEIGHTS_ATTRIBUTE
from nnopt.lowering.llvm.program import manifest_of
from nnopt.runtime.inputs import Array
from nnopt.runtime.memory import Weights
from nnopt.runtime.pool import pool_code
from nnopt.runtime.program import Program
from nnopt.targets.cpu import Cpu
from nnopt.targets.llvm_text import module_text


def input_specs(module: ModuleOp) -> tuple[TensorSpec, ...]:
    """The inputs of a model at any stage."""
    match Stage.of(module):
        case Stage.NN:
            types = {name: nn.type_of(x) for name, x in nn.Graph.of(module).inputs.items()}
            input_symbols(types)
            return tuple(describe_tensor(*item) for item in types.items())
        case Stage.LOOP:
            return manifest_of(loop.ProgramOp.within(module)).inputs
        case Stage.LLVM:
            return _stored_manifest(module).inputs


def make_program(module: ModuleOp, cpu: Cpu) -> Program:
    """The weights move from the module into the program."""
    manifest = _stored_manifest(module)
    with ThreadPoolExecutor(1) as background:  # Copying and LLVM both release the GIL.
        weights = background.submit(Weights.place, _take_weights(module))
        code = cpu.object_code(module_text(module))
    return Program(code, pool_code(), manifest, weights.result(), cpu.machine.threads)


def _take_weights(module: ModuleOp) -> list[Array]:
    weights = module.attributes.pop(WEIGHTS_ATTRIBUTE, None)
    blobs = weights.data if isinstance(weights, ArrayAttr) else ()
    return [blob.data.array for blob in blobs if isinstance(blob, BlobAttr)]


def _stored_manifest(module: ModuleOp) -> Manifest:
    record = module.attributes.get(MANIFEST_ATTRIBUTE)
    try:
        return Manifest.from_plain(record.value if isinstance(record, RecordAttr) else {})
    except (KeyError, TypeError) as error:
        raise ModelError("the module has no valid manifest, so nnopt did not lower it") from error
