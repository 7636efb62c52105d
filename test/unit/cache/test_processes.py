"""The cache between processes: what a hit imports, edits to the compiler, and writers at once."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import describe
from oracles import assert_same, read_npz, run_onnxruntime
from processes import run_python

import nnopt

REPORT = "\nimport sys; print(sorted({'xdsl', 'onnx', 'google.protobuf'} & sys.modules.keys()))"
NO_COMPILER = "[]"

USES = {
    "compile": "import nnopt; print(nnopt.compile('layer.onnx')([[1.0] * 32]))",
    "old export": "import nnopt; print(nnopt.compile('old.onnx')([[1.0] * 32]))",
    "session": """
import nnopt
session = nnopt.InferenceSession('layer.onnx')
print(session.get_inputs(), session.get_modelmeta(), session.run(None, {'x': [[1.0] * 32]}))""",
    "command": "from nnopt.cli.main import main; assert main(['run', 'layer.onnx']) == 0",
}


def output_and_imports(script, folder):
    done = run_python("-c", script + REPORT, cwd=folder)
    assert done.returncode == 0, done.stderr
    *output, imports = done.stdout.splitlines()
    return output, imports


@pytest.mark.parametrize("use", USES)
def test_a_hit_imports_no_compiler(path, layer, use):
    old = layer()
    old.inputs.append(describe("w", old.normal(32, 48)))
    old.save(path.with_name("old.onnx"))
    output, imports = output_and_imports(USES[use], path.parent)
    assert "xdsl" in imports
    assert output_and_imports(USES[use], path.parent) == (output, NO_COMPILER)


def test_the_command_keeps_a_program_for_each_shape(cli, path, layer, compilations):
    for batch in (2, 5, 2, 5):
        feeds = {"x": layer().normal(batch, 32)}
        np.savez("in.npz", **feeds)
        cli("run", path, "-i", "in.npz", "-o", "out.npz")
        assert_same(read_npz("out.npz"), run_onnxruntime(path, feeds))
    assert compilations.call_count == 2


def test_an_edited_compiler_gets_no_old_code(path, folder):
    source = shutil.copytree(Path(nnopt.__file__).parent, path.with_name("nnopt"))
    script = "import nnopt; {}; nnopt.compile('layer.onnx', 0)"
    edit = f"open({str(source / 'transforms' / 'fuse.py')!r}, 'a').write('# An edit.')"
    output_and_imports(script.format("pass"), path.parent)
    assert output_and_imports(script.format("pass"), path.parent)[1] == NO_COMPILER
    entries = set(folder.iterdir())

    # A process that sees an edit may hold modules of both versions, so it stores nothing.
    pause = "import time; time.sleep(0.05)"
    assert "xdsl" in output_and_imports(script.format(f"{pause}; {edit}"), path.parent)[1]
    assert set(folder.iterdir()) == entries

    assert "xdsl" in output_and_imports(script.format("pass"), path.parent)[1]
    assert set(folder.iterdir()) > entries


def test_processes_may_compile_one_model_at_once(path, folder):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(output_and_imports, [USES["compile"]] * 3, [path.parent] * 3))
    assert [x.suffix for x in folder.iterdir() if x.suffix != ".object"] == [".entry"] * 2
    output, imports = output_and_imports(USES["compile"], path.parent)
    assert imports == NO_COMPILER
    assert [run[0] for run in runs] == [output] * 3


CHURN = """
import sys
from pathlib import Path
from nnopt.cache import folder

def strict(file, threads, Container=folder.Container):
    try:
        return Container(file, threads)
    except Exception as error:  # The cache would take a torn entry for a miss.
        raise SystemExit(f"saw a torn entry: {error}")

folder.Container = strict
cache, hits = folder.CacheFolder(Path(sys.argv[1]), 350_000), 0
for turn in range(400):
    digit = str(turn % 5)
    data = digit.encode() * 100_000
    cache.store(digit * 64, {"data": data})
    found = cache.load(digit * 64, lambda container: container.read("data"))
    assert found in (data, None)
    hits += found is not None
assert hits
"""


def test_readers_see_whole_entries_while_others_write_and_evict(folder):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: run_python("-c", CHURN, folder), range(3)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 3
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 350_000
