"""The inputs and outputs of an exported program, with their names and conditions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from nnopt.errors import UnsupportedError

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True)
class Operand:
    """A tensor or a number that the graph takes."""

    name: str
    example: Any
    """This is a fake tensor or a symbolic number."""
    is_weight: bool


@dataclass(frozen=True)
class Interface:
    """Arguments and results that were constants while tracing are not part of it."""

    operands: tuple[Operand, ...]
    outputs: tuple[str, ...]
    dim_names: Mapping[str, str]
    """This maps the text of each dynamic size of an operand, such as `2*s7`, to its name."""
    conditions: tuple[str, ...]
    """The graph is right only while these hold. They are Python, such as `x.size()[0] <= 64`."""

    @staticmethod
    def of(program: ExportedProgram) -> Interface:
        operands = tuple(_operands(program))
        axes: dict[Any, tuple[str, int]] = {}
        for x in operands:
            for axis, size in enumerate(getattr(x.example, "shape", ())):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    axes.setdefault(size.node.expr, (x.name, axis))
        chosen = _names_of_dims(operands)
        dim_names = {str(n): chosen.get(n) or f"{x}_{axis}" for n, (x, axis) in axes.items()}
        sizes = {size: f"{x}.size()[{axis}]" for size, (x, axis) in axes.items()}
        conditions = (*_size_conditions(sizes, program.range_constraints), *_guards(program))
        outputs = _unique(_output_names(program), taken=[x.name for x in operands])
        return Interface(operands, outputs, dim_names, conditions)


def weights_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {x.target: stored[x.target] for x in specs if x.kind in _WEIGHTS}


def user_inputs(program: ExportedProgram) -> list[Any]:
    """List one argument of the graph signature for each leaf of the caller's arguments."""
    return [x.arg for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    specs = program.graph_signature.output_specs
    return [x.arg for x in specs if x.kind == OutputKind.USER_OUTPUT]


def named_arguments(program: ExportedProgram, leaves: Iterable[object]) -> dict[str, Any]:
    """Arrange the leaves as the program's arguments, each under its name in `forward`."""
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    positional = (names[n] if n < len(names) else f"args_{n}" for n in range(len(args)))
    return {**dict(zip(positional, args, strict=True)), **kwargs}


def _operands(program: ExportedProgram) -> Iterator[Operand]:
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    taken = {x.target for x in specs if x.kind in _WEIGHTS}
    for spec, node in zip(specs, placeholders, strict=True):
        if spec.kind in _WEIGHTS:
            yield Operand(spec.target, node.meta["val"], is_weight=True)
        elif spec.kind != InputKind.USER_INPUT:
            raise UnsupportedError(f"'{spec.target or node.name}' is an object, and not a tensor")
        elif not isinstance(spec.arg, ConstantArgument):
            yield Operand(_unique([node.name], taken)[0], node.meta["val"], is_weight=False)


def _output_names(program: ExportedProgram) -> Iterator[str]:
    """An output has the name of its key or field. Others are `output`, `output_0` and so on."""
    leaves = user_outputs(program)
    tree = pytree.tree_unflatten(leaves, program.call_spec.out_spec)
    for path, leaf in pytree.tree_leaves_with_path(tree):
        if leaf is not None and not isinstance(leaf, ConstantArgument):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            yield name if name.isidentifier() else f"output_{name}".rstrip("_")


def _unique(names: Iterable[str], taken: Iterable[str]) -> tuple[str, ...]:
    seen, unique = set(taken), []
    for name in names:
        while name in seen:
            name += "_"
        seen.add(name)
        unique.append(name)
    return tuple(unique)


def _names_of_dims(operands: Iterable[Operand]) -> dict[Any, str]:
    """Find the names of the caller's `Dim` objects. A `.pt2` file does not keep them."""
    modes = (x.example.fake_mode for x in operands if hasattr(x.example, "fake_mode"))
    if (env := next((mode.shape_env for mode in modes), None)) is None:
        return {}
    named = env.source_name_to_debug_name
    return {
        symbol: name
        for symbol, sources in env.var_to_sources.items()
        for source in sources
        if (name := named.get(source.name, "")).isidentifier()
    }


def _size_conditions(sizes: Mapping[Any, str], ranges: Mapping[Any, Any]) -> Iterator[str]:
    """State the range of each size, and how a size such as `2 * n + 1` follows from others."""
    known = {str(size): text for size, text in sizes.items() if size.is_Symbol}
    for size, text in sizes.items():
        if not size.is_Symbol:
            if len(size.free_symbols) == 1 and str(root := min(size.free_symbols)) not in known:
                step = sympy.diff(size, root)
                known[str(root)] = f"(({text} - {size.subs(root, 0)}) // {step})"
            formula = re.sub(r"\w+", lambda word: known.get(word[0], word[0]), str(size))
            yield f"{text} == {formula}"
        if bounds := ranges.get(size):
            if bounds.lower > 2:  # PyTorch traces as if sizes were at least 2, but allows 0 and 1.
                yield f"{text} >= {bounds.lower}"
            if float(bounds.upper) < math.inf:
                yield f"{text} <= {bounds.upper}"


def _guards(program: ExportedProgram) -> Iterator[str]:
    """Give what tracing assumed of `Dim.AUTO` sizes, with our names for the inputs."""
    if not program._guards_code:
        return
    names = iter(x.name for x in _operands(program) if not x.is_weight)
    leaves = ["" if isinstance(x, ConstantArgument) else next(names) for x in user_inputs(program)]
    arguments = named_arguments(program, leaves)
    sources = {f"L['flat_args'][{n}]": name for n, name in enumerate(leaves)}
    for path, name in pytree.tree_leaves_with_path(arguments):
        sources[source := f"L{pytree.keystr(path)}"] = name
        sources.setdefault(re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", source), name)  # *args
        sources.setdefault(f"L['kwargs']{pytree.keystr(path)}", name)
    for guard in program._guards_code:
        yield re.sub(r"\bL(\[[^]]*\])+", lambda found: sources.get(found[0]) or found[0], guard)
