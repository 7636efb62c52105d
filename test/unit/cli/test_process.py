"""The command as a real process: exit statuses, pipes and the progress display."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest
from processes import run_python

# A small model then counts as a long compilation.
IMPATIENT = """
import nnopt.support.progress
from nnopt.cli.main import command

nnopt.support.progress.QUIET_SECONDS = 0
command()
"""
RUN = ["run", "net.onnx", "-i", "in.npz"]


@pytest.mark.parametrize(
    ("arguments", "status"), [(RUN, 0), (["absent.onnx"], 1), (["net.onnx", "-O-1"], 2)]
)
def test_exit_status(tmp_path, arguments, status):
    done = run_python("-m", "nnopt", *arguments, cwd=tmp_path)
    assert done.returncode == status
    assert done.stderr.count("\n") == (status != 0)
    assert bool(done.stdout) == (status == 0)


def test_the_times_follow_the_output_in_a_shared_pipe(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "nnopt", "inspect", "net.onnx", "-O0", "--time-passes"]
    shown = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert shown.index("peak activation memory") < shown.index("\npass ")


def test_output_does_not_vary_between_processes(cli, tmp_path):
    cli("net.onnx", "-o", "plain.mlir")
    options, text = ["-O3", "--emit", "llvm-ir"], (tmp_path / "plain.mlir").read_text()
    done = run_python("-m", "nnopt", "-", *options, input=text, cwd=tmp_path)
    assert done.stdout == cli("plain.mlir", *options).out


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    command = [sys.executable, "-m", "nnopt", "net.onnx"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_progress_shows_on_a_terminal_and_is_wiped(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", IMPATIENT, *RUN]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):  # Linux ends a terminal with an error.
                shown += chunk
        assert process.stdout.read().startswith(b"y: ")
    assert b"compiling: " in shown
    assert shown.endswith(b"\r\x1b[K")


def test_progress_stays_out_of_a_pipe(tmp_path):
    done = run_python("-c", IMPATIENT, *RUN, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
