"""The backend of `torch.compile(module, backend="nnopt")`.

AOTAutograd turns each of Dynamo's graphs into a functional one of ATen operators, with autocast
applied, and itself writes back the inputs that the graph updates. We export that graph and compile
it at its first call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch.export.graph_signature import ConstantArgument
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from nnopt.compat.pytorch import caching, gradients
from nnopt.compat.pytorch.executable import Executable
from nnopt.compat.pytorch.splitting import Core, split
from nnopt.compat.pytorch.threads import run_beside_pytorch
from nnopt.errors import UnsupportedError, UsageError
from nnopt.importers.pytorch.exporting import export_onnx
from nnopt.importers.pytorch.interface import Interface, user_inputs
from nnopt.importers.pytorch.library import exclusively, root_cause, tracing
from nnopt.importers.pytorch.tensors import check_tensor, to_tensor
from nnopt.options import Options

_OPTIONS = ("opt_level", "passes", "precision", "schedules", "target", "threads", "tune")
_DIFFERENTIATING = ("_grad_increment_nesting", "_autograd_grad", "grad", "backward")
_MAX_KNOWN_SHAPES = 1024


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are keywords of `nnopt.compile`. `mode` tunes Inductor, and is ignored."""
    if unknown := set(options or {}) - set(_OPTIONS):
        raise UsageError(f"nnopt has no option '{min(unknown)}'; it has {', '.join(_OPTIONS)}")
    chosen = Options.from_keywords(**{"threads": torch.get_num_threads(), **(options or {})})
    for value in filter(torch.is_tensor, (_example(node) for node in module.graph.nodes)):
        check_tensor(value)

    inputs = map(_example, module.graph.find_nodes(op="placeholder"))
    updated = [
        position
        for position, (after, before) in enumerate(zip(inputs, example_inputs, strict=True))
        if _has_new_history(after, before)
    ]
    results = map(_example, module.graph.output_node().args[0])
    traced = {position for position, x in enumerate(results) if getattr(x, "grad_fn", None)}
    grad_mode = _remove_grad_modes(module)
    with torch.no_grad():
        inference = partial(_compile_functional, options=chosen)
        forward = aot_module_simplified(
            module, example_inputs, fw_compiler=_refuse_training, inference_compiler=inference
        )
    if not (grad_mode or torch.is_grad_enabled() or traced or updated):
        return forward  # type: ignore[no-any-return]

    def run(*operands: Any) -> list[Any]:
        with torch.no_grad():
            results = forward(*operands)
        sources = gradients.needing_gradients(operands)
        with torch.enable_grad():
            for position in updated:
                gradients.guard_in_place(operands[position], sources)
            results = [
                gradients.guarded(x, sources) if position in traced else x
                for position, x in enumerate(results)
            ]
        torch.set_grad_enabled(grad_mode)
        return results

    return run


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _has_new_history(after: Any, before: Any) -> bool:
    """Tell whether the graph updated an input in a way that autograd would have recorded."""
    if getattr(after, "grad_fn", None) is None:
        return False
    return before.grad_fn is None or after._version != before._version


def _remove_grad_modes(module: GraphModule) -> bool:
    """Make the whole graph run without gradients, and give the mode that it would leave behind."""
    mode = bool(torch.is_grad_enabled())
    for node in list(module.graph.nodes):
        if getattr(node.target, "__name__", None) in _DIFFERENTIATING:
            raise gradients.no_gradients()
        if node.target is torch._C._set_grad_enabled:
            mode = node.args[0]
            module.graph.erase_node(node)
    module.recompile()
    return mode


def _refuse_training(module: GraphModule, example_inputs: Sequence[Any]) -> None:
    raise gradients.no_gradients()


def _compile_functional(
    module: GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[[list[Any]], Any]:
    facts = torch._guards.TracingContext.get().fw_metadata
    static = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    inputs = module.graph.find_nodes(op="placeholder")
    weights = {inputs[n] for n in static if n < len(inputs) and _gains_as_constant(inputs[n])}

    def compile_core(core: Core) -> Callable[..., Sequence[Any]]:
        operands = enumerate(core.operands)
        constants = [n for n, node in operands if node in weights or node.op == "get_attr"]
        compiled = _CompiledCore(core.module, constants, options)

        def run_core(*operands: Any) -> Sequence[Any]:  # A graph can call only plain functions.
            return compiled.run(operands)

        return run_core

    forward = split(module, compile_core).forward

    def run(operands: list[Any]) -> Any:
        return forward(*operands)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _gains_as_constant(weight: Node) -> bool:
    """An embedding table is only looked up, so it is better read where it lies than copied."""
    value = weight.meta["val"]
    if not torch.is_tensor(value) or not all(isinstance(size, int) for size in value.shape):
        return False
    is_table = all(user.target is torch.ops.aten.embedding.default for user in weight.users)
    return not (is_table and value.is_contiguous())


class _CompiledCore:
    """Exporting may assume more of the sizes than Dynamo does, so there may be several exports."""

    def __init__(self, module: GraphModule, weights: Sequence[int], options: Options) -> None:
        self._module, self._weights, self._options = module, weights, options
        self._examples = [x.meta["val"] for x in module.graph.find_nodes(op="placeholder")]
        self._dynamic = list(_dynamic_sizes(self._examples))
        self._exports: list[tuple[str, Executable]] = []
        self._known: dict[tuple[int, ...], Executable] = {}
        self._complex: list[int] = []

    def run(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        sizes = _sizes(operands, self._dynamic)
        if (executable := self._known.get(sizes)) is None:
            with exclusively():
                executable = self._executable_for(operands, sizes)
        model, inputs = executable.prepare(operands)
        results = list(map(to_tensor, run_beside_pytorch(model, inputs)))
        for position in self._complex:
            results[position] = torch.view_as_complex(results[position])
        return results

    def _executable_for(self, operands: Sequence[Any], sizes: tuple[int, ...]) -> Executable:
        scope = {"L": {f"t{position}": size for position, size in enumerate(sizes)}}
        fitting = (x for guard, x in self._exports if eval(guard, SYMPY_INTERP, scope))
        if (executable := next(fitting, None)) is None:
            export = partial(self._export, operands)
            # What was exported for other sizes often serves, so the first key leaves them out.
            found = caching.remembered(self._module, None, export)
            if not eval(found["guard"], SYMPY_INTERP, scope):
                found = caching.remembered(self._module, sizes, export)
            onnx, self._complex = caching.decoded(found["onnx"]), found["complex"]
            executable = Executable(onnx, found["names"], self._weights, self._options)
            self._exports.append((found["guard"], executable))
        if len(self._known) >= _MAX_KNOWN_SHAPES:
            self._known.clear()
        self._known[sizes] = executable
        return executable

    def _export(self, operands: Sequence[Any]) -> dict[str, Any]:
        auto = torch.export.Dim.AUTO
        shapes: list[Any] = [{} if torch.is_tensor(x) else None for x in operands]
        for position, axis in self._dynamic:
            if axis is not None:
                shapes[position][axis] = auto
            elif type(number := operands[position]) is int and number >= 0:
                shapes[position] = auto  # `torch.export` fixes any other number.
        with tracing():
            examples = tuple(map(_blank_like, operands))
            try:
                program = torch.export.export(self._module, examples, dynamic_shapes=tuple(shapes))
            except Exception as error:  # Its exceptions share no narrower base.
                raise UnsupportedError(f"torch.export failed: {root_cause(error)}") from error
            export = export_onnx(program, Interface.of(program))
            traced = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder")]
            guard = _guard(_sizes(traced, self._dynamic))
        results = enumerate(program.graph.output_node().args[0])
        return {
            "onnx": caching.encoded(export.onnx),
            "names": [
                "" if isinstance(x, ConstantArgument) else x.name for x in user_inputs(program)
            ],
            "guard": guard,
            "complex": [position for position, x in results if x.meta["val"].is_complex()],
        }


def _dynamic_sizes(examples: Sequence[Any]) -> Iterator[tuple[int, int | None]]:
    """Give the position and axis of each dynamic size. An input that is a number has no axis."""
    for position, example in enumerate(examples):
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            yield position, None
        for axis, size in enumerate(getattr(example, "shape", ())):
            if isinstance(size, torch.SymInt):
                yield position, axis


def _sizes(operands: Sequence[Any], dynamic: Sequence[tuple[int, int | None]]) -> tuple[Any, ...]:
    return tuple([operands[n] if axis is None else operands[n].shape[axis] for n, axis in dynamic])


def _blank_like(operand: Any) -> Any:
    if not torch.is_tensor(operand):
        return operand
    return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype)


def _guard(sizes: Sequence[Any]) -> str:
    """Write what the export assumed of the sizes, as a Python expression in `L['t0']` and so on."""
    envs = (size.node.shape_env for size in sizes if isinstance(size, torch.SymInt))
    if (env := next(envs, None)) is None:
        return " and ".join(f"L['t{n}'] == {size}" for n, size in enumerate(sizes)) or "True"
    return env.produce_guards_expression(sizes, ignore_static=False) or "True"
