"""A short run of the random tests in test/fuzz, and proof that they notice what they look for."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from gpu_target import gpu_target
from processes import run_python

FUZZ = Path(__file__).parents[1] / "fuzz"


def in_fuzz_folder(script, *arguments):
    """In a process of its own, as the fuzzer forks and these scripts put faults into nnopt."""
    return run_python("-c", f"import run\n{textwrap.dedent(script)}", *arguments, cwd=FUZZ)


def test_random_graphs_and_damaged_files(tmp_path):
    options = ["--graphs", 60, "--mutations", 150, "--shrink", 5, "--out", tmp_path]
    result = run_python(FUZZ / "run.py", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "graphs: 60 passed" in result.stdout
    assert "mutations: 150 passed" in result.stdout


def test_convolutions_on_hard_images(tmp_path):
    result = run_python(FUZZ / "run.py", "--images", 8, "--shrink", 5, "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "images: 8 passed" in result.stdout
    assert "models with Winograd's kernels" in result.stdout


@pytest.mark.parametrize(("target", "graphs"), [("cpu", 10), ("gpu", 2)])
def test_layers_quantized_with_no_samples(tmp_path, target, graphs):
    options = ["--dynamic", graphs, "--shrink", 5, "--out", tmp_path]
    options += ["--gpu", gpu_target()] if target == "gpu" else []
    result = run_python(FUZZ / "run.py", *options, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"dynamic: {graphs} passed" in result.stdout


def test_layers_in_int16_on_hard_inputs(tmp_path):
    result = run_python(FUZZ / "run.py", "--int16", 10, "--shrink", 5, "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "int16: 10 passed" in result.stdout


def test_hard_images_expose_winograd_without_its_guard(tmp_path):
    script = """
        from nnopt.transforms import winograd

        winograd.MAX_RATIO, winograd.MAX_OVER_SPREAD = 1e30, {1: 1e15, 2: 1e15}
        raise SystemExit(run.main())
    """
    result = in_fuzz_folder(script, "--images", 8, "--shrink", 0, "--out", tmp_path)
    assert "elements are wrong" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("target", "graphs"), [("cpu", 16), ("gpu", 3)])
def test_quantized_graphs_equal_their_simulation(tmp_path, target, graphs):
    options = ["--quantized", graphs, "--shrink", 5, "--out", tmp_path]
    options += ["--gpu", gpu_target()] if target == "gpu" else []
    result = run_python(FUZZ / "run.py", *options, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"quantized: {graphs} passed" in result.stdout


@pytest.mark.parametrize("graphs", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_random_graphs_on_a_gpu(tmp_path, graphs):
    options = ["--gpu", gpu_target(), "--graphs", graphs, "--shrink", 5, "--out", tmp_path]
    result = run_python(FUZZ / "run.py", *options, timeout=15 * graphs)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"graphs: {graphs} passed" in result.stdout


def test_a_small_error_is_found_shrunk_and_replayed(tmp_path):
    script = """
        import onnx_graphs
        from nnopt.lowering.math.functions import FUNCTIONS
        from onnx_graphs import views

        def tanh(g):
            return g.op("Tanh", g.pick(dtypes=["float32"], filled=True))

        onnx_graphs._STEPS[:] = [tanh, tanh, views.transpose, views.concat]
        right = FUNCTIONS["tanh"]
        FUNCTIONS["tanh"] = lambda x: right(x) * 1.0001
        raise SystemExit(run.main())
    """
    result = in_fuzz_folder(script, "--graphs", 1, "--seed", 3, "--out", tmp_path)
    assert result.returncode == 1, result.stdout + result.stderr
    (folder,) = tmp_path.iterdir()
    assert (folder / "failure.txt").read_text().startswith("mismatch")
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == ["Tanh"]
    assert [x.size for x in np.load(folder / "inputs0.npz").values()] == [1]
    assert run_python(FUZZ / "run.py", "--replay", folder).returncode == 0


def test_stray_accesses_and_hangs_are_reported():
    script = """
        import numpy as np, nnopt
        from guard_pages import Guards
        from ir_text import one_kernel
        from sandbox import Sandbox

        def copy(source, destination, at_end):
            body = f"%v = loop.load %x[{source}] loop.store %v, %out[{destination}]"
            module = one_kernel(["%x: f32[5]", "%out: f32[5]"], f"loop.for [i < 5] {{ {body} }}")
            with Guards(at_end).installed() as guards:
                guards.run(nnopt.compile(module, 0), {"x": np.ones(5, np.float32)})

        def spin():
            while True:
                pass

        with Sandbox() as sandbox:
            for case in [("i + 1", "i", True), ("i - 1", "i", False), ("i", "i + 1", True)]:
                print(sandbox.call(20, copy, *case).kind)
            print(sandbox.call(0.5, spin).kind)
            print(sandbox.call(20, copy, "i", "i", True))
    """
    result = in_fuzz_folder(script)
    assert result.stdout.splitlines() == [*["crash (SIGSEGV)"] * 3, "hang", "None"], result.stderr


def test_only_ill_conditioned_elements_are_excused():
    script = """
        import numpy as np
        from choices import Choices
        from onnx_graphs.graph import OnnxDraft
        from rounding import Expectation

        def wrong_elements(g, change):
            case = g.finish()
            expected = Expectation(case, case.runs[0])
            ((name, right),) = expected.outputs.items()
            complaint = expected.complaint({name: change(right)})
            return complaint.split()[4] if complaint else 0

        g = OnnxDraft(Choices(min))
        rows = g.input([np.float32([[1e4, -1e4, 1], [1, -1, 1]])])
        g.op("ReduceSum", rows, g.ints([1]))
        print(wrong_elements(g, lambda y: y + np.float32(0.001)))

        g = OnnxDraft(Choices(min))
        image = np.ones((1, 1, 3, 20), np.float32)
        image[0, 0, 0, 0] = np.inf
        window = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
        g.op("Conv", g.input([image]), g.constant(np.ones((1, 1, 3, 3), "f")), group=1, **window)
        print(wrong_elements(g, lambda y: y * np.float32(np.nan)))
    """
    result = in_fuzz_folder(script)
    assert result.stdout.split() == ["1", "18"], result.stderr
