"""Reading a `.pt2` file without running code from it.

`torch.export.load` unpickles parts of the archive, loads compiled libraries from it, evaluates its
size expressions, imports the modules that it names and pastes its names into Python source. So we
read the weights as plain bytes, and give PyTorch's deserializer only a graph that we have checked.
"""

from __future__ import annotations

import ast
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as size_functions

from nnopt.errors import Error, ModelError, UnsupportedError
from nnopt.importers.pytorch.library import root_cause, tracing

_OPERATOR = re.compile(
    r"""torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_(autocast|set_grad_enabled))
      | torch\.ops\.(?!higher_order|aten\.(from_file|save)\.)[a-z]\w*\.\w+\.[A-Za-z]\w*
      | torch\._?sym_[a-z]+ | math\.trunc
      | _operator\.(getitem|add|sub|mul|pow|mod|neg|pos|(floor|true)div|[lr]shift
                   |eq|ne|[lg][et]|and_|or_)""",
    re.VERBOSE | re.ASCII,
)

_SIZE_FUNCTIONS = {
    *("Symbol", "Integer", "Rational", "Float", "Add", "Mul", "Pow", "Max", "Min", "Abs", "floor"),
    *("ceiling", "And", "Or", "Not", "Equality", "Unequality", "LessThan", "GreaterThan"),
    *("StrictLessThan", "StrictGreaterThan", "Piecewise", "ExprCondPair"),
    *(x for x in size_functions.__all__ if isinstance(getattr(size_functions, x), type(sympy.Max))),
}

_ONLY_DATA = (
    *("as_string", "as_strings", "guards_code", "torch_version", "forward_arg_names"),
    *("parameter_name", "buffer_name", "tensor_constant_name"),
)
"""These may hold any text, because we never let them reach generated source unquoted."""

_SOURCE = ("name", "as_name", "target", "as_operator", "expr_str")
"""PyTorch evaluates these, or writes them into Python source."""

_BY_NAME = (
    *("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"),
    *("custom_obj_values", "range_constraints", "opset_version", "as_string_to_argument"),
)
"""The keys in these are the model's own names, and not fields of the schema."""

_UNUSED = ("metadata", "treespec_namedtuple_fields")


def load_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive, tracing():
            return _read(zipfile.Path(archive, f"{archive.namelist()[0].partition('/')[0]}/"))
    except Error as error:
        error.args = (f"{path}: {error}",)
        raise
    except MemoryError:
        raise
    except Exception as error:  # The deserializer's exceptions share no narrower base.
        raise ModelError(
            f"{path} is damaged, or was saved by a PyTorch that {torch.__version__} cannot read: "
            f"{root_cause(error)}"
        ) from error


def _read(root: zipfile.Path) -> ExportedProgram:
    names = [x.stem for x in (root / "models").iterdir()]
    name = names[0] if len(names) == 1 else "model"
    if name not in names:
        raise UnsupportedError(
            f"it holds {len(names)} exported programs, and nnopt reads one; "
            "write the file with torch.export.save"
        )
    weights = dict(_tensors(root / "data" / "weights", f"{name}_weights_config.json"))
    constants = dict(_tensors(root / "data" / "constants", f"{name}_constants_config.json"))
    plain = json.loads((root / "models" / f"{name}.json").read_bytes())
    del plain["graph_module"]["module_call_graph"][1:]
    program = serialize._dict_to_dataclass(schema.ExportedProgram, _checked("", plain))
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants)


def _tensors(folder: zipfile.Path, config: str) -> Iterator[tuple[str, torch.Tensor]]:
    if not (folder / config).exists():
        raise _pickled("its weights are pickled, as older releases of PyTorch wrote them")
    files: dict[str, torch.Tensor] = {}
    for name, entry in json.loads((folder / config).read_bytes())["config"].items():
        if entry["use_pickle"]:
            raise _pickled(f"'{name}' is a pickled object")
        meta, file = entry["tensor_meta"], entry["path_name"]
        dtype = serialize.deserialize_scalar_type(meta["dtype"])
        sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
        if 0 in sizes:
            tensor = torch.empty(sizes, dtype=dtype)
        else:
            if file not in files:
                data = bytearray((folder / file).read_bytes())
                files[file] = torch.frombuffer(data, dtype=torch.uint8)
            tensor = files[file].view(dtype)
            tensor = tensor.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        yield name, torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor


def _pickled(what: str) -> Error:
    return UnsupportedError(
        f"{what}, and unpickling can run any code; "
        "if you trust the file, use nnopt.compile(torch.export.load(path))"
    )


def _checked(key: str, value: Any) -> Any:
    """Copy a part of the graph's JSON, refusing any text that PyTorch could run as code."""
    if key in _UNUSED:
        return {}
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if key in _SOURCE and isinstance(value, dict | list):
        raise ModelError(f"a {key} in its graph is not text")
    if isinstance(value, dict):
        return {name: _checked("" if key in _BY_NAME else name, x) for name, x in value.items()}
    if isinstance(value, list):
        return [_checked(key, item) for item in value]
    if not isinstance(value, str) or key in _ONLY_DATA:
        return value
    if key in ("in_spec", "out_spec"):
        leaves = _containers(json.loads(value)[1])
        return pytree.treespec_dumps(pytree.tree_structure(leaves))
    if key in ("target", "as_operator"):
        if not _OPERATOR.fullmatch(value):
            raise UnsupportedError(f"it calls {value!r}, which is not an operator on tensors")
    elif key == "expr_str":
        if not _is_size(ast.parse(value, mode="eval").body):
            raise ModelError(f"{value!r} is not an expression of sizes")
    elif not re.fullmatch(r"-?\w*", value):
        raise ModelError(f"{value!r} is not a valid {key}")
    return value


def _is_size(node: ast.expr) -> bool:
    """SymPy evaluates a string that it is given as an argument, so only plain words may be."""
    match node:
        case ast.Constant(str(text)):
            return bool(re.fullmatch(r"[a-z]+\d+|-?[\d.]+(e[-+]?\d+)?", text))
        case ast.Constant() | ast.Name("true" | "false" | "oo" | "int_oo"):
            return True
        case ast.UnaryOp(ast.USub(), operand):
            return _is_size(operand)
        case ast.Call(ast.Name(name), args, keywords) if name in _SIZE_FUNCTIONS:
            return all(map(_is_size, [*args, *(x.value for x in keywords)]))
    return False


def _containers(spec: dict[str, Any]) -> Any:
    """Rebuild a nest of arguments or results from tuples, lists and dicts, importing no class."""
    if spec["type"] is None:
        return 0
    children = [_containers(child) for child in spec["children_spec"]]
    if spec["type"] == "builtins.list":
        return children
    keys = spec["context"]
    if isinstance(keys, str) and keys.startswith("["):
        keys = json.loads(keys)
        if len(keys) == 2 and all(isinstance(part, list) for part in keys):
            keys = keys[0]  # A dataclass lists its fields, and then those that are None.
        if len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
            return dict(zip(keys, children, strict=True))
    return tuple(children)
