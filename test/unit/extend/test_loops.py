"""Kernel passes, schedule primitives and schedule rules from outside nnopt."""

import pickle
import re

import pytest
from onnx_graph import Graph, f32, small_cnn
from oracles import assert_same, run_onnxruntime

import nnopt
import nnopt.testing
from nnopt.dialects import storage
from nnopt.extend import (
    Block,
    InsertPoint,
    KernelPass,
    Rewriter,
    ScheduleRule,
    define_primitive,
    index,
    loop,
)

STEPS = "tile(m, n, 4, 16), reverse(m_out), reverse(k), vectorize(n_in, 8)"


def dense(rows="rows"):
    g = Graph()
    x = g.input("x", g.normal(7, 9), [rows, 9])
    g.output("y", "Relu", g.op("MatMul", x, g.normal(9, 21), name="layer"))
    return g


def check(model, g):
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    return model


def test_the_analysis_finds_the_strided_load(load_example, capsys):
    load_example("kernel_passes.py")
    nnopt.optimize(nnopt.load(dense().model()), "fuse,report-strides")
    assert re.fullmatch(r"layer, \w+: stride 21 along k\n", capsys.readouterr().err)


def test_the_rewrite_gives_the_same_bits(load_example):
    load_example("kernel_passes.py")
    g = Graph()
    x = g.input("x", g.normal(50) * f32(1e-37))
    for number, divisor in enumerate([-8, 3, 2.0**-130]):
        g.output(f"y{number}", "Div", x, f32(divisor))
    module = nnopt.testing.assert_preserves("exact-reciprocal", g.model(), must_change=True)
    text = storage.to_text(module)
    assert (text.count("compute div"), text.count("literal")) == (2, 3)
    got = nnopt.compile(g.model()).run(g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds), rtol=0, atol=0)


def test_a_kernel_pass_adds_a_loop():
    class ClearFirstRow(KernelPass):
        name = "clear-first-row"

        def transform(self, kernel, calls):
            (store,) = [op for op in kernel.walk() if isinstance(op, loop.StoreOp)]
            kind = loop.buffer_type(store.buffer)
            zero = loop.LiteralOp.of(0, kind.dtype)
            clear = loop.StoreOp.of(zero.result, store.buffer, [0, index.variable("column")])
            nest = loop.ForOp.of([loop.Axis("column", kind.shape[1])], Block([zero, clear]))
            Rewriter.insert_op([nest], InsertPoint.after(next(kernel.loops())))

    g = dense(7)
    expected = run_onnxruntime(g.model(), g.feeds)
    expected["y"][0] = 0
    model = nnopt.compile(g.model(), passes=["fuse", ClearFirstRow, "schedule"])
    assert_same(model.run(g.feeds), expected)
    with pytest.raises(AssertionError, match="'clear-first-row' changes the model's results"):
        nnopt.testing.assert_preserves(["fuse", ClearFirstRow], g.model())


def test_a_kernel_pass_that_changes_nothing_is_noticed(load_example):
    load_example("kernel_passes.py")
    with pytest.raises(AssertionError, match="changed nothing"):
        nnopt.testing.assert_preserves("exact-reciprocal", dense().model(), must_change=True)


def test_a_kernel_pass_that_lacks_its_method_is_explained():
    with pytest.raises(nnopt.UsageError, match="needs a method called transform"):
        nnopt.compile(dense().model(), passes=[type("Empty", (KernelPass,), {"name": "empty"})])


def test_primitives_are_stored_and_need_the_plugin_only_to_compile(
    cli, load_example, forget_plugins, tmp_path
):
    g, plugin = dense(), load_example("tiling.py").__file__
    path = g.save(tmp_path / "dense.onnx")
    text = cli(path, "-O2", "--emit", "loop", "--schedule", f"layer={STEPS}").out
    assert f"scheduled [{STEPS}]" in text and "8 - k" in text  # The option wins over the rule.
    cli(path, "-O2", "--emit", "loop", "--schedule", f"layer={STEPS}", "-o", "loops.mlir")
    model = check(nnopt.compile(path, schedules={"layer": STEPS}), g)
    model.save("dense.nnx")
    forget_plugins()
    check(pickle.loads(pickle.dumps(model)), g)
    check(nnopt.load_compiled("dense.nnx"), g)
    check(nnopt.compile("loops.mlir"), g)
    cli("run", "dense.nnx")
    assert "load that with --plugin" in cli("profile", "dense.nnx", status=2).err
    cli("profile", "dense.nnx", "--plugin", plugin)


def test_an_edited_primitive_is_not_answered_from_the_cache(forget_plugins, tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "1G")
    path, counts = dense().save(tmp_path / "dense.onnx"), []
    for factor in (2, 2, 3):
        (tmp_path / "p.py").write_text(
            "from nnopt.extend import define_primitive\n@define_primitive\n"
            f"def cut(state, a: str): state.step('split', a, {factor}, 'o', 'i')"
        )
        forget_plugins()
        nnopt.load_plugin(tmp_path / "p.py")
        nnopt.compile(path, schedules={"layer": "cut(n)"})
        counts.append(len([*tmp_path.rglob("*.entry")]))
    assert 0 < counts[0] == counts[1] < counts[2]


def test_mistakes_in_a_primitive_are_explained(load_example):
    load_example("tiling.py")

    @define_primitive
    def broken(state, name: str):
        state.axis(name).size  # noqa: B018

    @define_primitive
    def dropping(state, name: str):
        state.replace_axes([name], [loop.Axis("other", 3)])

    for steps, message in {
        "tile(m, k, 2, 2)": r"tile\(m, k, 2, 2\): the axes must belong to one loop",
        "tile(m, n)": r"expected tile\(row, column, height, width\)",
        "reverse(nothing)": "there is no axis nothing",
        "broken(n)": r"AttributeError.*\(test_loops.py:\d+\)",
        "dropping(n)": r"invalid kernel: no loop .* axis n \(test_loops.py:\d+\)",
        "tiles(m)": "the primitives are .*tile, reverse",
    }.items():
        with pytest.raises(nnopt.ModelError, match=message):
            nnopt.compile(dense().model(), schedules={"layer": steps})

    def split(state): ...
    def untyped(state, axis): ...

    with pytest.raises(nnopt.UsageError, match="'split' is built in"):
        define_primitive(split)
    with pytest.raises(nnopt.UsageError, match="'axis' must be positional, and annotated"):
        define_primitive(untyped)


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"threads": 2}, "rows"), ({"memory": "l1=512,l2=64K"}, 7), ({"tune": 0.01}, 7)],
    ids=str,
)
def test_the_rule_takes_products(cli, load_example, tmp_path, options, rows):
    load_example("tiling.py")
    g = dense(rows)
    flags = [x for name, value in options.items() for x in (f"--{name}", value)]
    assert "tile(" in cli(g.save(tmp_path / "m.onnx"), "-O2", "--emit", "loop", *flags).out
    check(nnopt.compile(g.model(), **options), g)


def test_the_rule_suits_convolutions_too(load_example):
    load_example("tiling.py")
    check(nnopt.compile((g := small_cnn()).model()), g)


def test_a_rule_for_a_gpu():
    class OneThreadEach(ScheduleRule):
        name = "one-thread-each"

        def schedule_for_gpu(self, plan, nest):
            plan.step("merge", *nest.names, "everything")
            plan.launch("everything")
            return True

    g, passes = dense(), ["fuse", OneThreadEach, "schedule"]
    nnopt.optimize(module := nnopt.load(g.model()), passes, target="opencl")
    assert "merge(m, n, everything)" in storage.to_text(module)
    try:
        check(nnopt.compile(g.model(), target="opencl", passes=passes), g)
    except nnopt.DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda plan: plan.step("unroll", "z"), r"'mine' .* no axis z.*\(test_loops.py:\d+\)"),
        (lambda plan: plan.size("z"), r"no axis z.*\(test_loops.py:\d+\)"),
        (lambda plan: plan.step("parallel", "n") or True, r"\[parallel\(n\)\] is illegal"),
        (lambda plan: plan.step("unroll", "n"), "must return True or False, not None"),
    ],
)
def test_a_mistake_in_a_rule_is_an_error(rule, message):
    members = {"name": "mine", "schedule": lambda self, plan, nest: rule(plan)}
    with pytest.raises(nnopt.UsageError, match=message):
        nnopt.compile(dense().model(), passes=[type("Mine", (ScheduleRule,), members)])


def test_a_rule_that_declines_leaves_no_steps():
    class Timid(ScheduleRule):
        name = "timid"

        def schedule(self, plan, nest):
            plan.step("split", nest.names[-1], 2, "outer", "inner")
            plan.step_or_decline("unroll", "nothing")
            return True

    texts = []
    for passes in (["fuse", Timid, "schedule"], "fuse,schedule"):
        nnopt.optimize(module := nnopt.load(dense().model()), passes)
        texts.append(storage.to_text(module))
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "definition",
    [
        "@define_primitive\ndef mine(state): pass",
        "@define_op()\nclass A(nn.UnaryOp):\n name = 'my.mine'\n def scalar(self, x): return x",
        "class A{n}(GraphPass):\n name = 'mine'\n def transform(self, graph): pass",
    ],
    ids=["primitive", "op", "pass"],
)
def test_a_name_is_defined_once_but_a_plugin_may_be_reloaded(forget_plugins, tmp_path, definition):
    def load(name, *numbers):
        lines = [definition.replace("{n}", str(n)) + f"  # {n}" for n in numbers]
        (tmp_path / name).write_text("\n".join(["from nnopt.extend import *", *lines]))
        nnopt.load_plugin(tmp_path / name)
        nnopt.optimize(nnopt.load(dense().model()), "fold")

    load("a.py", 1)
    load("a.py", 2)
    with pytest.raises(nnopt.UsageError, match=r"mine' is defined .*a\.py"):
        load("b.py", 3)
    forget_plugins()
    with pytest.raises(nnopt.UsageError, match="mine' is defined twice"):
        load("c.py", 1, 2)
