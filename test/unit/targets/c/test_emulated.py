"""Models that run under QEMU: on the boards, and as NEON code on another kind of host."""

import re
from pathlib import Path

import numpy as np
import pytest
from hard_cases import CASES
from onnx_graph import Graph, i64, lookup, small_cnn
from oracles import assert_same, read_npz, run_onnxruntime
from toolchains import make, require_tools

import nnopt

BOARDS = ["riscv32", "riscv32f", "cortex-m0plus", "cortex-m4", "cortex-m4f", "cortex-m55"]
EXAMPLES = Path(__file__).parents[4] / "examples"
OFTEN = list(CASES)[::9]


def compiled(g, target, level=3):
    require_tools(target)
    shapes = {name: array.shape for name, array in g.feeds.items()}
    return nnopt.compile(g.model(), level, target, threads=2, shapes=shapes)


@pytest.mark.parametrize(
    ("name", "target", "level"),
    [
        pytest.param(name, target, level, marks=[] if is_quick else pytest.mark.slow)
        for name in CASES
        for target in ["aarch64", *BOARDS]
        for level in (0, 3)
        for is_quick in [name in OFTEN and level == 3 and target in ("aarch64", "riscv32")]
    ],
)
def test_hard_cases(name, target, level):
    case, g = CASES[name], CASES[name].graph()
    assert_same(compiled(g, target, level).run(g.feeds), case.expected(), case.rtol, case.atol)


@pytest.fixture(scope="module")
def digits():
    return read_npz(EXAMPLES / "digits_test.npz")


@pytest.mark.parametrize("count", [24, pytest.param(360, marks=pytest.mark.slow)])
@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize("target", ["riscv32", "cortex-m4"])
def test_int8_digits_are_bit_exact(digits, target, integer_only, count):
    require_tools(target)
    images, labels = digits["image"][:count], digits["label"][:count]
    module = nnopt.quantize(
        nnopt.load(EXAMPLES / "digits.onnx"), [{"image": images[:64]}], integer_only=integer_only
    )
    got = nnopt.compile(module, target=target, dims={"batch": len(images)})(images)
    np.testing.assert_array_equal(got, nnopt.evaluate(module, {"image": images})["logits"])
    assert np.mean(got.argmax(1) == labels) > 0.95


@pytest.mark.parametrize("target", ["riscv32", "cortex-m4"])
def test_an_integer_model_needs_no_float_routine(tmp_path, digits, target):
    require_tools(target)
    samples = [{"image": digits["image"][:64]}]
    module = nnopt.load(EXAMPLES / "digits.onnx")
    module = nnopt.quantize(module, samples, integer_only=True, io="int8")
    nnopt.build_c(module, tmp_path, target=target, dims={"batch": 1}, self_test=True)
    assert "self-test passed" in make(tmp_path, "run")
    header = (tmp_path / "model.h").read_text()  # No pixel is negative.
    scale = re.search(r"IMAGE_SCALE (\S+)f", header)[1]
    assert float(scale) == pytest.approx(digits["image"][:64].max() / 255)
    assert "IMAGE_ZERO_POINT (-128)" in header
    code = (tmp_path / "model.o").read_bytes()
    assert not [name for name in (b"sf3", b"sisf", b"__aeabi_f", b"__aeabi_i2f") if name in code]


@pytest.mark.parametrize("target", ["riscv32", "cortex-m4"])
def test_a_board_counts_instructions(target):
    g = small_cnn()
    model = compiled(g, target)
    measured = model.measure(g.feeds)
    assert measured.counter.unit == "instructions" and measured.seconds is None
    assert measured == model.measure(g.feeds)
    assert 0.9 * measured.total_count < sum(measured.counts) < measured.total_count
    assert max(measured.counts) > 2 * 8 * 6 * 5 * 27  # One at least for each product of the conv.


@pytest.mark.parametrize(("target", "weights"), [("riscv32", "int8"), ("cortex-m4", "int4")])
def test_a_dynamic_layer_multiplies_in_integers(target, weights):
    g = Graph("dense")
    g.output("y", "MatMul", g.input("x", g.normal(4, 96)), g.normal(96, 130))
    require_tools(target)
    module = nnopt.quantize(g.model(), weights=weights)
    model = nnopt.compile(module, target=target)
    assert_same(model.run(g.feeds), nnopt.evaluate(module, g.feeds), atol=1e-4)
    assert model.measure(g.feeds).total_count < 20 * 4 * 96 * 130  # In floats it takes 100 each.


def test_positions_keep_64_bits_on_a_board():
    g = Graph("far")
    x = g.input("x", i64([2**40, -5, 7]))
    g.output("y", "Add", x, g.op("Range", i64(2**33), i64(2**35), i64(2**33)))
    g.output("z", "Gather", g.normal(4, 2), g.op("Mod", x, i64(4)))
    assert_same(compiled(g, "riscv32").run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_a_bad_index_is_an_error_even_if_its_low_word_is_in_range():
    with pytest.raises(nnopt.InputError, match=f"'embed': index {2**32 + 1} is out of range"):
        compiled(lookup(), "riscv32")(i64([0, 2**32 + 1, 2]))


def test_random_ops_draw_anew_on_each_run():
    g = Graph("noise")
    g.output("y", "RandomUniformLike", g.input("x", g.normal(8)), seed=3.0)
    board, host = compiled(g, "riscv32"), nnopt.compile(g.model())
    drawn = [board.run(g.feeds) for _ in range(2)]
    assert not np.array_equal(drawn[0]["y"], drawn[1]["y"])
    for got in drawn:
        assert_same(got, host.run(g.feeds))


def test_a_board_program_is_saved_and_loaded(tmp_path):
    g = small_cnn()
    compiled(g, "riscv32").save(tmp_path / "net.nnx")
    got = nnopt.load_compiled(tmp_path / "net.nnx").run(g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds))


def test_a_model_too_large_for_the_emulated_board():
    g = Graph("large")
    g.output("y", "Neg", g.input("x", np.zeros(5 << 20, np.float32)))
    with pytest.raises(nnopt.UnsupportedError, match="bytes more ram than QEMU's board"):
        compiled(g, "cortex-m4")


@pytest.mark.parametrize("command", ["run", "verify", "profile"])
def test_the_commands_need_no_more_than_a_target(cli, tmp_path, command):
    require_tools("riscv32")
    out = cli(command, small_cnn("batch").save(tmp_path / "net.onnx"), "--target", "riscv32").out
    assert {"run": "float32[1, 4]", "verify": "y", "profile": "instructions"}[command] in out


def test_bench_does_not_pass_off_the_time_of_qemu_as_a_speed(cli, tmp_path):
    require_tools("riscv32")
    done = cli("bench", small_cnn().save(tmp_path / "net.onnx"), "--target", "riscv32", status=2)
    assert "nnopt profile" in done.err and not done.out


def test_a_spare_array_among_the_inputs_is_named_and_leaves_no_size_open(cli, tmp_path):
    require_tools("riscv32")
    g = Graph("open")
    g.output("y", "Neg", g.input("x", g.normal(2, 3), ["batch", 3]))
    np.savez(tmp_path / "in.npz", label=np.zeros(2), **g.feeds)
    arguments = g.save(tmp_path / "net.onnx"), "--target", "riscv32", "-i", tmp_path / "in.npz"
    assert "the model has no input 'label'" in cli("run", *arguments, status=1).err


@pytest.mark.parametrize("command", ["run", "verify", "profile"])
@pytest.mark.parametrize(
    ("target", "package"), [("riscv32", "qemu-system-misc"), ("cortex-m4", "gcc-arm-none-eabi")]
)
def test_without_the_tools_they_say_what_to_install(
    cli, tmp_path, monkeypatch, command, target, package
):
    monkeypatch.setenv("PATH", "")
    path = small_cnn().save(tmp_path / "net.onnx")
    error = cli(command, path, "--target", target, status=1).err
    assert "apt install" in error and package in error
