"""A first compilation imports only the parts of the compiler that the model and the target need."""

import re

from onnx_graph import Graph
from processes import run_python

UNNEEDED = re.compile(
    r"""
    xdsl\.dialects\.(gpu|memref|llvm)
    | nnopt\.(
        dialects\.(gpux|llvmx|nvvmx|text\.(parser|format1))
        | importers\.(tensorflow|tflite|linalg|pytorch|onnx\.ops\.(ml|onnxruntime))
        | transforms\.(raising|half_products|strassen|equalize|integer\.(layers|products|survey))
        | lowering\.(gpu|llvm\.library|scratchpad\.tile_memory|tile_and_fuse\.gpu)
        | lowering\.schedules\.gpu\.rules
        | (targets|runtime)\.gpu | targets\.(c|opencl_c|nvptx)
        | compilation\.tuning | exporters | quantization | reports | verification | cli
    )
    """,
    re.VERBOSE,
)


def test_a_float_model_for_a_cpu_loads_no_other_target_format_or_pass(tmp_path):
    g = Graph()
    x = g.op("Conv", g.input("x", g.normal(1, 2, 4, 4)), g.constant(g.normal(2, 2, 1, 1)))
    g.output("y", "Relu", x)
    script = "import sys, nnopt; nnopt.compile(sys.argv[1]); print(*sys.modules)"
    done = run_python("-c", script, g.save(tmp_path / "model.onnx"))
    modules = done.stdout.split()
    assert "nnopt.transforms.fuse" in modules, done.stderr
    assert [name for name in modules if UNNEEDED.fullmatch(name)] == []
