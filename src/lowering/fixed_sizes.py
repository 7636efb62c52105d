"""The checks for targets that plan all their memory ahead, and so must know every size."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from nnopt.abi import State, TensorSpec
from nnopt.dialects import loop
from nnopt.errors import ModelError, UnsupportedError
from nnopt.lowering.manifest import manifest_of


def require_fixed_inputs(inputs: Sequence[TensorSpec], states: Sequence[State]) -> None:
    fed = {state.input for state in states}
    for spec in sorted(inputs, key=lambda spec: spec.name in fed):
        for size in spec.shape:
            if isinstance(size, str) and spec.name in fed:
                raise UnsupportedError(
                    f"the state '{spec.name}' grows along '{size}', but a C library, a board or "
                    "--memory plans all memory ahead; export the model with a cache of fixed size"
                )
            if isinstance(size, str):
                raise UnsupportedError(
                    f"input '{spec.name}' has the dynamic dimension '{size}', but a C library, a "
                    f"board or --memory plans all memory ahead; fix it with --dim {size}=1 or "
                    "--shape (in Python, dims= or shapes=)"
                )


def require_fixed_sizes(program: loop.ProgramOp) -> None:
    manifest = manifest_of(program)
    require_fixed_inputs(manifest.inputs, manifest.states)
    for op in program.walk():
        if isinstance(op, loop.BindOp) and not loop.is_band_number(op):
            place = op.message.data.rpartition(": ")[0].removesuffix(" (nn.bind)") or op.sym.data
            raise UnsupportedError(
                f"{place}: a size comes from data, but a C library, a board or --memory has no "
                "heap; end the model before that node with --outputs, or build a plain .nnx file"
            )
        if isinstance(op, loop.AssignOp | loop.ResizeOp):
            raise UnsupportedError(
                f"{_loop_after(op)} changes the size of a tensor or a list as it runs, but a C "
                "library, a board or --memory has no heap; give the loop a constant count and "
                "no other way to stop, or build a plain .nnx file"
            )
        if isinstance(op, loop.RequireOp) and op.parent is program.body.block and op.zero.data != 0:
            raise ModelError(op.message.data)


def _loop_after(op: Operation) -> str:
    """Names the loop that an op prepares for, by the first source node in it."""
    following: Operation | None = op
    while following is not None and not isinstance(following, loop.RepeatOp | loop.WhileOp):
        following = following.next_op
    calls = (x for x in (following.walk() if following else ()) if isinstance(x, loop.CallOp))
    nodes = (name for call in calls for record in call.ops.value for name in record["sources"])
    return next((f"the loop around node '{name}'" for name in nodes), "a loop")
