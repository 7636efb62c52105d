"""The pass `merge-constants`. Passes convert the weights of each layer apart, even shared ones."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass


@dataclass(frozen=True)
class MergeConstantsPass(StagePass):
    """Keep one of each set of equal constants, so that an unrolled network's weights fit flash."""

    name = "merge-constants"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, earlier = loop.ProgramOp.within(op).body.block, dict[Hashable, loop.ConstantOp]()
        for constant in [x for x in block.ops if isinstance(x, loop.ConstantOp)]:
            key = constant.result.type, constant.value.data.array.tobytes()
            if (first := earlier.setdefault(key, constant)) is not constant:
                constant.result.replace_all_uses_with(first.result)
                block.erase_op(constant)
