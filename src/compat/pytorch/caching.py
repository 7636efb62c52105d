"""Keeping ONNX exports in the compile cache, under a description of the graph that was exported."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nnopt.cache.entries import ModelCache
from nnopt.options import Options
from nnopt.sources import Serialized
from nnopt.sources.resolved import resolve

_OWN_NAMESPACES = ("aten", "prims", "higher_order")
_OWN_MODULES = ("torch", "_operator", "math")
_LITERALS = (bool, int, float, complex, str, type(None), type(...))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Indescribable(Exception):
    """The graph's meaning rests on something that its text does not show."""


def remembered(module: torch.fx.GraphModule, facts: object, work_out: Callable[[], Any]) -> Any:
    """Cache JSON data that follows from a graph and other facts, if the graph has a sound key.

    One with a custom operator has none, as the operator's decomposition may be edited.
    """
    try:
        text = ascii((torch.__version__, torch.get_default_dtype(), facts, *_described(module)))
    except _Indescribable:
        return work_out()
    cache = ModelCache(resolve(Serialized(text.encode())), Options.from_keywords(threads=1))
    return cache.remember("PyTorch export", work_out)


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decoded(text: str) -> bytes:
    return base64.b64decode(text)


def _described(module: torch.fx.GraphModule) -> Iterator[object]:
    for node in module.graph.nodes:
        arguments = torch.fx.node.map_aggregate((node.args, node.kwargs), _argument)
        yield node.op, node.name, arguments
        if node.op == "placeholder":
            value = node.meta.get("val")
            yield (value.dtype, value.shape, value.stride()) if torch.is_tensor(value) else value
        elif node.op == "get_attr":
            if not isinstance(inner := getattr(module, node.target, None), torch.fx.GraphModule):
                raise _Indescribable
            yield list(_described(inner))
        elif node.op != "output":
            yield _operator(node.target)


def _argument(value: object) -> object:
    if isinstance(value, torch.fx.Node):
        return "%", value.name
    return value if isinstance(value, _LITERALS + _TORCH_LITERALS) else _operator(value)


def _operator(target: Any) -> str:
    if isinstance(target, torch._ops.OperatorBase):
        if target.namespace in _OWN_NAMESPACES:
            return f"{target.namespace} {target}"
    elif getattr(target, "__module__", None) in _OWN_MODULES and hasattr(target, "__name__"):
        return f"{target.__module__}.{target.__name__}"
    raise _Indescribable
