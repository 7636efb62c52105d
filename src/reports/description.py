"""A compiled program as plain data: its kernels, its memory and its source nodes.

All of it comes from the manifest. One that was read from IR text tells less, and what it lacks is
None or empty here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

from nnopt.abi import KernelCall, Manifest
from nnopt.dialects import index
from nnopt.dialects.index import Index
from nnopt.reports.explanation import Explanation
from nnopt.reports.node_mapping import trace_nodes
from nnopt.reports.sizes import Size, Sizes, plain
from nnopt.support.serialization import to_json

Plain: TypeAlias = dict[str, Any]

ROW_MAJOR = "row-major"

_SIZE_LISTS = ("pads", "counted_pads", "starts", "sizes", "values")
_READS_IN_PART = ("gather", "slice")
_KEEPS_NO_LAYOUT = ("transpose", "reshape", "matmul", "scaled_matmul", "gather")
_CONV_PARTS = ("conv_fallback", "block_energy", "block_floor", "range_check", "winograd_")
_INT16_PRODUCTS = {"scaled_conv": "conv", "scaled_matmul": "matmul", "crossed_matmul": "matmul"}
_MAIN_OPS = (
    *("conv_transpose", "conv", "matmul", "packed_matmul", "softmax", "layer_norm"),
    *("log_softmax", "rms_norm", "extremes"),
    *("max_pool", "average_pool", "reduce", "gather", "scatter", "cumulative"),
)


def describe(manifest: Manifest, sizes: Sizes | None = None) -> Plain:
    return _Describer(manifest, sizes or Sizes()).program()


class _Describer:
    def __init__(self, manifest: Manifest, sizes: Sizes) -> None:
        self._manifest, self._sizes = manifest, sizes
        self._explanation = Explanation.of(manifest)
        self._buffers = self._explanation.buffers
        self._homes = {
            op["value"]: (number, op)
            for number, call in enumerate(manifest.kernels)
            for op in call.ops
            if "value" in op
        }
        self._layouts: dict[int, str] = {}
        self._writers: dict[int, int] = {}

    def program(self) -> Plain:
        manifest, explanation = self._manifest, self._explanation
        kernels = [self._kernel(number, call) for number, call in enumerate(manifest.kernels)]
        nodes = trace_nodes(manifest, explanation)
        for node in nodes:
            if node.fate != "computed" and node.kernels:
                for key in ("sources", "absorbed"):
                    kernels[node.kernels[0]][key].append(node.name)
        weights = [self._buffer(x) for x in self._buffers if x["kind"] == "weight"]
        needs = (self._sizes[kernel["scratch"]] for kernel in explanation.kernels.values())
        scratch = reduce(index.maximum, [0, *needs])
        return {
            "inputs": to_json(manifest.in_model_order(manifest.inputs)),
            "outputs": to_json(manifest.in_model_order(manifest.outputs)),
            "states": to_json(manifest.states),
            "symbols": [*manifest.symbols, *manifest.data_dependent_symbols],
            "kernels": kernels,
            "nodes": [node.plain() for node in nodes],
            "int16_layers": _int16_layers(kernels),
            "operations": self._total([kernel["operations"] for kernel in kernels]),
            "weights": weights,
            "weight_bytes": sum(x["bytes"] for x in weights) if manifest.explanation else None,
            "activations": [self._buffer(x) for x in self._buffers if "first" in x],
            "peak_activation_bytes": self._size(explanation.arena),
            "scratch_bytes": plain(scratch) if manifest.explanation else None,
            "memory": explanation.memory,
            "quantization": explanation.quantization,
        }

    def _kernel(self, number: int, call: KernelCall) -> Plain:
        ops = [self._op(op) for op in call.ops]
        code = self._explanation.kernels.get(call.name, {})
        layouts = (op["layout"] for op in reversed(ops) if op.get("layout", ROW_MAJOR) != ROW_MAJOR)
        main = _main_op(call)
        own = [name for op in ops if op.get("op") == main for name in op["sources"]]
        return {
            "index": number,
            "name": call.name,
            "op": main,
            "node": next(iter(own or call.sources), None),
            "sources": list(call.sources),
            "absorbed": [],
            "ops": ops,
            "layout": next(layouts, ROW_MAJOR),
            "schedule": code.get("schedule", []),
            "slow": code.get("slow", []),
            "tiles": code.get("tiles"),
            "operations": self._total([op.get("operations") for op in ops] or [None]),
            **self._traffic(number, call),
            "not_fused": self._not_fused(number, call),
            "ir": code.get("listing"),
        }

    def _op(self, record: Mapping[str, Any]) -> Plain:
        op = {key: _as_json(value) for key, value in record.items()}
        op |= {
            key: self._sizes.shape(op[key])
            for key in _SIZE_LISTS
            if key in op and _is_shape(op[key])
        }
        op["operations"] = self._size(record.get("operations"))
        if not (value := self._explanation.value_of(record)):
            return op
        operands = [
            {**self._tensor(x), **{key: x[key] for key in ("value", "constant") if key in x}}
            for x in value["operands"]
        ]
        layout = self._layouts[op["value"]] = self._layout(op, len(value["shape"]), operands)
        encoding = _as_json(value.get("encoding", {}))
        return {**op, **encoding, **self._tensor(value), "layout": layout, "operands": operands}

    def _layout(self, op: Plain, rank: int, operands: Sequence[Plain]) -> str:
        """A window op states an image's layout, and ops that keep the axes pass it on."""
        space = "DHW"[-(rank - 2) :] if 2 < rank <= 5 else "..."
        if "strides" in op or op["op"] == "winograd_output":
            return f"N{space}C" if op.get("channels_last") or "tile" in op else f"NC{space}"
        alike = [x["value"] for x in operands if "value" in x and len(x["shape"]) == rank]
        if op["op"] in _KEEPS_NO_LAYOUT or not alike:
            return ROW_MAJOR
        return self._layouts.get(alike[0], ROW_MAJOR)

    def _traffic(self, number: int, call: KernelCall) -> Plain:
        if not self._explanation.calls:
            return {"inputs": [], "output": None, "bytes": None, "after": [], "within": []}
        site = self._explanation.calls[number]
        args = []
        for buffer, shape in zip(site["buffers"], site["shapes"], strict=True):
            found = self._buffers[buffer]
            named = {key: found[key] for key in ("kind", "name") if key in found}
            args.append({**named, **self._tensor({**found, "shape": shape})})
        used = dict.fromkeys(site["buffers"])
        total = index.total(self._sizes.bytes(self._buffers[buffer]) for buffer in used)
        after = sorted({self._writers[x] for x in site["buffers"][:-1] if x in self._writers})
        self._writers.update(dict.fromkeys(site["buffers"][-1:], number))
        return {
            "inputs": args[:-1],
            "output": args[-1] if args else None,
            "bytes": plain(total - self._unread(number, call)),
            "after": after,
            "within": site["within"],
            **({"bands": self._size(site["bands"])} if "bands" in site else {}),
        }

    def _unread(self, number: int, call: KernelCall) -> Index:
        """Returns the bytes that the kernel skips in tensors such as an embedding table."""
        taken: dict[str, Index] = defaultdict(int)
        whole: dict[str, Index] = {}
        for op in call.ops:
            value = self._explanation.value_of(op)
            for position, operand in enumerate(value.get("operands", ())):
                is_inside = self._homes.get(operand.get("value"), (None,))[0] == number
                if not is_inside and operand["shape"]:
                    key = repr([operand.get(x) for x in ("value", "constant", "dtype", "shape")])
                    whole[key] = self._sizes.bytes(operand)
                    picks = position == 0 and op["op"] in _READS_IN_PART
                    taken[key] += self._sizes.bytes(value) if picks else whole[key]
        return index.total(index.maximum(whole[key] - taken[key], 0) for key in whole)

    def _not_fused(self, number: int, call: KernelCall) -> list[Plain]:
        found: dict[int, Plain] = {}
        for op in call.ops:
            for operand in self._explanation.value_of(op).get("operands", ()):
                kernel, producer = self._homes.get(operand.get("value"), (number, op))
                if kernel == number:
                    continue
                reason = operand.get("obstacle", "the pass 'fuse' did not run")
                if operand.get("through_view"):
                    reason = f"the reshape between them stays a view, since {reason}"
                found[operand["value"]] = {
                    "kernel": kernel,
                    "op": producer["op"],
                    "sources": producer["sources"],
                    "reader": op["op"],
                    "reader_sources": op["sources"],
                    "reason": reason,
                }
        return list(found.values())

    def _buffer(self, buffer: Plain) -> Plain:
        place = {"offset": self._size(buffer["offset"])} if "offset" in buffer else {}
        rest: Plain = {key: buffer[key] for key in ("name", "first", "last") if key in buffer}
        return {**rest, **self._tensor(buffer), "bytes": plain(self._sizes.bytes(buffer)), **place}

    def _tensor(self, tensor: Plain) -> Plain:
        return {"dtype": tensor["dtype"], "shape": self._sizes.shape(tensor["shape"])}

    def _size(self, size: Size | None) -> Size | None:
        return None if size is None else plain(self._sizes[size])

    def _total(self, sizes: Sequence[Size | None]) -> Size | None:
        known = [self._sizes[size] for size in sizes if size is not None]
        return plain(index.total(known)) if len(known) == len(sizes) else None


def _int16_layers(kernels: Sequence[Plain]) -> list[str]:
    """Lists the source nodes whose float products run in int16."""
    ops = (op for kernel in kernels for op in kernel["ops"])
    scaled = (op for op in ops if op.get("op") in _INT16_PRODUCTS)
    return list(dict.fromkeys(name for op in scaled for name in op["sources"][:1]))


def _main_op(call: KernelCall) -> str:
    """Returns the op that a kernel's cost counts under. All of Winograd's steps are `conv`."""
    kinds = [str(op.get("op", call.name)) for op in call.ops]
    kinds = [_INT16_PRODUCTS.get(kind, kind) for kind in kinds]
    kinds = ["conv" if kind.startswith(_CONV_PARTS) else kind for kind in kinds]
    if "matmul" in kinds and any(op.get("attention") for op in call.ops):
        return "attention"
    working = [kind for kind, op in zip(kinds, call.ops, strict=True) if op.get("operations")]
    moving = [kind for kind in kinds if kind != "reshape"]
    return next(iter([x for x in _MAIN_OPS if x in kinds] or working or moving), call.name)


def _is_shape(value: object) -> bool:
    """A parameter of a user's op may have the name of a list of sizes, and be something else."""
    return isinstance(value, list) and all(isinstance(x, int) or "@" in str(x) for x in value)


def _as_json(value: Any) -> Any:
    """JSON has no infinity, which is what a max pool pads with."""
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
