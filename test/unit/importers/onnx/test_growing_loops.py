"""Loops that grow tensors and sequences are compiled once, for any number of iterations."""

import numpy as np
import pytest
from engines import ENGINES, check, one_program
from gpu_engines import through_opencl
from growing_loops import CASES, appending, autoregression, first_rows, loop, real
from linalg_trips import exported, run_exported
from onnx_graph import Graph, i64
from oracles import assert_same, ort, run_onnxruntime
from toolchains import make, require_tools

import nnopt
from nnopt.dialects import index, nn
from nnopt.dialects import loop as loops
from nnopt.dialects.stages import Stage
from nnopt.importers.onnx.frontend import OnnxFrontend
from nnopt.options import choose_target
from nnopt.passes.manager import Pipeline

LENGTHS = [{"n": i64(1)}, {"n": i64(150)}]
every_case = pytest.mark.parametrize("build", CASES.values(), ids=CASES)


@every_case
@pytest.mark.parametrize("engine", ["O0", "O3"])
def test_any_length(engine, build):
    check(one_program(ENGINES[engine]), build(), *LENGTHS)


@every_case
def test_the_reference_evaluator(build):
    check(one_program(ENGINES["evaluate"]), build(), {"n": i64(7)})


@every_case
def test_export_to_onnx(build, cli, tmp_path):
    g = build()
    cli(g.save(tmp_path / "model.onnx"), "-O1", "-o", "stored.mlir")
    cli("stored.mlir", "-o", "again.onnx")
    assert_same(*(run_onnxruntime(x, g.feeds) for x in (tmp_path / "again.onnx", g.model())))


@pytest.mark.slow
@every_case
def test_export_to_linalg(build):
    module = nnopt.load((g := build()).model())
    assert_same(
        run_exported(module, exported(module), g.feeds), run_onnxruntime(g.model(), g.feeds)
    )


@pytest.mark.slow
@every_case
def test_opencl(build):
    check(lambda model: through_opencl(nnopt.load(model), 3).run, build(), {"n": i64(40)})


@pytest.mark.slow
@every_case
def test_verify(build):
    g = build()
    assert nnopt.verify(g.model(), inputs=g.feeds, against="onnxruntime")["ok"]


def lowered(g, level=3):
    module = nnopt.load(g.model())
    Pipeline.of(level, choose_target("cpu", 2)).run(module, Stage.LOOP)
    return module


def count_of(kind, module):
    return sum(isinstance(op, kind) for op in module.walk())


@pytest.mark.parametrize(
    "name",
    [
        "tensor_that_reads_its_last_row",
        "list_until_done",
        "pieces_that_data_selects",
        "append_under_a_condition",
        "nested_loops_share_a_list",
        "greedy_decoding",
    ],
)
def test_no_iteration_copies_what_has_grown(name):
    program = loops.ProgramOp.within(module := lowered(CASES[name]()))
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, loops.KernelOp)}
    carried = {x for op in program.walk() if isinstance(op, loops.AssignOp) for x in op.sizes}
    assert carried
    for op in program.walk():
        if not any(isinstance(x, loops.RepeatOp | loops.WhileOp) for x in loops.ancestors(op)):
            continue
        if isinstance(op, loops.CopyOp):
            assert carried.isdisjoint(index.symbols(*loops.buffer_type(op.source).shape))
        if isinstance(op, loops.CallOp) and "concat" in op.callee.data:
            work = index.product(kernels[op.callee.data].extents.values())
            early, late = (index.bind_symbols(work, dict.fromkeys(carried, n)) for n in (1, 999))
            assert index.size_hint(early) == index.size_hint(late)


def test_a_constant_count_is_not_unrolled_and_gives_a_static_shape():
    def module(count):
        autoregression(g := Graph(), i64(count))
        return nnopt.load(g.model())

    short, long = module(3), module(100_000)
    assert count_of(nn.TensorOp, short) == count_of(nn.TensorOp, long)
    assert nn.type_of(nn.Graph.of(long).outputs["y"]).shape == (100_001, 3)


def test_items_that_were_replaced_are_freed():
    g = CASES["caches_in_a_list_are_replaced"]()
    sizes = nnopt.compile(g.model(), 1).measure(g.feeds | {"n": i64(1000)}).sizes
    assert 1000 <= max(sizes.values()) < 10_000  # All the items ever stored have 250,000 rows.


def test_no_iterations():
    for name in ("greedy_decoding", "append_under_a_condition", "placeholder_of_another_rank"):
        check(ENGINES["evaluate"], CASES[name](), {"n": i64(0)})
    model = nnopt.compile((g := CASES["list_until_done"]()).model(), 0)
    with pytest.raises(nnopt.InputError, match="the sequence is empty"):
        model.run(g.feeds | {"n": i64(0)})


def sequence_outputs():
    g = Graph()
    n, x = g.input("n", i64(3)), g.input("x", g.normal(2, 50))
    scalars = appending(g, n, real)
    pieces = appending(g, n, lambda b, i: first_rows(b, x, i, axis=1))
    g.outputs += [scalars, pieces]
    return g


@pytest.mark.parametrize("engine", ["O0", "O3"])
def test_a_sequence_of_any_length_is_an_output(engine, monkeypatch):
    g = sequence_outputs()
    run, session = ENGINES[engine](g.model()), ort.InferenceSession(g.model().SerializeToString())
    for count in (0, 1, 40):
        feeds = g.feeds | {"n": i64(count)}
        for got, expected in zip(run(feeds).values(), session.run(None, feeds), strict=True):
            assert_same(dict(enumerate(got)), dict(enumerate(expected)))
        monkeypatch.setattr(OnnxFrontend, "specialize", None)


def test_verify_compares_a_packed_sequence():
    g = sequence_outputs()
    result = nnopt.verify(g.model(), g.feeds, "onnxruntime", opt_level=0)
    assert result["ok"] and len(result["outputs"]) == 4


def test_pieces_that_differ_on_another_axis_do_not_join():
    g = Graph()
    n, x = g.input("n", i64(1)), g.input("x", g.normal(5, 5))
    items = appending(g, n, lambda b, i: first_rows(b, x, b.op("Add", i, i64(1))))
    g.output("y", "ConcatFromSequence", items, axis=1)
    run = check(ENGINES["O0"], g)
    with pytest.raises(nnopt.InputError, match="the items of the list differ in shape"):
        run(g.feeds | {"n": i64(2)})


def test_a_loop_is_unrolled_if_its_result_must_be_a_constant():
    g = Graph()

    def step(b, i, axes):
        return [b.op("Concat", axes, b.op("Reshape", i, i64([1])), axis=0)]

    (axes,) = loop(g, i64(2), [(i64([3]), np.int64)], step)
    g.output("y", "Unsqueeze", g.input("x", g.normal(2, 3)), axes)
    check(one_program(ENGINES["O0"]), g)


def test_a_list_that_is_only_appended_to_needs_no_heap():
    g = Graph()
    g.output("y", "ConcatFromSequence", appending(g, i64(5000), real), axis=0, new_axis=1)
    module = lowered(g)
    assert not loops.ProgramOp.within(module).data_dependent_symbols
    assert count_of(loops.RepeatOp, module) == 1


def test_a_memory_budget_unrolls_a_constant_count():
    autoregression(g := Graph(), i64(3))
    check(lambda model: nnopt.compile(model, memory="l1=4K,l2=64K").run, g)


def test_a_c_library_unrolls_a_constant_count_or_names_the_loop(cli, tmp_path):
    require_tools("cpu")
    autoregression(g := Graph(), i64(3))
    cli("build", g.save(tmp_path / "short.onnx"), "--format", "c", "--self-test", "-o", "short")
    assert "passed" in make(tmp_path / "short", "run", "PROGRAMS=selftest")
    autoregression(g := Graph(), i64(100_000))
    error = cli(
        "build", g.save(tmp_path / "long.onnx"), "--format", "c", "-o", "long", status=1
    ).err
    assert "the loop around node 'loop0_t0" in error and "no heap" in error
