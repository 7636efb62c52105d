"""PTX that ptxas assembles, and the checks that keep LLVM from ending the process."""

import re

import gpu_tile_cases as tiles
import pytest
from gpu_host import lowered
from gpu_schedule_cases import CASES
from ir_text import parse, tensor, traced
from ptxas import assemble

import nnopt
from bench.models import BENCHMARKED, MODELS
from nnopt.dialects import gpux, storage
from nnopt.targets.gpu.devices import MULTIPROCESSORS
from nnopt.targets.nvptx import ARCHITECTURES, ptx_text

USUAL = ("sm_80", "sm_90")


def assembled(module, architecture):
    """Every kernel that the program launches must have an `.entry` that ptxas compiled."""
    ptx = ptx_text(module, architecture)
    usage = assemble(ptx, architecture)
    launched = {op.callee.data for op in module.walk() if isinstance(op, gpux.LaunchOp)}
    assert launched and launched == set(re.findall(r"\.visible \.entry (\w+)", ptx)) == set(usage)
    return usage


def assert_all_in_registers(usage):
    assert {name: x for name, x in usage.items() if x.spilled_bytes or x.stack_bytes} == {}


def benchmark(name, architecture):
    quick = (name, architecture) in (("resnet18", "sm_90"), ("minilm", "sm_80"))
    return pytest.param(name, architecture, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "sm"), [benchmark(x, sm) for x in BENCHMARKED for sm in USUAL])
def test_the_benchmark_models_assemble_and_do_not_spill(name, sm):
    """Each architecture has its own number of processors, and so its own tiles."""
    model = MODELS[name]
    module = lowered(nnopt.load(model.path(), shapes=model.shapes), 3, f"cuda:{sm}")
    assert_all_in_registers(assembled(module, sm))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "target"),
    [(0, "cuda:sm_80"), (1, "cuda:sm_80"), (3, "cuda:sm_90:tf32"), (3, "cuda:sm_90")],
)
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_other_levels_symbolic_sizes_and_tf32(name, level, target):
    usage = assembled(lowered(nnopt.load(MODELS[name].path()), level, target), "sm_90")
    if level == 3:
        assert_all_in_registers(usage)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_schedule_assembles_and_does_not_spill(case):
    module = lowered(case.scheduled())
    for architecture in USUAL:
        assert_all_in_registers(assembled(module, architecture))


def test_a_large_product_loads_vectors_and_keeps_its_sums_in_registers():
    module = traced(lambda a, b: a @ b, tensor(4096, 4096), tensor(4096, 4096))
    ptx = ptx_text(module := lowered(module, 3, "cuda:sm_90"), "sm_80")
    assert_all_in_registers(assembled(module, "sm_80"))
    ptx = ptx.replace(".f32", ".b32")  # LLVM 20 gives its loads a type.
    assert set(re.findall(r"(?:ld|st)\.(?:global|shared)\S*", ptx)) >= {"ld.global.v4.b32"}
    assert not re.search(r"ld\.(global|shared)\.b32|(div|rem)\.[su]64", ptx)


def test_the_next_tiles_are_loaded_before_the_barrier_and_cannot_be_moved_past_it():
    module = traced(lambda a, b, c: a @ b + c, *[tensor(2048, 2048)] * 3)
    ptx = ptx_text(lowered(module, 3, "cuda:sm_90"), "sm_90")
    (body,) = re.findall(r"(?s)\tbar\.sync\s+0;(.*?)\sbra", ptx)
    assert "fma" in body and "ld.global" not in body
    # Only the epilogue's operand is read as a constant, which ptxas may load wherever it likes.
    assert "ld.global.v4" in ptx and "ld.global.nc.v4" in ptx


def test_tf32_is_rounded_by_one_instruction_where_there_is_one():
    module = lowered(CASES["matmul_tf32"].scheduled())
    found = [set(re.findall(r"cvt\.(\w+)\.tf32", ptx_text(module, x))) for x in USUAL]
    assert found == [{"rna"}, {"rn"}]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(784, 32, 192), (50_001, 8, 1021)])
def test_a_ragged_product_of_one_step_takes_few_registers(rows, depth, columns):
    module = traced(lambda a, b: a @ b, tensor(rows, depth), tensor(depth, columns))
    assert_all_in_registers(usage := assembled(lowered(module, 3, "cuda:sm_90"), "sm_90"))
    assert max(x.registers for x in usage.values()) <= 128


def test_float_arithmetic_is_rounded_in_a_way_that_ptxas_must_keep():
    """It would contract a plain `mul.f32` and `add.f32`, but not those marked `.rn`."""
    module = traced(lambda a, b: (a * b + a) / b, tensor(3), tensor(3))
    found = re.findall(
        r"\t((?:add|mul|div|fma|mad)\S*\.f32)", ptx_text(lowered(module, 1), "sm_80")
    )
    assert found == ["mul.rn.f32", "add.rn.f32", "div.rn.f32"]


def test_every_architecture_of_the_target_has_ptx():
    assert set(ARCHITECTURES) == {f"sm_{number}" for number in MULTIPROCESSORS}
    module = lowered(CASES["softmax_teams"].scheduled())
    for architecture in ARCHITECTURES:
        assert f".target {architecture}\n" in (ptx := ptx_text(module, architecture))
        # ptxas has dropped the oldest chips, but takes their PTX for newer ones.
        assert assemble(ptx, architecture if int(architecture[3:]) >= 75 else "sm_75")


def test_an_unknown_architecture_is_an_error():
    with pytest.raises(nnopt.Error, match="unknown GPU 'sm_13'"):
        ptx_text(lowered(CASES["row_maximum"].scheduled()), "sm_13")


def test_more_shared_memory_than_an_older_chip_has_is_an_error():
    with tiles.case_with(tiles.largest_in_shared_memory(), tiles.product, 1) as case:
        module = lowered(case.scheduled())
    with pytest.raises(nnopt.Error, match=r"more shared memory.*again for sm_61"):
        ptx_text(module, "sm_61")


def test_tensor_cores_on_an_older_chip_are_an_error():
    with pytest.raises(nnopt.Error, match="needs sm_80; lower the model again for sm_75"):
        ptx_text(lowered(CASES["matmul_tf32"].scheduled()), "sm_75")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("llvm.fabs.f32", "llvm.exp.f32", "calls llvm.exp.f32, which PTX does not have"),
        ("@abs_0", '@"abs.0"', "not a GPU's function"),
    ],
)
def test_what_nvptx_cannot_compile_is_an_error(old, new, message):
    host, code = storage.to_text(lowered(traced(abs, tensor(3)))).split("\n", 1)
    text = host.replace(old, new.replace('"', "\\22")) + code.replace(old, new)
    with pytest.raises(nnopt.Error, match=message):
        ptx_text(parse(text), "sm_80")
