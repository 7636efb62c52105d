"""`load`, `optimize`, `evaluate` and `compile`."""

import gc
import os

import pytest
from onnx_graph import small_cnn
from oracles import assert_same, run_onnxruntime
from sklearn.linear_model import LogisticRegression
from xdsl.dialects.builtin import ModuleOp

import nnopt
from nnopt.dialects.storage import to_text

NET = small_cnn()
EXPECTED = run_onnxruntime(NET.model(), NET.feeds)


def op_names(module):
    return [op.name for op in module.walk()]


def test_every_export_exists_and_every_error_is_an_error():
    exports = {name: getattr(nnopt, name) for name in nnopt.__all__}
    assert all(issubclass(x, nnopt.Error) for name, x in exports.items() if name.endswith("Error"))
    assert not hasattr(nnopt, "no_such_thing")


@pytest.mark.parametrize("kind", ["str", "path", "no suffix", "proto", "module"])
def test_kinds_of_source(kind, tmp_path):
    source = {
        "str": str(NET.save(tmp_path / "net.onnx")),
        "path": NET.save(tmp_path / "réseau 1.onnx"),
        "no suffix": NET.save(tmp_path / "net"),
        "proto": NET.model(),
        "module": nnopt.load(NET.model()),
    }[kind]
    assert_same(nnopt.compile(source).run(NET.feeds), EXPECTED)


@pytest.mark.parametrize("source", [None, 3, b"bytes", NET.model().graph], ids=type)
def test_what_is_not_a_source(source):
    with pytest.raises(nnopt.UsageError, match=type(source).__name__):
        nnopt.load(source)


def test_load_gives_a_valid_module_with_no_pass_run():
    module = nnopt.load(NET.model())
    module.verify()
    assert isinstance(module, ModuleOp)
    assert {"nn.conv", "nn.batch_norm", "nn.relu"} <= set(op_names(module))


@pytest.mark.parametrize("passes", ["fuse,fold", "fold, fuse", ["fuse", "fold"]])
def test_optimize_works_in_place(passes):
    module = nnopt.load(NET.model())
    assert nnopt.optimize(module, passes) is None
    assert "nn.batch_norm" not in op_names(module)
    assert_same(nnopt.evaluate(module, NET.feeds), EXPECTED)
    assert_same(nnopt.compile(module).run(NET.feeds), EXPECTED)


def test_an_unknown_pass_leaves_the_module_alone():
    module = nnopt.load(NET.model())
    before = to_text(module)
    with pytest.raises(nnopt.UsageError, match="unknown pass 'fuze'; did you mean 'fuse'"):
        nnopt.optimize(module, "fold,fuze")
    assert to_text(module) == before


def test_optimize_needs_a_module():
    with pytest.raises(nnopt.UsageError, match="module"):
        nnopt.optimize(NET.model(), "fold")


def test_a_lowered_module_compiles_but_has_no_reference():
    module = nnopt.load(NET.model())
    nnopt.optimize(module, "fuse,schedule")
    assert_same(nnopt.compile(module).run(NET.feeds), EXPECTED)
    with pytest.raises(nnopt.Error, match="nn"):
        nnopt.evaluate(module, NET.feeds)


def test_compile_changes_neither_a_module_nor_a_proto():
    proto = small_cnn("batch").model()
    module = nnopt.load(proto)
    text = to_text(module)
    nnopt.compile(module, dims={"batch": 1})
    nnopt.compile(proto, dims={"batch": 1})
    assert proto == small_cnn("batch").model()
    assert to_text(module) == text
    assert_same(nnopt.evaluate(module, NET.feeds), EXPECTED)


def test_a_compiled_model_outlives_its_source(tmp_path):
    path = NET.save(tmp_path / "net.onnx")
    model, other = nnopt.compile(path), nnopt.compile(path)
    path.unlink()
    del other
    gc.collect()
    assert_same(model.run(NET.feeds), EXPECTED)


def test_passes_take_the_place_of_the_level():
    plain, fused = (nnopt.compile(NET.model(), passes=passes) for passes in ("", "fuse"))
    assert len(plain.kernels) == len(nnopt.compile(NET.model(), opt_level=0).kernels)
    assert len(fused.kernels) < len(plain.kernels)
    assert_same(fused.run(NET.feeds), EXPECTED)


def test_a_level_above_three_works():
    assert_same(nnopt.compile(NET.model(), opt_level=9).run(NET.feeds), EXPECTED)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs processor affinity")
def test_threads_default_to_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    assert 1 <= nnopt.compile(NET.model(), opt_level=0).threads <= len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert nnopt.compile(NET.model(), opt_level=0).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"opt_level": -1}, "level.*-1"),
        ({"opt_level": "3"}, "opt_level"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"target": "abacus"}, "abacus"),
        ({"passes": "fuse fold"}, "commas"),
        ({"passes": "schedule,fuse"}, "'fuse'.*earlier"),
    ],
)
def test_wrong_options(options, cause):
    with pytest.raises(nnopt.UsageError, match=cause):
        nnopt.compile(NET.model(), **options)


def test_a_failed_compilation_leaves_the_collector_running(tmp_path):
    with pytest.raises(nnopt.ModelError, match=r"absent\.onnx"):
        nnopt.compile(tmp_path / "absent.onnx")
    assert gc.isenabled()


def test_an_estimator_is_sent_to_its_converter():
    with pytest.raises(nnopt.UsageError, match=r"skl2onnx\.to_onnx"):
        nnopt.compile(LogisticRegression())
