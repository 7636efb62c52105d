"""A valid kernel compiles at every level, even one that no `nn` op would give."""

import numpy as np
import pytest
from gpu_schedule_cases import H100
from ir_text import assert_close, kernels, normal, on_machine, one_kernel, optimized

import nnopt
from nnopt.lowering.schedules.gpu.attention import schedule_attention
from nnopt.lowering.schedules.gpu.fallback import bind_threads
from nnopt.lowering.schedules.gpu.limits import can_run
from nnopt.lowering.schedules.gpu.plan import GpuPlan
from nnopt.lowering.schedules.primitives.core import ScheduleState

SIZE = 239
X = normal(SIZE, SIZE)
FILL = f"loop.for [a < {SIZE}, b < {SIZE}] {{ %v = loop.load %x[a, b] loop.store %v, %out[a, b] }}"
PRODUCT = """%sum = loop.reduce add [k < DEPTH] : f32 {
    %left = loop.load %x[i, k]
    %right = loop.load %x[k, j]
    %term = loop.compute mul %left, %right : f32
    loop.yield %term
}"""

CASES = {
    "triangular loop": (
        f"loop.for [i < {SIZE}, j < i + 1] {{ %y = loop.load %x[j, i] loop.store %y, %out[i, j] }}",
        np.tril(X.T) + np.triu(X, 1),
    ),
    "triangular loop over one layout": (
        f"""loop.for [i < {SIZE}, j < i + 1] {{
          %y = loop.literal 0.0 : f32
          loop.store %y, %out[i, j]
        }}""",
        np.triu(X, 1),
    ),
    "prefix sums": (
        f"""loop.for [i < {SIZE}, j < {SIZE}] {{
          %sum = loop.reduce add [k < j + 1] : f32 {{ %y = loop.load %x[k, i] loop.yield %y }}
          loop.store %sum, %out[i, j]
        }}""",
        np.cumsum(X, 0).T,
    ),
    "causal product": (
        f"""loop.for [i < {SIZE}, j < {SIZE}] {{
          {PRODUCT.replace("DEPTH", "i + 1")}
          loop.store %sum, %out[i, j]
        }}""",
        np.tril(X) @ X,
    ),
    "product added in place": (
        f"""loop.for [i < {SIZE}, j < {SIZE}] {{
          {PRODUCT.replace("DEPTH", str(SIZE))}
          %old = loop.load %out[i, j]
          %new = loop.compute add %old, %sum : f32
          loop.store %new, %out[i, j]
        }}""",
        X + X @ X,
    ),
    "reduction outside every loop": (
        f"""%top = loop.reduce max [k < {SIZE}] : f32 {{ %y = loop.load %x[0, k] loop.yield %y }}
        loop.for [i < {SIZE}, j < {SIZE}] {{ loop.store %top, %out[i, j] }}""",
        np.full_like(X, X[0].max()),
    ),
    "loop without axes": (
        "loop.for [] { %y = loop.load %x[0, 0] loop.store %y, %out[0, 0] }",
        X,
    ),
}


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("name", CASES)
def test_kernel(name, level):
    body, expected = CASES[name]
    buffers = [f"%{buffer}: f32[{SIZE}, {SIZE}]" for buffer in ("x", "out")]
    assert_close(
        nnopt.compile(one_kernel(buffers, f"{FILL} {body}"), level, threads=2)(X), expected
    )


@pytest.mark.parametrize("first", ["nothing", "gpu rules", "cpu rules"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_has_a_gpu_schedule(name, first):
    body, expected = CASES[name]
    buffers = [f"%{buffer}: f32[{SIZE}, {SIZE}]" for buffer in ("x", "out")]
    module = one_kernel(buffers, f"{FILL} {body}")
    if first != "nothing":
        module = on_machine(module, H100) if first == "gpu rules" else module
        module = optimized(module, "schedule,apply-schedules")
    bind_threads(module, H100)
    module.verify()
    (kernel,) = kernels(module)
    assert "block(" in kernel.scheduled.text and can_run(kernel, H100)
    assert_close(nnopt.compile(module, 0)(X), expected)


def test_loops_that_only_look_like_attention_get_no_attention_schedule():
    def fill(*axes):
        extents, column = ", ".join(f"{x} < 16" for x in axes), axes[-1]
        store = f"loop.store %{column}, %out[n, {axes[0]}, {column}]"
        return f"loop.for [{extents}] {{ %{column} = loop.literal 1.0 : f32 {store} }}"

    steps = f"loop.for [s < 2 ordered] {{ {fill('d', 'e')} {fill('f')} {fill('g', 'h')} }}"
    body = f"loop.for [n < 2] {{ {fill('a')} {fill('b', 'c')} {steps} {fill('i', 'j')} }}"
    module = on_machine(one_kernel(["%x: f32[1]", "%out: f32[2, 16, 16]"], body), H100)
    (nest,) = kernels(module)[0].body.block.ops
    plan = GpuPlan(ScheduleState(kernels(module)[0], {}), H100)
    assert not schedule_attention(plan, nest) and not plan.steps
