"""The host part of the `llvm` stage is the manifest, the list of weights and a GPU's launches.

LLVM has no use for it, and `mlir-translate` refuses our dialects. So in text it is one string
attribute, which holds a module of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from xdsl.dialects.builtin import ModuleOp, StringAttr

from nnopt.dialects import loop
from nnopt.dialects.functions import modules_in
from nnopt.dialects.stages import Stage

HOST_ATTRIBUTE = "nnopt.host"


@contextmanager
def host_part_quoted(module: ModuleOp) -> Iterator[None]:
    with ExitStack() as undo:
        for part in modules_in(module):
            launches = [op for op in part.ops if isinstance(op, loop.ProgramOp)]
            ours = {k: x for k, x in part.attributes.items() if not k.startswith("llvm.")}
            if Stage.of(part) == Stage.LLVM and (launches or ours):
                host = ModuleOp(map(part.body.block.detach_op, launches), ours)
                theirs = {k: x for k, x in part.attributes.items() if k not in ours}
                part.attributes = {**theirs, HOST_ATTRIBUTE: StringAttr(str(host))}
                undo.callback(_join, part, host)
        yield


def unquote_host_part(module: ModuleOp, parse: Callable[[str], ModuleOp]) -> None:
    for part in modules_in(module):
        if isinstance(quoted := part.attributes.get(HOST_ATTRIBUTE), StringAttr):
            _join(part, parse(quoted.data))


def _join(module: ModuleOp, host: ModuleOp) -> None:
    del module.attributes[HOST_ATTRIBUTE]
    module.attributes |= host.attributes
    module.body.block.add_ops(map(host.body.block.detach_op, list(host.ops)))
