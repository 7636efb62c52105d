"""C libraries for this machine, built with its compiler and compared with onnxruntime."""

import re
import shutil

import numpy as np
import pytest
from ir_text import parse
from onnx_graph import Graph, f32, lookup, small_cnn
from oracles import assert_same, run_onnxruntime
from toolchains import call, make, require_tools, run_c

import nnopt
from nnopt.abi.quantization import QuantParams
from nnopt.dialects.nn.encodings import state_encodings
from nnopt.targets.target import find_target


@pytest.fixture(autouse=True)
def _tools():
    require_tools("cpu")


def run_example(folder, g):
    """The graph's outputs, by way of the example program's files, and onnxruntime's."""
    expected = run_onnxruntime(g.model(), g.feeds)
    for number, array in enumerate(g.feeds.values()):
        array.tofile(folder / f"in{number}")
    names = [f"in{n}" for n in range(len(g.feeds))] + [f"out{n}" for n in range(len(expected))]
    make(folder)
    call("./example", *names, cwd=folder)
    got = {
        name: np.fromfile(folder / f"out{number}", want.dtype).reshape(want.shape)
        for number, (name, want) in enumerate(expected.items())
    }
    return got, expected


def wide_cnn():
    """Large enough that its layers are shared among threads."""
    g = Graph("wide")
    x = g.input("x", g.normal(1, 16, 20, 20))
    hidden = g.op("Relu", g.op("Conv", x, g.normal(32, 16, 3, 3) / 12, pads=[1] * 4))
    g.output("y", "Conv", hidden, g.normal(8, 32, 1, 1) / 6)
    return g


@pytest.mark.parametrize(("level", "threads"), [(0, 1), (3, 1), (3, 3)])
def test_the_example_computes_the_model(tmp_path, level, threads):
    g = wide_cnn()
    nnopt.build_c(g.model(), tmp_path, level, threads=threads)
    assert_same(*run_example(tmp_path, g), atol=1e-4)


def test_winograd_keeps_its_guard_and_its_bands(tmp_path):
    g = Graph("large")
    x = g.input("x", g.normal(2, 32, 150, 203))
    g.output("y", "Conv", x, g.normal(32, 32, 3, 3) / 17, pads=[1] * 4)
    kernels = nnopt.inspect(g.model(), threads=1)["kernels"]
    assert any(kernel["within"].count("bands") == 2 for kernel in kernels)
    nnopt.build_c(g.model(), tmp_path, threads=1)
    assert_same(*run_example(tmp_path, g), atol=1e-4)
    g.feeds["x"][1, 5, 70, 70] = np.nan
    assert_same(*run_example(tmp_path, g), atol=1e-4)


@pytest.mark.needs_hardware
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_x86_code_runs_where_it_can_and_says_so_elsewhere(tmp_path, target):
    if not find_target("cpu").triple.startswith("x86_64"):
        pytest.skip("needs a compiler for x86")
    g = wide_cnn()
    nnopt.build_c(g.model(), tmp_path, target=target)
    try:
        find_target(target).check_runs_here()
    except nnopt.UnsupportedError:
        make(tmp_path)
        assert f"cannot run code for {target}" in call("./example", cwd=tmp_path, status=1)
        pytest.skip(f"{target} was only compiled and linked: this processor cannot run it")
    assert_same(*run_example(tmp_path, g), atol=1e-4)


def test_a_library_is_built_from_a_compiled_model(cli, tmp_path):
    g = wide_cnn()
    cli("build", g.save(tmp_path / "net.onnx"), "-o", "net.nnx")
    cli("build", "net.nnx", "--format", "c", "-o", "out", "--self-test")
    assert_same(*run_example(tmp_path / "out", g), atol=1e-4)
    assert "self-test passed" in make(tmp_path / "out", "run")


def test_the_object_needs_no_heap_and_exports_only_its_prefix(tmp_path):
    built = nnopt.build_c(wide_cnn().model(), tmp_path, threads=2, name="Net")
    symbols = [line.split()[-2:] for line in call("nm", "-g", "Net.o", cwd=tmp_path).splitlines()]
    defined = {name for kind, name in symbols if kind != "U"}
    assert defined == {"Net_run", "Net_run_observed", "Net_limit_threads", "Net_runs"}
    assert not [name for _, name in symbols if re.search("alloc|mmap|free|Py", name)]
    weights = re.search(r"\.rodata\.Net_weights +(\d+)", call("size", "-A", "Net.o", cwd=tmp_path))
    assert int(weights[1]) == built.weight_bytes


def test_two_models_share_a_program_and_an_arena_at_any_address(tmp_path):
    first, second = wide_cnn(), small_cnn()
    nnopt.build_c(first.model(), tmp_path, name="a", threads=2)
    nnopt.build_c(second.model(), tmp_path, name="b", threads=2)
    make(tmp_path, "libb.a")
    source = """
        #include <stdio.h>
        #include <string.h>
        #include "a.h"
        #include "b.h"
        static unsigned char memory[A_ARENA_BYTES + B_ARENA_BYTES + 128];
        static float ax[A_INPUT_X_COUNT], ay[A_OUTPUT_Y_COUNT];
        static float bx[B_INPUT_X_COUNT], by[B_OUTPUT_Y_COUNT];
        static int spilled(int start, int size) {
            for (int i = 0; i < (int)sizeof memory; i++)
                if ((i < start || i >= start + size) && memory[i] != 0xFF) return 1;
            return 0;
        }
        int main(void) {
            for (int i = 0; i < A_INPUT_X_COUNT; i++) ax[i] = i % 5 - 2;
            for (int i = 0; i < B_INPUT_X_COUNT; i++) bx[i] = i % 5 - 2;
            b_limit_threads(1);
            for (int start = 0; start < 64; start += 7) {
                memset(memory, 0xFF, sizeof memory);
                if (a_run(memory + start, ax, ay) || spilled(start, A_ARENA_BYTES)) return 1;
                memset(memory, 0xFF, sizeof memory);
                if (b_run(memory + start, bx, by) || spilled(start, B_ARENA_BYTES)) return 2;
                printf("%g %g\\n", ay[77], by[5]);
            }
            return 0;
        }"""

    def element(g, position):
        shape = g.feeds["x"].shape
        x = f32(np.arange(np.prod(shape)) % 5 - 2).reshape(shape)
        return run_onnxruntime(g.model(), {"x": x})["y"].flat[position]

    for compiler in ("cc", "-std=c99"), ("c++", "-x", "c++"):
        if not shutil.which(compiler[0]):
            pytest.skip(f"needs {compiler[0]}: apt install gcc g++")
        rows = run_c(tmp_path, source, "a.o", "libb.a", compiler=compiler).splitlines()
        expected = [[element(first, 77), element(second, 5)]] * 10
        np.testing.assert_allclose(np.loadtxt(rows), expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -3), (np.uint8, 131)])
def test_the_header_quantizes_as_quantize_linear_does(tmp_path, dtype, zero_point):
    scale = np.float32(0.0123)
    ties = (np.arange(-140, 140) + 0.5) * scale
    edges = [0, -0.0, 1e30, -1e30, np.inf, -np.inf]
    values = f32([*ties, *np.nextafter(f32(ties), 0), *edges])
    pair = Graph("pair")
    codes = pair.output("q", "QuantizeLinear", pair.input("x", values), scale, dtype(zero_point))
    pair.output("y", "DequantizeLinear", codes, scale, dtype(zero_point))
    expected = run_onnxruntime(pair.model(), pair.feeds)

    g = Graph("same")
    g.output("y", "Identity", g.input("x", expected["q"]))
    module, encoding = nnopt.load(g.model()), QuantParams(float(scale), zero_point)
    state_encodings(module, {("input", "x"): encoding, ("output", "y"): encoding})
    nnopt.build_c(module, tmp_path, name="m")
    values.tofile(tmp_path / "values")
    source = """
        #include <stdio.h>
        #include "m.h"
        int main(void) {
            static unsigned char arena[M_ARENA_BYTES];
            static float values[M_INPUT_X_COUNT];
            static m_input_x_t x[M_INPUT_X_COUNT], y[M_INPUT_X_COUNT];
            if (!fread(values, sizeof values, 1, fopen("values", "rb"))) return 1;
            m_quantize_x(values, x);
            if (m_run(arena, x, y)) return 2;
            m_dequantize_y(y, values);
            for (int i = 0; i < M_INPUT_X_COUNT; i++) printf("%d %.9g\\n", x[i], values[i]);
            return 0;
        }"""
    got = np.loadtxt(run_c(tmp_path, source, "m.o").splitlines(), np.float32)
    np.testing.assert_array_equal(got[:, 0], expected["q"])
    np.testing.assert_array_equal(got[:, 1], expected["y"])
    assert make(tmp_path, "run").startswith("y: ")


@pytest.mark.parametrize(
    ("order", "layout"), [(None, "NCHW"), ([0, 3, 1, 2], "NHWC"), ([0, 3, 2, 1], "NWHC")]
)
def test_the_header_states_each_tensor(tmp_path, order, layout):
    g = Graph("image")
    x = g.op("Mul", g.input("image:0", g.normal(1, 3, 3, 3)), f32(0.5))
    conv = g.op("Conv", g.op("Transpose", x, perm=order) if order else x, g.normal(4, 3, 3, 3))
    g.output("scores", "Flatten", conv)
    nnopt.build_c(g.model(), tmp_path, name="m")
    macros = dict(re.findall(r"#define M_(\w+) (.*)", (tmp_path / "m.h").read_text()))
    fields = ("NAME", "SHAPE", "LAYOUT", "DTYPE", "SCALE", "ZERO_POINT")
    stated = [macros[f"INPUT_IMAGE_0_{field}"] for field in fields]
    assert stated == ['"image:0"', "{1, 3, 3, 3}", f'"{layout}"', '"float32"', "1.0f", "(0)"]
    assert macros["OUTPUT_SCORES_LAYOUT"] == '"row-major"'


ODD_NAMES = [
    '*/ "); oops(); /*',
    "a\nb\\",
    "??/",
    "$(error x) %n %s",
    "a-b",
    "A_B",
    "é∑",
    "@prefix@",
]


def test_names_stay_text(tmp_path):
    g = Graph("odd")
    for name in ODD_NAMES:
        g.output(f"{name} ", "Neg", g.input(name, g.normal(2)))
    path = g.save(tmp_path / "9 $(error x); 'odd\".onnx")
    built = nnopt.build_c(path, tmp_path / "out", profile=True, self_test=True)
    assert built.name == "model_9_error_x_odd"
    printed = make(built.folder, "run")
    assert all(f"{name} : " in printed for name in ODD_NAMES)
    assert "self-test passed" in printed
    assert_same(*run_example(built.folder, g))


@pytest.mark.parametrize("name", ["input", "output", "check", "guarded"])
def test_a_library_may_be_named_as_the_things_in_its_programs_are(tmp_path, name):
    g = Graph("plain")
    g.output("output", "Neg", g.input("input", g.normal(2)))
    nnopt.build_c(g.model(), tmp_path, name=name, self_test=True, memory="l1=1K,l2=1K")
    assert "self-test passed" in make(tmp_path, "run", "CFLAGS=-O0")


def test_tensors_of_every_shape_and_type(tmp_path):
    g = Graph("corners")
    g.output("scalar", "Neg", g.input("a", f32(2.5)))
    g.output("empty", "Abs", g.input("b", g.normal(0, 3)))
    g.output("flags", "Not", g.input("c", np.array([True, False])))
    g.output("half", "Cast", g.input("d", np.array([3, -(2**10)], np.int64)), to=10)
    g.output("constant", "Identity", g.normal(20))
    nnopt.build_c(g.model(), tmp_path, profile=True, self_test=True)
    assert_same(*run_example(tmp_path, g))
    assert "self-test passed" in make(tmp_path, "run")


def test_a_failed_assertion_is_a_status_with_its_message(tmp_path):
    module = parse("""
        func.func @main(%x: !nn.tensor<f32[]>) -> !nn.tensor<f32[]> {
          %y = nn.neg %x : f32[]
          %positive = nn.less %y, %x : i1[]
          nn.assert %positive, "too \\"low\\" */" loc("guard")
          func.return %y : !nn.tensor<f32[]>
        }""")
    nnopt.build_c(module, tmp_path, name="m")
    source = """
        #include <stdio.h>
        #include "m.h"
        int main(void) {
            static unsigned char arena[M_ARENA_BYTES];
            float x = -1, y;
            printf("%s", m_error(m_run(arena, &x, &y)));
            x = 2;
            return m_run(arena, &x, &y) || y != -2;
        }"""
    assert run_c(tmp_path, source, "m.o") == """node 'guard' (nn.assert): too "low" */"""


def test_a_bad_index_is_a_status_that_names_its_layer(tmp_path):
    nnopt.build_c(lookup().model(), tmp_path, dims={"n": 2}, name="m")
    source = """
        #include <stdio.h>
        #include "m.h"
        int main(void) {
            static unsigned char arena[M_ARENA_BYTES];
            int64_t ids[] = {3, 10};
            float y[M_OUTPUT_Y_COUNT];
            int status = m_run(arena, ids, y);
            printf("%s: %s", m_layer(status - 1)->sources, m_error(status));
            ids[1] = -10;
            return m_run(arena, ids, y);
        }"""
    assert re.fullmatch("embed.*: an index is out of range", run_c(tmp_path, source, "m.o"))
