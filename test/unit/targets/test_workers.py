"""Worker processes change nothing but the time, wherever the compiler is called from."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime
from processes import run_python

import nnopt
from nnopt.artifacts.artifact import read_artifact
from nnopt.lowering.schedules import choose
from nnopt.targets import workers
from nnopt.targets.cpu import host
from nnopt.targets.workers import CodeQueue

EAGER = "import nnopt.targets.workers as w; w.BYTES_PER_WORKER = 0"


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(workers, "BYTES_PER_WORKER", 0)
    monkeypatch.setenv("NNOPT_COMPILE_JOBS", "2")


def layers():
    g = Graph()
    x = g.input("x", g.normal(5, 16), ["n", 16])
    for before, after in ((16, 40), (40, 24), (24, 56)):
        x = g.op("Tanh", g.op("MatMul", x, g.normal(before, after)))
    g.output("y", "Softmax", x)
    return g


def function(number):
    return f"define i64 @f{number}() {{\n  ret i64 {number}\n}}"


def slow_function():
    products = (f"  %v{n + 1} = fmul <16 x float> %v{n}, %v{n // 2}" for n in range(30000))
    head = "define <16 x float> @f(<16 x float> %v0) {"
    return "\n".join([head, *products, "  ret <16 x float> %v30000", "}"])


def children(parent):
    listed = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    return [int(x) for x in listed if b"llvm_backend" in Path(f"/proc/{x}/cmdline").read_bytes()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def wait_until_taken(queue):
    wait_until(lambda: not select.select([queue._tickets], [], [], 0)[0])


def test_the_code_is_the_same_for_any_number_of_processes(tmp_path, monkeypatch):
    g, code = layers(), set()
    for jobs in "124":
        monkeypatch.setenv("NNOPT_COMPILE_JOBS", jobs)
        (model := nnopt.compile(g.model())).save(tmp_path / "m.nnx")
        assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
        code.add(read_artifact(tmp_path / "m.nnx").program.objects)
    assert len(code) == 1
    assert children(os.getpid()) == []


def test_the_first_kernel_is_submitted_before_the_last_is_scheduled(monkeypatch):
    events, adopt, submit = [], choose.adopt, CodeQueue.submit
    monkeypatch.setattr(choose, "adopt", lambda *args: events.append("scheduled") or adopt(*args))
    monkeypatch.setattr(CodeQueue, "submit", lambda *args: events.append("sent") or submit(*args))
    nnopt.compile(layers().model())
    assert events[:4] == ["scheduled", "sent", "scheduled", "sent"]


def test_a_worker_gives_the_bytes_that_this_process_would():
    with CodeQueue() as queue:
        for number in range(3):
            queue.submit(host().generator, function(number))
        wait_until_taken(queue)
        assert queue.results() == [host().object_code(function(n)) for n in range(3)]


def test_more_jobs_than_the_pipe_holds(monkeypatch):
    monkeypatch.setattr(workers, "BYTES_PER_WORKER", 1 << 30)
    with CodeQueue() as queue:
        fcntl.fcntl(queue._tickets, fcntl.F_SETPIPE_SZ, 4096)
        for number in range(300):
            queue.submit(host().generator, function(number))
        assert len(set(queue.results())) == 300


def test_a_worker_that_is_killed_is_an_error():
    with CodeQueue() as queue:
        queue.submit(host().generator, function(0))
        wait_until_taken(queue)
        os.kill(*children(os.getpid()), signal.SIGKILL)
        with pytest.raises(nnopt.Error, match="was killed, perhaps for lack of memory"):
            queue.results()


def test_what_llvm_rejects_in_a_worker_is_named():
    with CodeQueue() as queue:
        queue.submit(host().generator, "define nonsense")
        wait_until_taken(queue)
        with pytest.raises(nnopt.Error, match=r"ended with an error: .*expected type"):
            queue.results()


@pytest.mark.parametrize("python", ["/absent/python", "/bin/true", None])
def test_without_a_python_to_start_this_process_does_it_all(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    g = layers()
    assert_same(nnopt.compile(g.model()).run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize(
    "hardship",
    [
        "os.close(0); os.close(1)",
        "os.close(2)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (5, 5))",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (len(jobs[0]) + len(cpu.features) + 200,) * 2)",
    ],
)
def test_a_process_that_is_short_of_something_compiles_all_the_same(hardship):
    code = f"""{EAGER}
import os, resource, select, signal, time
from nnopt.targets.cpu import host
cpu, jobs = host(), {[*map(function, range(3))]!r}
expected = [*map(cpu.object_code, jobs)]
{hardship}
with w.CodeQueue() as queue:
    for job in jobs:
        queue.submit(cpu.generator, job)
    while queue._workers and select.select([queue._tickets], [], [], 0)[0]:
        assert queue._workers[0][0].poll() is None
        time.sleep(0.01)
    assert queue.results() == expected
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=120)


def test_a_wrong_number_of_jobs_is_refused(monkeypatch):
    monkeypatch.setenv("NNOPT_COMPILE_JOBS", "0")
    with pytest.raises(nnopt.UsageError, match="NNOPT_COMPILE_JOBS"):
        nnopt.compile(layers().model())


def test_threads_compile_at_once():
    g = layers()
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(nnopt.compile, [g.model()] * 3):
            assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_a_daemonic_process_and_a_script_with_no_guard(tmp_path):
    path = layers().save(tmp_path / "m.onnx")
    (script := tmp_path / "script.py").write_text(f"""
import multiprocessing, nnopt
{EAGER}
print("started", flush=True)
def work():
    print(len(nnopt.compile({str(path)!r}).outputs), flush=True)
work()
child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join()
""")
    assert run_python(script).stdout.split() == ["started", "1", "1"]


def test_a_busy_worker_ends_with_its_parent(tmp_path):
    (tmp_path / "slow.ll").write_text(slow_function())
    code = f"""{EAGER}
import time
from nnopt.targets.cpu import host
with w.CodeQueue() as queue:
    for _ in range(200):
        queue.submit(host().generator, open({str(tmp_path / "slow.ll")!r}).read())
        time.sleep(0.1)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        (worker,) = wait_until(lambda: children(parent.pid))
        time.sleep(0.5)
        parent.kill()
    status = Path(f"/proc/{worker}/status")
    wait_until(lambda: not status.exists() or "zombie" in status.read_text())


def test_a_model_compiles_once_the_main_thread_has_ended():
    code = """
import atexit, concurrent.futures.thread
import numpy as np, nnopt, onnx.parser
text = "g(float[2] x) => (float[2] y) <float[2] w = {3, 4}> {y = Mul(x, w)}"
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
atexit.register(lambda: print(nnopt.compile(model, threads=2)(np.float32([1, 2]))))
"""
    done = run_python("-c", code)
    assert done.stdout.strip() == "[3. 8.]", done.stderr
