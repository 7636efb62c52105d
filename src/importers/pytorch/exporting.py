"""Turning an exported program into ONNX with PyTorch's exporter.

Every weight becomes an input, so the result holds no data and serves any values of the weights.
The exporter drops updates of buffers and inputs, so those are first made into outputs.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from nnopt.errors import UnsupportedError
from nnopt.importers.pytorch.corrections import corrected
from nnopt.importers.pytorch.interface import Interface
from nnopt.importers.pytorch.library import require, root_cause, tracing

_OPSET = 20

UPDATED = "{}.updated"
"""This names the output with the new value of an operand that the program changes."""


@dataclass(frozen=True)
class Export:
    onnx: bytes
    updated: tuple[int, ...]
    """The positions of the operands whose new values follow the program's own outputs."""


def export_onnx(program: ExportedProgram, interface: Interface) -> Export:
    require("onnxscript")
    with tracing():
        updated: tuple[int, ...] = ()
        exported = _run_exporter(flat := _flattened(program))
        if _updates(exported.exported_program):
            functional = flat.run_decompositions({})
            names = [x.arg.name for x in functional.graph_signature.input_specs]
            updated = tuple(names.index(x.target) for x in _updates(functional))
            exported = _run_exporter(_flattened(functional, with_updates=True))
        if not interface.outputs and not updated:
            raise UnsupportedError("the program returns no tensors")
        return Export(_serialized(exported.model, interface, updated), updated)


def _run_exporter(program: ExportedProgram) -> Any:
    """This is `torch.onnx.export`, except that it does not build its registry anew each time."""
    from torch.onnx._internal.exporter import _core

    try:
        return _core.export(
            program, registry=_registry(), opset_version=_OPSET, optimize=False, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        if lacking := _operators_lacking(program):
            raise UnsupportedError(
                f"PyTorch's ONNX exporter cannot translate {', '.join(lacking)}; use other "
                "operators, or with torch.compile, call these under torch.compiler.disable"
            ) from error
        raise UnsupportedError(f"PyTorch's ONNX exporter failed: {root_cause(error)}") from error


@cache
def _registry() -> Any:
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(_OPSET)


def _operators_lacking(program: ExportedProgram) -> list[str]:
    """The exporter stops at the first. Its internals can name them all."""
    with suppress(Exception):
        from torch.onnx._internal.exporter import _core, _dispatching

        registry = _registry()
        lowered = _core._prepare_exported_program_for_export(program, registry=registry)
        nodes = (node for part in lowered.graph_module.modules() for node in part.graph.nodes)
        operators = (node for node in nodes if isinstance(node.target, torch._ops.OpOverload))
        lacking = (x for x in operators if _dispatching.dispatch(x, registry)[0] is None)
        return sorted({str(node.target) for node in lacking})
    return []


def _updates(program: ExportedProgram) -> list[Any]:
    specs = program.graph_signature.output_specs
    return [x for x in specs if x.kind.name.endswith("_MUTATION")]


def _flattened(program: ExportedProgram, with_updates: bool = False) -> ExportedProgram:
    """Make a program from a tuple of all the operands to a tuple of results, with no constants."""
    module, signature = corrected(program.graph_module), program.graph_signature
    graph = module.graph
    graph.set_codegen(torch.fx.graph.CodeGen())
    output, inputs = graph.output_node(), []
    specs = signature.output_specs
    results = {id(spec): value for spec, value in zip(specs, output.args[0], strict=True)}
    kept = [x for x in specs if x.kind == OutputKind.USER_OUTPUT]
    kept = [x for x in kept if not isinstance(x.arg, ConstantArgument)]
    kept += _updates(program) if with_updates else []
    output.args = (tuple(results[id(spec)] for spec in kept),)

    placeholders = graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            graph.erase_node(node)
            continue
        if isinstance(value := node.meta["val"], torch.Tensor):
            node.meta["val"] = value.detach()
        argument = type(spec.arg)(node.name)
        inputs.append(signatures.InputSpec(InputKind.USER_INPUT, argument, None))
    if not with_updates:
        _write_updates_in_place(graph, program, placeholders, results)
    arguments = (type(x.arg)(results[id(x)].name) for x in kept)
    outputs = [signatures.OutputSpec(OutputKind.USER_OUTPUT, x, None) for x in arguments]

    in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
    call = ModuleCallSignature([], [], in_spec, pytree.tree_structure((0,) * len(outputs)))
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=signatures.ExportGraphSignature(inputs, outputs),
        state_dict={},
        range_constraints=program.range_constraints,
        module_call_graph=[ModuleCallEntry("", call)],
        verifiers=[torch._export.verifier.TrainingIRVerifier],
    )


def _write_updates_in_place(
    graph: torch.fx.Graph, program: ExportedProgram, placeholders: list[Any], values: dict[int, Any]
) -> None:
    """A program that was made functional returns its updates. Give it the form that others have."""
    specs = program.graph_signature.input_specs
    operands = {x.target or x.arg.name: node for x, node in zip(specs, placeholders, strict=True)}
    with graph.inserting_before(graph.output_node()):
        for update in _updates(program):
            operand = operands[update.target]
            write = graph.call_function(torch.ops.aten.copy_.default, (operand, values[id(update)]))
            write.meta["val"] = operand.meta["val"]


def _serialized(model: Any, interface: Interface, updated: tuple[int, ...]) -> bytes:
    """Give the graph our names, and drop the stack traces, which would spoil the cache's key."""
    import onnx_ir as ir
    from onnx_ir.passes import common

    graph = model.graph
    updates = (UPDATED.format(interface.operands[n].name) for n in updated)
    names = [*interface.outputs, *updates]
    for position, (name, value) in enumerate(zip(names, list(graph.outputs), strict=True)):
        result = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[result], name=name))
        graph.outputs[position] = result
    for operand, value in zip(interface.operands, graph.inputs, strict=True):
        value.name = operand.name
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    proto = ir.to_proto(model)
    proto.graph.ClearField("value_info")
    for value in (*proto.graph.input, *proto.graph.output):
        value.ClearField("metadata_props")
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = interface.dim_names.get(dim.dim_param, "")
    return bytes(proto.SerializeToString(deterministic=True))
