"""Building, loading and refusing `.nnx` files."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graph import Graph, small_cnn
from oracles import assert_same, read_npz, run_onnxruntime
from processes import run_python

import nnopt
from nnopt.artifacts.artifact import read_artifact
from nnopt.artifacts.processor import Processor
from nnopt.dialects import index
from nnopt.dialects.blob import Blob
from nnopt.lowering.schedules.primitives.packing import Packing
from nnopt.targets.cpu import NAMED_CPUS, host


@pytest.fixture(scope="module")
def net():
    g = small_cnn("batch")
    g.expected = run_onnxruntime(g.model(), g.feeds)
    return g


@pytest.fixture(scope="module")
def saved(net, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "net.nnx"
    nnopt.compile(net.model()).save(path)
    return path


def dense(rows, columns):
    g = Graph("dense")
    g.output("y", "MatMul", g.input("x", g.normal(5, rows)), g.normal(rows, columns))
    return g


def test_a_saved_model_runs_at_any_size(net, saved):
    model = nnopt.load_compiled(saved)
    assert_same(model.run(net.feeds), net.expected)
    one = {name: x[:1] for name, x in net.feeds.items()}
    assert_same(model.run(one), run_onnxruntime(net.model(), one))
    assert any(op.get("strides") for call in model.kernels for op in call.ops)


def test_loading_imports_no_compiler_and_maps_the_weights_only_if_asked(saved):
    code = f"""
import sys, numpy, nnopt
model = nnopt.load_compiled({str(saved)!r})
model(*(numpy.zeros([1, *x.shape[1:]], x.dtype) for x in model.inputs))
assert not {{"xdsl", "onnx", "tensorflow", "google"}} & sys.modules.keys()
assert not {{"ml_dtypes", "nnopt.cache"}} & sys.modules.keys(), "these only slow the start"
assert {str(saved)!r} not in open("/proc/self/maps").read()
shared = nnopt.load_compiled({str(saved)!r}, mmap=True)
assert {str(saved)!r} in open("/proc/self/maps").read()
"""
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("level", range(4))
def test_the_ir_comes_back_with_its_weights(net, level, tmp_path):
    nnopt.compile(net.model(), level).save(tmp_path / "net.nnx")
    assert_same(nnopt.evaluate(nnopt.load(tmp_path / "net.nnx"), net.feeds), net.expected)


def test_the_weights_are_stored_once(tmp_path):
    g = dense(512, 500)
    nnopt.compile(g.model()).save(tmp_path / "dense.nnx")
    assert (tmp_path / "dense.nnx").stat().st_size < 1.2 * 512 * 500 * 4
    expected = run_onnxruntime(g.model(), g.feeds)
    assert_same(nnopt.evaluate(tmp_path / "dense.nnx", g.feeds), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("offset", "shape", "covers"),
    [
        (lambda i, j: i + 6 * j, (6, 4), True),
        (lambda i, j: 5 * i + j, (5, 5), True),
        (lambda i, j: 6 * i + j, (4, 5), False),
        (lambda i, j: 6 * i + j + 1, (4, 6), False),
        (lambda i, j: (i + 3) % 6 + 6 * j, (6, 4), True),
        (lambda i, j: i // 2 + 6 * j, (6, 4), False),
    ],
)
def test_only_a_packing_that_drops_nothing_is_undone(offset, shape, covers):
    original = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
    packing = Packing(offset(index.variable("i"), index.variable("j")), ("i", "j"), shape)
    packed = packing.apply(Blob.of(original)).array
    assert packing.covers(24) == covers == (set(original.flat) <= set(packed.flat))
    if covers:
        np.testing.assert_array_equal(packing.undo(packed, (4, 6)), original)


def test_the_commands_take_an_artifact(cli, net, tmp_path):
    net.save(tmp_path / "net.onnx")
    np.savez("in.npz", **net.feeds)
    cli("build", "net.onnx", "-o", "net.nnx")
    os.remove("net.onnx")
    os.rename("net.nnx", "renamed.bin")
    for options in ([], ["--threads", "1"], ["-O1"], ["--target", "cpu"]):
        cli("run", "renamed.bin", "-i", "in.npz", "-o", "out.npz", *options)
        assert_same(read_npz(tmp_path / "out.npz"), net.expected)
    assert "func.func" in cli("renamed.bin").out


def test_a_cache_entry_is_an_artifact(net, tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "1G")
    nnopt.compile(net.model(), 1)
    entry = max(tmp_path.rglob("*.entry"), key=lambda path: path.stat().st_size)
    assert_same(nnopt.load_compiled(entry).run(net.feeds), net.expected)


def test_any_damage_is_found(saved, tmp_path):
    whole, path = saved.read_bytes(), tmp_path / "bad.nnx"
    for position in [*range(24), *range(24, len(whole), 61)]:
        flipped = whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
        for data in (flipped, whole[: max(position, 1)]):
            path.write_bytes(data)
            with pytest.raises(nnopt.ModelError, match=r"bad\.nnx"):
                nnopt.load_compiled(path)


def test_other_files_are_told_apart(net, tmp_path):
    with pytest.raises(nnopt.ModelError, match="nnopt build"):
        nnopt.load_compiled(net.save(tmp_path / "net.onnx"))
    with pytest.raises(nnopt.ModelError, match="no such file"):
        nnopt.load_compiled(tmp_path / "absent.nnx")


def for_another_processor(saved, path):
    artifact, here = read_artifact(saved), Processor.of(host())
    other = replace(here, name="future", features=(*here.features, "avx1024"))
    broken = replace(artifact.program, objects=(b"not for this processor",))
    replace(artifact, program=broken, build=replace(artifact.build, processor=other)).save(path)
    return path


def test_code_for_another_processor_is_refused_and_can_be_compiled_again(cli, net, saved, tmp_path):
    path = for_another_processor(saved, tmp_path / "other.nnx")
    with pytest.raises(nnopt.UnsupportedError, match="lacks avx1024"):
        nnopt.load_compiled(path)
    assert "--target cpu" in cli("run", path, status=1).err
    assert_same(nnopt.compile(path).run(net.feeds), net.expected)


def test_code_for_another_architecture_builds_and_is_refused(cli, net, tmp_path):
    other = "x86-64-v3" if "aarch64" in host().triple else "aarch64"
    cli("build", net.save(tmp_path / "net.onnx"), "-O1", "--target", other, "-o", "other.nnx")
    with pytest.raises(nnopt.UnsupportedError, match="this machine is"):
        nnopt.load_compiled("other.nnx")
    program, machine = read_artifact("other.nnx").program, slice(18, 20)  # ELF's e_machine.
    assert program.pool_code[machine] == program.objects[0][machine]


def test_an_arm_processor_is_known_by_its_name_too(monkeypatch):
    a72 = replace(host(), triple="aarch64-unknown-linux-gnu", llvm_cpu="a72", features="+neon")
    monkeypatch.setattr("nnopt.artifacts.processor.host", lambda: a72)
    assert Processor.of(a72).obstacle() is Processor.of(NAMED_CPUS["aarch64"]).obstacle() is None
    assert "for n1" in Processor.of(replace(a72, llvm_cpu="n1")).obstacle()
    assert "lacks sha3" in Processor.of(replace(a72, features="+neon,+sha3")).obstacle()


def test_a_file_tells_what_it_was_built_from(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "1G")
    digest = hashlib.sha256(dense(8, 8).save(tmp_path / "first.onnx").read_bytes()).hexdigest()
    options = ["-O1", "--threads", "1", "--shape", "x=5x8"]
    cli("build", "first.onnx", *options, "-o", "first.nnx")
    os.rename("first.onnx", "second.onnx")  # The cache now answers for another name.
    cli("build", "second.onnx", *options, "-o", "second.nnx")
    cli("build", "second.nnx", "--outputs", "y", "-o", "third.nnx")
    nnopt.compile("second.onnx", 1, threads=1, shapes={"x": (5, 8)}).save("fourth.nnx")
    wanted = {"source": "second.onnx", "sha256": digest, "nnopt": version("nnopt"), "passes": 1}
    wanted |= {"shapes": {"x": [5, 8]}, "target": "cpu", "threads": 1}
    for path in ("second.nnx", "third.nnx", "fourth.nnx"):
        build = json.loads(cli("inspect", path, "--json").out)["build"]
        assert wanted.items() <= build.items()
        assert build == nnopt.inspect(path)["build"]
    text = cli("inspect", "first.nnx").out
    assert all(x in text for x in ("first.onnx", digest, "-O1 --target cpu --threads 1 --shape x="))


def test_a_source_that_has_changed_since_compiling_gets_no_hash(tmp_path):
    model = nnopt.compile(dense(8, 8).save(tmp_path / "dense.onnx"), 0)
    dense(8, 9).save(tmp_path / "dense.onnx")
    model.save(tmp_path / "dense.nnx")
    assert nnopt.inspect(tmp_path / "dense.nnx")["build"]["sha256"] is None


def test_the_options_that_built_a_file_may_be_given_again(cli, tmp_path, monkeypatch):
    g = Graph()
    g.output("y", "Abs", g.input("x", g.normal(3, 4), ["batch", 4]))
    cli("build", g.save(tmp_path / "abs.onnx"), "--dim", "batch=3", "-o", "abs.nnx")
    assert "float32[3, 4]" in cli("run", "abs.nnx", "--dim", "batch=3", "-O1").out
    monkeypatch.setattr("nnopt.compilation.steps.make_program", None)
    assert "float32[3, 4]" in cli("run", "abs.nnx", "--dim", "batch=3").out
    np.testing.assert_array_equal(
        nnopt.compile("abs.nnx", dims={"batch": 3})(g.feeds["x"]), abs(g.feeds["x"])
    )
    error = cli("run", "abs.nnx", "--dim", "batch=2", status=1).err
    assert "built with batch=3; for 2, build it again from abs.onnx" in error


def test_saving_never_takes_the_name_of_a_source(cli, saved, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(b"the model")
    with pytest.raises(nnopt.UsageError, match=r"\.nnx file"):
        nnopt.load_compiled(saved).save(path)
    assert path.read_bytes() == b"the model"


@pytest.mark.parametrize("peer", ["onnxruntime", "tensorflow", "litert"])
def test_no_other_runtime_is_timed_on_an_artifact(cli, saved, peer):
    assert "that it was built from" in cli("bench", saved, "--against", peer, status=2).err


def test_a_file_for_one_thread_does_not_claim_more(tmp_path):
    nnopt.compile(dense(8, 8).model(), 1, threads=1).save(tmp_path / "dense.nnx")
    with pytest.warns(UserWarning, match="build it with --threads 4"):
        assert nnopt.load_compiled(tmp_path / "dense.nnx", threads=4).threads == 1


def test_a_narrow_type_loads_in_a_fresh_process(tmp_path):
    g = Graph()
    g.output("y", "Cast", g.input("x", g.normal(4)), to=TensorProto.BFLOAT16)
    nnopt.compile(g.model(), 0).save(tmp_path / "cast.nnx")
    assert "y: bfloat16[4]" in run_python("-m", "nnopt", "run", tmp_path / "cast.nnx").stdout


def test_verify_says_when_it_did_not_check_the_stored_code(tmp_path):
    nnopt.compile(dense(8, 8).model(), threads=1).save(path := tmp_path / "dense.nnx")
    assert nnopt.verify(path)["notes"] == []
    assert "compiled again" in nnopt.verify(path, opt_level=1)["notes"][0]


def test_saving_over_a_loaded_file_leaves_its_model_working(net, saved, tmp_path):
    path = tmp_path / "net.nnx"
    path.write_bytes(saved.read_bytes())
    model = nnopt.load_compiled(path)
    nnopt.compile(dense(8, 8).model(), 0).save(path)
    assert_same(model.run(net.feeds), net.expected)


def test_a_build_that_is_killed_while_writing_leaves_the_earlier_file(saved, tmp_path):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "net.nnx").write_bytes(b"earlier")
    code = f"""
import sys, time, pathlib, nnopt.artifacts.artifact as artifact
from nnopt.cli.main import main
def write_half(file, sections, threads):
    file.write(bytes(100000)); file.flush()
    pathlib.Path({str(tmp_path / "writing")!r}).touch()
    time.sleep(60)
artifact.write_container = write_half
main(["build", {str(saved)!r}, "-O0", "-o", {str(path)!r}])
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while not (tmp_path / "writing").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert [(x.name, x.read_bytes()) for x in path.parent.glob("[!.]*")] == [
        (path.name, b"earlier")
    ]


def test_saving_into_a_pipe(saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    model = nnopt.load_compiled(saved)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        model.save(pipe)
    assert received.result() == saved.read_bytes()


def test_format_1_still_opens():
    folder = Path(__file__).parents[2] / "fixtures" / "nnx1"
    feeds, expected = read_npz(folder / "inputs.npz"), read_npz(folder / "expected.npz")
    assert_same(nnopt.compile(folder / "net.nnx").run(feeds), expected)
    if read_artifact(folder / "net.nnx").build.processor.obstacle() is None:
        assert_same(nnopt.load_compiled(folder / "net.nnx").run(feeds), expected)
