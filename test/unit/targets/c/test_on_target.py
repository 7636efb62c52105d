"""The profile and the self-test, as programs that run on the target."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnx_graph import Graph, i64
from toolchains import make, require_tools

import nnopt

BARE = ["riscv32", "cortex-m4"]


def three_products():
    g = Graph("products")
    x = g.input("x", g.normal(4, 16))
    for name, width, columns in [("first", 16, 8), ("second", 8, 64)]:
        weights = g.normal(width, columns)
        weights[0, 0] = 1234.5 if name == "second" else 1
        x = g.op("Relu", g.op("MatMul", x, weights, name=name))
    g.output("third", "MatMul", x, g.normal(64, 2))
    return g


def build(folder, target, g=None, **options):
    require_tools(target)
    return nnopt.build_c((g or three_products()).model(), folder, 1, target, **options)


def table(printed):
    """The count, operations and ratio of each row, by its first source node."""
    rows = re.findall(r"^(\S+) +([\d-]+) +(\d+) +([\d.-]+) +(\w*)", printed, re.MULTILINE)
    return {source or name: numbers for name, *numbers, source in rows}


@pytest.mark.parametrize("target", ["cpu", *BARE])
def test_the_profile_has_a_row_for_each_layer(tmp_path, target):
    build(tmp_path, target, profile=True)
    printed = make(tmp_path, "run", "PROGRAMS=profile")
    assert ("nanoseconds" if target == "cpu" else "instructions") in printed.splitlines()[0]
    rows = {name: list(map(float, row)) for name, row in table(printed).items()}
    assert list(rows) == ["first", "second", "third", "total"]
    assert rows["third"][1] == 2 * 4 * 64 * 2
    for count, operations, ratio in rows.values():
        assert count > 0 and ratio == pytest.approx(operations / count, rel=0.05, abs=1e-3)
    if target != "cpu":
        assert rows["second"][0] > 2 * rows["first"][0] > 2 * 4 * 16 * 8
        assert make(tmp_path, "run", "PROGRAMS=profile") == printed


@pytest.mark.parametrize(
    ("target", "flags"),
    [("cpu", "-D'NNOPT_COUNTER()=7'"), ("cortex-m4", "")],  # QEMU's DWT reads zero.
)
def test_a_counter_that_stands_still_is_reported(tmp_path, target, flags):
    build(tmp_path, target, profile=True)
    printed = make(tmp_path, "run", "PROGRAMS=profile", f"CPPFLAGS={flags}", fails=True)
    assert "the counter does not advance" in printed
    assert [(count, ratio) for count, _, ratio in table(printed).values()] == [("-", "-")] * 4


def test_counts_are_called_instructions_only_if_they_are(tmp_path):
    build(tmp_path, "riscv32", profile=True)
    makefile = tmp_path / "Makefile"
    makefile.write_text(makefile.read_text().replace("-icount shift=0", "-icount shift=3"))
    assert "instructions" not in make(tmp_path, "run", "PROGRAMS=profile")


@pytest.mark.parametrize("target", ["cpu", "aarch64", "cortex-m4f", *BARE])
def test_the_self_test_names_the_first_layer_that_differs(tmp_path, target):
    build(tmp_path, target, self_test=True)
    assert "passed: 3 of 3 layers" in make(tmp_path, "run")
    code = (tmp_path / "model.o").read_bytes()
    right, wrong = np.float32(1234.5).tobytes(), np.float32(-99).tobytes()
    assert code.count(right) == 1
    (tmp_path / "model.o").write_bytes(code.replace(right, wrong))
    printed = make(tmp_path, "run", "PROGRAMS=selftest", fails=True)
    assert re.match(r"self-test FAILED: layer 1, \w+ \(second", printed)
    assert "third" not in printed


def test_the_self_test_follows_chains_and_skips_loops(tmp_path):
    g = Graph("mixed")
    x = g.input("x", g.normal(1, 32, 28, 28))
    for _ in range(2):
        x = g.op("Relu", g.op("Conv", x, g.normal(32, 32, 3, 3) / 17, pads=[1] * 4))
    body = g.inner("body", i=(np.int64, []), go=(np.bool_, []), h=(np.float32, [1, 32, 28, 28]))
    graph = body.giving("go", body.op("Tanh", "h"))
    g.output("y", "Neg", g.op("Loop", i64(3), np.array(True), x, body=graph))
    require_tools("cpu")
    nnopt.build_c(g.model(), tmp_path, self_test=True, profile=True, inputs=g.feeds, threads=2)
    checked, layers = map(int, re.search(r"passed: (\d+) of (\d+)", make(tmp_path, "run")).groups())
    assert 3 <= checked < layers


def test_the_self_test_allows_for_products_in_int16(tmp_path):
    g = Graph("coarse")
    g.output("y", "MatMul", g.input("x", g.normal(64, 256)), g.normal(256, 256))
    require_tools("cpu")
    passes = "int16-products{everywhere=true},fuse,schedule"
    nnopt.build_c(g.model(), tmp_path, self_test=True, passes=passes)
    assert "passed: 1 of 2" in make(tmp_path, "run")


@pytest.mark.parametrize(("element", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_the_self_test_allows_a_half_its_rounding_and_no_more(tmp_path, element, dtype):
    g = Graph("halves")
    values = np.array([-3.140625, 0.5, 1e-6, 2], np.float32)
    g.output("y", "Cast", g.input("x", values), to=element)
    build(tmp_path, "cpu", g, self_test=True, inputs=g.feeds)
    vectors, bits = (tmp_path / "golden.o").read_bytes(), values.astype(dtype).view(np.uint16)

    def run_with_first_off_by(steps, fails):
        changed = bits + np.array([steps, 0, 0, 0], np.uint16)
        assert bits.tobytes() in vectors
        (tmp_path / "golden.o").write_bytes(vectors.replace(bits.tobytes(), changed.tobytes()))
        return make(tmp_path, "-B", "run", "PROGRAMS=selftest", "CFLAGS=-O0", fails=fails)

    assert "passed" in run_with_first_off_by(1, fails=False)
    assert "element 0 of 4 is -3.140625 and should be -3." in run_with_first_off_by(8, fails=True)


def test_the_self_test_sees_a_wrong_small_element_beside_a_large_one(tmp_path):
    g = Graph("wide")
    values = np.array([1e6, 3e5, 0.001, 7e5], np.float32)
    g.output("y", "Mul", g.input("x", values), np.float32(3))
    build(tmp_path, "cpu", g, self_test=True, inputs=g.feeds)
    assert "passed" in make(tmp_path, "run", "PROGRAMS=selftest")
    right, wrong = (3 * values).tobytes(), (values * np.float32([3, 3, 3.1, 3])).tobytes()
    vectors = (tmp_path / "golden.o").read_bytes()
    (tmp_path / "golden.o").write_bytes(vectors.replace(right, wrong))
    assert "element 2 of 4" in make(tmp_path, "-B", "run", "PROGRAMS=selftest", fails=True)
