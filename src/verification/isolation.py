"""Running code that may be wrong in a process of its own, so that a crash is only a finding."""

from __future__ import annotations

import faulthandler
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from nnopt.abi.entropy import fixed_entropy
from nnopt.errors import Error, InputError
from nnopt.runtime.callable import Model
from nnopt.runtime.cpu.appending import AppendingModel
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.runtime.gpu.states import DeviceState
from nnopt.verification.cases import Arrays


@fixed_entropy()
def run_isolated(model: Model, inputs: Arrays) -> Arrays:
    """Forks only for a CPU: an emulator is a process already, and a GPU's driver cannot fork."""
    if not isinstance(model, CompiledModel | AppendingModel):
        results = model.run(inputs).items()
        return {name: np.asarray(x) if isinstance(x, DeviceState) else x for name, x in results}
    return in_child(lambda: model.run(inputs), InputError, "the generated code")


def in_child(run: Callable[[], Arrays], error: type[Error], culprit: str) -> Arrays:
    """Call `run` in a forked process, and raise `error` if that process dies."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The child needs no other thread.
        child = os.fork()
    if child == 0:
        _answer(run, writing)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != 0:
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        raise error(f"{culprit} crashed ({how})")
    result: Arrays | Exception = pickle.loads(answer)
    if isinstance(result, Exception):
        raise result
    return result


def _answer(run: Callable[[], Arrays], descriptor: int) -> NoReturn:
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        result: Arrays | Exception
        try:
            result = dict(run())
        except Exception as error:
            result = error
        with open(descriptor, "wb") as pipe:
            pickle.dump(result, pipe)
        os._exit(0)
    finally:
        os._exit(1)
