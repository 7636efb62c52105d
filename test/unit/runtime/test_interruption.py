"""A long run stops for Ctrl-C and for `RunOptions.terminate`, and the model works afterwards."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from gpu_engines import require_opencl
from onnx_graph import Graph, f32, i64

import nnopt
from nnopt.runtime.interruption import stop_when


def halving():
    """Halves its input until that is small, which infinity never is."""
    g = Graph()
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(np.float32, []))
    half = body.op("Mul", "v", f32(0.5))
    graph = body.giving(body.op("Greater", half, f32(0.2)), half)
    g.output("y", "Loop", "", np.array(True), g.input("x", f32(1)), body=graph)
    return g, {"x": f32(np.inf)}, f32(0.125)


def counting():
    g = Graph()
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(np.float32, []))
    graph = body.giving("go", body.op("Add", "v", f32(1)))
    g.output("y", "Loop", g.input("n", i64(3)), "", f32(0), body=graph)
    return g, {"n": i64(2**39)}, f32(3)


LOOPS = pytest.mark.parametrize("loop", [halving, counting])


@contextmanager
def soon(action):
    timer = threading.Timer(0.05, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@LOOPS
@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_loop_stops_both_ways(loop, target):
    if target == "opencl":
        require_opencl()
    g, endless, expected = loop()
    model, stop = nnopt.compile(g.model(), target=target), threading.Event()
    assert model.run(g.feeds)["y"] == expected
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        model.run(endless)
    assert model.run(g.feeds)["y"] == expected
    with pytest.raises(nnopt.TerminatedError), soon(stop.set):
        stop_when(stop.is_set, lambda: model.run(endless))
    assert model.run(g.feeds)["y"] == expected


@LOOPS
def test_terminate_stops_a_run_on_another_thread(loop):
    g, endless, expected = loop()
    session, options = nnopt.InferenceSession(g.model().SerializeToString()), nnopt.RunOptions()
    raised = []

    def run():
        with pytest.raises(nnopt.TerminatedError) as error:
            session.run(None, endless, options)
        raised.append(error)

    with soon(lambda: setattr(options, "terminate", True)):
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(60)
    assert raised
    assert session.run(None, g.feeds) == [expected]
    with pytest.raises(nnopt.TerminatedError):
        session.run(None, g.feeds, options)
    options.terminate = False
    assert session.run(None, g.feeds, options) == [expected]


def test_a_run_with_no_loop_stops_between_its_kernels():
    g = Graph()
    x = w = g.input("x", f32([[1]]), ["n", "n"])
    for _ in range(300):
        x = g.op("MatMul", x, w)
    g.outputs.append(x)
    model, questions = nnopt.compile(g.model(), 0), iter([False, True])
    with pytest.raises(nnopt.TerminatedError):
        stop_when(lambda: next(questions), lambda: model(np.eye(400, dtype=np.float32)))
    assert model(f32([[1]])) == 1


def test_a_handler_that_returns_lets_the_run_finish():
    g, _, _ = counting()
    model, handled = nnopt.compile(g.model()), []
    signal.signal(signal.SIGINT, lambda *_: handled.append(model(i64(2))))
    while not handled:
        with soon(press_ctrl_c):
            assert model(i64(2**26)) == 2**24  # Where float32 stops counting.
    assert set(map(float, handled)) == {2}


def test_ctrl_c_is_not_lost_where_a_buffer_grows():
    """The signal comes during the product, and the next Python to run is that which allocates."""
    g = Graph()
    x = g.input("x", f32([[1]]), ["n", "n"])
    g.output("y", "NonZero", g.op("MatMul", x, x))
    model = nnopt.compile(g.model(), 0)
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        while True:
            model(np.ones((500, 500), np.float32))
    np.testing.assert_array_equal(model(np.eye(2, dtype=np.float32)), [[0, 1], [0, 1]])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_two_signals_at_once_leave_the_model_usable():
    """The second handler runs while the first one's exception is being dealt with."""
    g, endless, expected = halving()
    model = nnopt.compile(g.model())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for _ in range(2):
            send_both = soon(lambda: (press_ctrl_c(), os.kill(os.getpid(), signal.SIGUSR1)))
            with send_both, pytest.raises(KeyboardInterrupt):
                model.run(endless)
            assert model.run(g.feeds)["y"] == expected
    finally:
        signal.signal(signal.SIGUSR1, before)
