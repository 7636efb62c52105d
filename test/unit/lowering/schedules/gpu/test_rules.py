"""Which rule each kernel takes, and that its schedule is data that fits the machine.

The values of the same cases are compared in the tests of the host harness and of OpenCL.
"""

from collections import defaultdict
from dataclasses import replace

import pytest
from gpu_schedule_cases import CASES, H100, MODEST, PASSES, TF32
from ir_text import assert_close, kernels, on_machine, optimized, parse, tensor, traced
from oracles import run_onnxruntime

import nnopt
from nnopt.dialects import index, loop
from nnopt.lowering.gpu.accesses import vector_width
from nnopt.lowering.schedules.gpu import limits
from nnopt.lowering.schedules.primitives import editing
from nnopt.machine import GpuMachine

TINY = GpuMachine(1, 3, 40, registers=16)


def schedules(module):
    return " ".join(kernel.scheduled.text for kernel in kernels(module))


def product(machine, rows, depth, columns, dtype="float32"):
    def multiply(a, b):
        return a.cast(tensor().dtype) @ b.cast(tensor().dtype)

    factors = tensor(rows, depth, dtype=dtype), tensor(depth, columns, dtype=dtype)
    return optimized(on_machine(traced(multiply, *factors), machine), PASSES)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_case_takes_its_rule(case):
    text = schedules(case.scheduled())
    assert [step for step in case.steps if step not in text] == []


@pytest.mark.parametrize("machine", [MODEST, TINY], ids=["modest", "tiny"])
@pytest.mark.parametrize("name", ["conv_split_k", "transpose", "long_sum", "attention_ragged"])
def test_small_devices_get_what_they_can_run(name, machine):
    case = replace(CASES[name], machine=machine)
    module, (model, (feeds,)) = case.scheduled(), case.graph()
    for kernel in kernels(module):
        for launch in (op for op in kernel.body.ops if isinstance(op, loop.ForOp)):
            assert launch.axes.data[0].kind == loop.AxisKind.BLOCK
            assert limits.block_threads(launch, kernel.extents) <= machine.max_threads
            assert limits.shared_bytes(launch, kernel.extents) <= machine.shared_bytes
    assert_close(nnopt.compile(module, 0).run(feeds)["y"], run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize("name", ["matmul_symbolic", "softmax_teams", "attention_symbolic"])
def test_a_printed_schedule_gives_the_same_kernel(name):
    chosen = optimized(CASES[name].module(), PASSES.removesuffix(",apply-schedules"))
    direct = optimized(chosen, "apply-schedules")
    printed = optimized(parse(str(chosen)), "apply-schedules")
    assert str(parse(str(printed))) == str(parse(str(direct)))


def test_a_large_result_is_not_sliced_to_even_out_its_last_wave():
    assert "partial" not in schedules(product(replace(H100, processors=108), 4096, 4096, 4096))


def test_a_large_product_has_the_large_tile():
    text = schedules(product(H100, 4096, 4096, 4096))
    assert "split(m, 128, band, row), split(n, 256, panel, column)" in text
    assert "distribute(row, column, 16, 8)" in text and "partial" not in text


def test_a_small_result_is_sliced_until_it_fills_the_device():
    (kernel,) = kernels(product(H100, 49, 4608, 512))
    first, _ = (op for op in kernel.body.ops if isinstance(op, loop.ForOp))
    assert index.product(axis.extent for axis in first.axes.data) >= 0.9 * H100.processors


def test_dynamic_rows_get_a_version_for_few_and_one_for_many():
    (kernel,) = kernels(product(H100, "rows", 768, 768))
    launches = [op for op in kernel.body.ops if isinstance(op, loop.ForOp)]

    def launched(rows):
        grids = ((x for x in op.axes.data if x.kind == loop.AxisKind.BLOCK) for op in launches)
        blocks = (index.product(axis.extent for axis in grid) for grid in grids)
        return {n for n, x in enumerate(blocks) if index.static_size(x, {"rows": rows})}

    assert launched(0) == set() and 0 in launched(1)
    assert launched(1 << 20) == {len(launches) - 1} and launched(1).isdisjoint(launched(1 << 20))


def test_fixed_sizes_get_one_version():
    assert "versions" not in schedules(product(H100, 128, 768, 768))


@pytest.mark.parametrize(
    ("machine", "dtype", "expected"),
    [
        (H100, "float32", False),
        (TF32, "float32", True),
        (H100, "float16", True),
        (replace(TF32, tensor_cores=False), "float16", False),
    ],
)
def test_tensor_cores_take_float32_only_when_asked(machine, dtype, expected):
    assert ("fragments" in schedules(product(machine, 64, 64, 64, dtype))) == expected


def bank_turns(access, kernel):
    """The most words that threads which are served together want from one bank."""
    axes = loop.axes_around(access)
    (thread,) = (axis.name for axis in axes if axis.kind == loop.AxisKind.THREAD)
    itemsize = loop.buffer_type(access.buffer).dtype.itemsize
    size = itemsize * max(vector_width(access, axis) for axis in axes)
    group, banks = 32 // max(size // 4, 1), defaultdict(set)  # Wide loads go in parts of a warp.
    for lane in range(group):
        at = dict.fromkeys(kernel.axes, 0) | {thread: lane}
        start = itemsize * index.substitute(access.offset, at)
        for word in range(start // 4, (start + size + 3) // 4):
            banks[word % 32].add(word)
    return max(map(len, banks.values()))


@pytest.mark.parametrize(
    "sizes",
    [(4096, 4096, 4096), (3136, 64, 256), (784, 1152, 128), (49, 4608, 512), (128, 384, 384)],
)
def test_products_read_shared_memory_without_bank_conflicts(sizes):
    (kernel,) = kernels(product(H100, *sizes))
    allocs = (op.result for op in kernel.walk() if isinstance(op, loop.AllocOp))
    tiles = [x for x in allocs if x.name_hint in ("a_tile", "b_tile")]
    accesses = [op for tile in tiles for op in editing.accesses_to(tile)]
    assert {bank_turns(op, kernel) for op in accesses if isinstance(op, loop.LoadOp)} == {1}
    # No padding suits both the loads and the far fewer stores of rows that are 16 words long.
    assert max(bank_turns(op, kernel) for op in accesses) <= 2


def test_partial_results_are_not_reported_as_a_kernels_output():
    source, _ = CASES["matmul_split_k"].graph()
    (kernel,) = nnopt.inspect(source, target="cuda:sm_90")["kernels"]
    assert kernel["output"]["name"] == "y" and len(kernel["inputs"]) == 4
