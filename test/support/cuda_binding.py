"""A pytest plugin that runs the stand-in driver's kernels on the host, and checks its log."""

import ctypes
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from functools import cache
from unittest import mock

import numpy as np
import pytest
from gpu_host import HostDevice
from ptxas import assemble

from nnopt.runtime.gpu.device import BlockSize
from nnopt.targets.gpu.backends import cuda_program, cuda_text


class Binding:
    """It needs the compile cache to be off, as it must see each model's LLVM IR."""

    def __init__(self, driver, assembles=False):
        self._driver, self._assembles = driver, assembles
        self._llvm_ir, self._errors = {}, []
        self._compiled = cache(self._compile)
        signature = (None, c_char_p, c_char_p, c_uint, c_uint, c_void_p, c_size_t)
        self._callback = ctypes.CFUNCTYPE(*signature)(self._run_kernel)
        hook = c_void_p.in_dll(self._driver.library, "stand_in_kernel")
        hook.value = ctypes.cast(self._callback, c_void_p).value

    def _compile(self, ptx, name, threads):
        host = HostDevice(backwards=False)
        return host, host.load(self._llvm_ir[ptx], {name: BlockSize(threads)})[name]

    def _run_kernel(self, ptx, name, blocks, threads, parameters, size):
        try:
            host, kernel = self._compiled(ptx, name.decode(), threads)
            words = np.frombuffer(ctypes.string_at(parameters, size) + bytes(-size % 8), np.int64)
            host.launch(kernel, blocks, threads, words)()
        except Exception as error:  # It cannot pass through the driver's frames.
            self._errors.append(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        """The driver is given PTX, and the harness needs the LLVM IR that it came from."""

        def make_and_keep(module, target):
            text = cuda_text(module, target, "llvm-ir")
            program = cuda_program(module, target)
            if self._assembles:  # A real driver compiles the PTX, and refuses what ptxas does.
                assemble(program.code.decode(), target.architecture)
            self._llvm_ir[program.code] = text.encode()
            return program

        with mock.patch("nnopt.targets.gpu.backends.cuda_program", make_and_keep):
            return (yield)

    @pytest.fixture(autouse=True)
    def driver(self, recwarn):
        """No test may break a rule of the driver, or make pycuda give up on freeing something."""
        with self._driver.recording() as calls:
            yield self._driver
        errors, self._errors = self._errors, []
        assert not errors
        assert not [" ".join(words) for words in calls if words[0] == "VIOLATION"]
        assert not [str(x.message) for x in recwarn if "cleaned up" in str(x.message)]
