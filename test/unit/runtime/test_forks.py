"""A child that is forked while other threads use the compiler can call, load and compile."""

from processes import run_python
from scaling_models import scaling

import nnopt

SCRIPT = """
import faulthandler, gc, os, signal, sys, threading, time, warnings
from scaling_models import factor_of, scaling
import nnopt

warnings.simplefilter("ignore")
faulthandler.dump_traceback_later(100, exit=True)
stop, varying = threading.Event(), scaling(2, "case").model()

def fork_and_use():
    if not (child := os.fork()):
        signal.alarm(60)
        assert gc.isenabled()
        assert factor_of(nnopt.load_compiled(sys.argv[1])) == 3
        assert factor_of(nnopt.compile(scaling(4, "case").model(), 1), "case") == 4
        os._exit(0)
    return child

def run(work):
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    children = [time.sleep(0.05) or fork_and_use() for _ in range(5)]
    stop.set()
    for thread in threads:
        thread.join()
    assert not any(os.waitpid(child, 0)[1] for child in children)
    stop.clear()

def keep_compiling():  # The first fork comes while this still imports the compiler.
    while not stop.is_set():
        model = nnopt.compile(varying)
        assert factor_of(model, "case") == 2

def hold_llvm():
    import llvmlite.binding as llvm
    while not stop.is_set():
        with llvm.ffi.lib._lock:
            time.sleep(0.02)
        time.sleep(0.001)

run(keep_compiling)
run(hold_llvm)
"""


def test_forks_at_any_moment(tmp_path):
    nnopt.compile(scaling(3).model(), threads=2).save(tmp_path / "m.nnx")
    done = run_python("-c", SCRIPT, tmp_path / "m.nnx")
    assert (done.returncode, done.stderr) == (0, "")
