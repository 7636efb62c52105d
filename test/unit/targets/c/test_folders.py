"""A library's folder never holds a mix of two builds, and the user's own files survive a build."""

import errno
import os
import signal

import pytest
from onnx_graph import Graph, small_cnn
from processes import run_python

import nnopt
from nnopt.support.folders import write_folder

OLD = {"m.o": b"old code", "m.h": b"old header", "main.c": b"old main", "profile.c": b"profile"}
NEW = {"m.o": b"new code", "m.h": b"new header", "main.c": b"new main"}


def write(folder, files):
    return write_folder(folder, files, "m.h", editable=["main.c"], obsolete=["profile.c"])


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("own", ["notes.txt", "src/app.c"])
def test_a_new_build_replaces_only_the_last(tmp_path, own):
    folder = tmp_path / "a" / "out"
    write(folder, OLD)
    (folder / own).parent.mkdir(exist_ok=True)
    (folder / own).write_bytes(b"mine")
    place = folder.stat().st_ino
    assert write(folder, NEW) == []
    assert contents(folder) == NEW | {own: b"mine"}
    assert folder.stat().st_ino == place, "a shell in the folder would be left in a deleted one"
    assert os.listdir(folder.parent) == ["out"]


def test_edited_files_are_kept(tmp_path):
    write(tmp_path, OLD)
    edits = {"main.c": b"my main", "profile.c": b"my profile"}
    for name, text in edits.items():
        (tmp_path / name).write_bytes(text)
    for _ in range(2):
        assert write(tmp_path, NEW) == ["main.c"]
        assert contents(tmp_path) == NEW | edits


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_something_else_in_the_place_of_the_header_stops_the_build(tmp_path, kind):
    header = tmp_path / "m.h"
    {"file": header.touch, "folder": header.mkdir, "link": lambda: header.symlink_to("x")}[kind]()
    with pytest.raises(nnopt.OutputError, match=r"m\.h is not as nnopt wrote it"):
        write(tmp_path, NEW)
    assert os.listdir(tmp_path) == ["m.h"]


KILLED = """
import os, signal, sys
from pathlib import Path
from nnopt.support.folders import write_folder

steps = iter(range(int(sys.argv[2]), -1, -1))
def count(event, arguments):
    if event.startswith(("open", "os.")) and next(steps, None) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
write_folder(Path(sys.argv[1]), {files!r}, "m.h", [], ["profile.c"])
"""


@pytest.mark.parametrize("rebuilds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_build_killed_at_any_step_leaves_the_old_files_the_new_or_no_header(tmp_path, rebuilds):
    mine = {"notes.txt": b"mine"} if rebuilds else {}
    outcomes = []
    for step in range(1000):
        folder = tmp_path / str(step) / "out"
        if rebuilds:
            write(folder, OLD)
            (folder / "notes.txt").write_bytes(b"mine")
        status = run_python("-c", KILLED.format(files=NEW), folder, step).returncode
        outcomes.append(contents(folder))
        write(folder, NEW)
        assert contents(folder) == NEW | mine
        if status != -signal.SIGKILL:
            break
    before = OLD | mine if rebuilds else {}
    assert status == 0 and outcomes[0] == before and outcomes[-1] == NEW | mine
    for outcome in outcomes:
        assert outcome in (before, NEW | mine) or "m.h" not in outcome
        assert mine.items() <= outcome.items() <= {*before.items(), *NEW.items()}


@pytest.mark.parametrize("failing", NEW)
def test_a_rebuild_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failing):
    write(tmp_path, OLD)
    before, replace = {x.name: x.read_bytes() for x in tmp_path.iterdir()}, os.replace

    def refuse(source, destination):
        if source.read_bytes() == NEW[failing]:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(nnopt.OutputError, match="No space"):
        write(tmp_path, NEW)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_building_needs_no_compiler(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    path = small_cnn().save(tmp_path / "net.onnx")
    out = cli("build", path, "--format", "c", "--target", "riscv32", "-o", "out").out
    written = {"net.o", "net.h", "main.c", "Makefile", "CMakeLists.txt", "board.ld"}
    assert set(contents(tmp_path / "out")) == written
    assert "arena: " in out


def sized_by_data():
    g = Graph("sized_by_data")
    g.output("places", "NonZero", g.input("x", g.normal(5)))
    return g


@pytest.mark.parametrize(
    ("g", "options", "status", "message"),
    [
        (small_cnn("batch"), [], 1, "input 'x' has the dynamic dimension 'batch'"),
        (small_cnn("batch"), [], 1, "--dim batch=1"),
        (sized_by_data(), [], 1, "node 'places'"),
        (sized_by_data(), [], 1, "a size comes from data"),
        (small_cnn(), ["--name", "my-net"], 2, "letters, digits and underscores"),
        (small_cnn(), ["--name", "main"], 2, "try 'model_main'"),
        (small_cnn(), ["--target", "cuda:sm_90"], 2, "for CPUs and boards"),
        (small_cnn(), ["-i", "x.npz"], 2, "needs --self-test"),
        (small_cnn("n"), ["--dim", f"n={2**23}", "--target", "riscv32"], 1, "32-bit code"),
    ],
)
def test_a_refused_build_writes_nothing(cli, tmp_path, g, options, status, message):
    path = g.save(tmp_path / "net.onnx")
    assert message in cli("build", path, "--format", "c", "-o", "out", *options, status=status).err
    assert os.listdir(tmp_path) == ["net.onnx"]
