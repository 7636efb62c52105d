"""The manifest of a program, which every target makes and keeps in the same way."""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects.builtin import ArrayAttr, ModuleOp

from nnopt import abi
from nnopt.abi.assumptions import claim_in
from nnopt.dialects import index, loop
from nnopt.dialects.blob import Blob, BlobAttr
from nnopt.dialects.debug_info.history import amend_history, history_of
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.encodings import describe_tensors
from nnopt.dialects.nn.labels import labels_for
from nnopt.dialects.nn.signature import input_symbols
from nnopt.dialects.nn.state import check_states, states_of
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError
from nnopt.lowering.explanation import explain
from nnopt.lowering.memory_plan import allocations
from nnopt.support.serialization import from_json, to_json

MANIFEST_ATTRIBUTE, WEIGHTS_ATTRIBUTE = "nnopt.manifest", "nnopt.weights"


def weights_of(program: loop.ProgramOp) -> list[loop.ConstantOp]:
    return [op for op in program.walk() if isinstance(op, loop.ConstantOp)]


def conditions_of(program: loop.ProgramOp) -> list[loop.RequireOp | loop.BindOp]:
    return [op for op in program.walk() if isinstance(op, loop.RequireOp | loop.BindOp)]


def is_data_dependent(manifest: abi.Manifest, *sizes: index.Index) -> bool:
    return not index.symbols(*sizes).isdisjoint(manifest.data_dependent_symbols)


def checked_up_front(program: loop.ProgramOp, manifest: abi.Manifest) -> list[loop.RequireOp]:
    """Lists the conditions that the inputs' shapes alone decide, so that they precede a run.

    Those after a guard on data must wait for it. If it fails, they are not about this call.
    """
    conditions = []
    for op in program.body.block.ops:
        if isinstance(op, loop.RequireOp) and not is_data_dependent(manifest, op.zero.data):
            conditions.append(op)
        elif any(isinstance(x, loop.RequireOp) and claim_in(x.message.data) for x in op.walk()):
            break
    return conditions


def reads_symbol(module: ModuleOp, symbol: str) -> bool:
    indexed = (op for op in module.walk() if isinstance(op, loop.IndexedOp))
    return symbol in index.symbols(*{x for op in indexed for x in op.indices})


def manifest_of(program: loop.ProgramOp) -> abi.Manifest:
    module = program.parent_op()
    assert isinstance(module, ModuleOp)
    buffers = [loop.buffer_type(arg) for arg in program.args]
    inputs = dict(zip(program.inputs.value, buffers, strict=False))
    outputs = dict(zip(program.outputs.value, buffers[len(inputs) :], strict=True))
    published = [op.output for op in program.walk() if isinstance(op, loop.PublishOp)]
    slots = [alloc.slot.data for alloc in allocations(program) if alloc.slot is not None]
    manifest = abi.Manifest(
        describe_tensors(module, "input", inputs),
        describe_tensors(module, "output", outputs),
        tuple(input_symbols(inputs)),
        tuple(condition.message.data for condition in conditions_of(program)),
        tuple(abi.KernelCall(call.callee.data, tuple(call.ops.value)) for call in program.calls),
        tuple(program.data_dependent_symbols),
        tuple(program.args.index(output) - len(inputs) for output in published),
        heap_slots=max(slots, default=-1) + 2,  # The last is for scratch memory.
        needs_entropy=reads_symbol(module, abi.ENTROPY),
    )
    check_states(states := states_of(module), manifest.inputs, manifest.outputs)
    widest_first = sorted(states, key=lambda state: -inputs[state.input].dtype.itemsize)
    return replace(
        manifest, states=tuple(widest_first), labels=labels_for(module, manifest.outputs)
    )


def record_manifest(module: ModuleOp, timed: bool | None = None) -> abi.Manifest:
    """Make the manifest and keep it, with the weights, in a module that is about to leave `loop`.

    Schedules must have been applied and memory planned. `timed` is for targets that have a
    build with timers and one without. The one without also spares the cost of printing its kernels.
    """
    program = loop.ProgramOp.within(module)
    manifest = replace(manifest_of(program), timed=bool(timed))
    module.attributes[MANIFEST_ATTRIBUTE] = RecordAttr.of(to_json(manifest))
    module.attributes[WEIGHTS_ATTRIBUTE] = ArrayAttr(op.value for op in weights_of(program))
    amend_history(module, explanation=explain(module, listings=timed is not False))
    return manifest


def stored_manifest(module: ModuleOp) -> abi.Manifest:
    """Returns the manifest that `record_manifest` kept."""
    record = module.attributes.get(MANIFEST_ATTRIBUTE)
    try:
        manifest = from_json(abi.Manifest, record.value if isinstance(record, RecordAttr) else {})
    except (KeyError, TypeError) as error:
        raise ModelError("the module has no valid manifest, so nnopt did not lower it") from error
    return replace(manifest, explanation=history_of(module).explanation)


def lowered_weights(module: ModuleOp) -> list[Blob]:
    """List the constants of a module that is ready for code, in the order of `Program.weights`."""
    if WEIGHTS_ATTRIBUTE not in module.attributes:
        return [op.value.data for op in _constants(module)]
    listed = module.attributes.get(WEIGHTS_ATTRIBUTE)
    items = listed.data if isinstance(listed, ArrayAttr) else ()
    return [item.data for item in items if isinstance(item, BlobAttr)]


def take_weights(module: ModuleOp) -> list[Array]:
    """Take the last references to the weights, so that each array is freed once it is copied."""
    arrays = [blob.array for blob in lowered_weights(module)]
    module.attributes.pop(WEIGHTS_ATTRIBUTE, None)
    for op in _constants(module):
        op.properties.clear()
    return arrays


def _constants(module: ModuleOp) -> list[loop.ConstantOp]:
    return [x for op in module.ops if isinstance(op, loop.ProgramOp) for x in weights_of(op)]
