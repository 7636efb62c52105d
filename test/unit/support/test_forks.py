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


ENDLESS_EVALUATION = """
import faulthandler, os, threading, warnings
import onnx.parser
import nnopt
from nnopt.dialects.nn.interpreter.reference import Evaluator

warnings.simplefilter("ignore")
faulthandler.dump_traceback_later(60, exit=True)
module = nnopt.load(onnx.parser.parse_model('''<ir_version: 9, opset_import: ["" : 18]>
endless (float x, bool go) => (float y) {
    y = Loop("", go, x) <body = body (int64 n, bool a, float old) => (bool b, float new) {
        new = Neg(old)  b = Equal(new, new) }> }'''))
running, evaluate_op = threading.Event(), Evaluator.op
Evaluator.op = lambda *args: running.set() or evaluate_op(*args)
threading.Thread(target=nnopt.evaluate, args=(module, {"x": 1, "go": True}), daemon=True).start()
running.wait()
os._exit(os.fork() and os.wait()[1])
"""


def test_an_endless_evaluation_lets_a_fork_pass():
    done = run_python("-c", ENDLESS_EVALUATION)
    assert (done.returncode, done.stderr) == (0, "")
