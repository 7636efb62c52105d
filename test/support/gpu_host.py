"""A stand-in for a GPU that runs, on this processor, the LLVM IR that NVPTX is given.

It sits under the real runtime, which supplies every launch's sizes and arguments. Only NVIDIA's
intrinsics are replaced, by the functions in `gpu_host.c`.
"""

import ctypes
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline
from nnopt.runtime.cpu.library import Library
from nnopt.runtime.gpu import cuda
from nnopt.runtime.gpu.device import Device
from nnopt.runtime.gpu.model import GpuModel
from nnopt.targets import cpu
from nnopt.targets.gpu.backends import cuda_program, cuda_text
from nnopt.targets.gpu.devices import Cuda, find_gpu

MARGIN = 1024
"""Bytes on each side of a buffer. As floats they are NaN, and they must stay as they are."""

DYNAMIC_ARRAY = rf"internal \1 [{99 << 10} x i8] undef"

_VERDICTS = {1: "some threads wait for others that never come", 2: "a vector is misaligned"}
_FUNCTIONS = {
    "read.ptx.sreg.ctaid.x": "host_block_id",
    "read.ptx.sreg.tid.x": "host_thread_id",
    "barrier.cta.sync.aligned.all": "host_barrier",
    "bar.sync": "host_barrier",  # As LLVM 20 spells it.
    "shfl.sync.bfly.i32": "host_shuffle",
    "f2tf32.rna": "host_to_tf32",
}
_HOOKS = {
    "host_check_alignment": "void @host_check_alignment(ptr, i32)",
    "host_mma": "void @host_mma(ptr, i32)",
    "host_dot": "i32 @host_dot(i32, i32, i32, i32, i32)",
}
_SUMS = "{ float, float, float, float }"


def lowered(module, passes=0, target="cuda:sm_80", stage=Stage.LLVM):
    """A copy of a module of any stage, after a level or a list of passes."""
    module = module.clone()
    Pipeline.of(passes, find_gpu(target)).run(module, stage)
    return module


def on_host(module, passes=0, backwards=False):
    """The model that a CUDA target makes of a module. `backwards` runs the last thread first."""
    module, target = lowered(module, passes), find_gpu("cuda:sm_80")
    code = cuda_text(module, target, "llvm-ir").encode()
    program = replace(cuda_program(module, target), code=code)
    return GpuModel(program, HostDevice(backwards))


@contextmanager
def standing_in():
    """Within it, whatever is compiled for CUDA passes through NVPTX and then runs on the host."""

    def program(module, target):
        code = cuda_text(module, target, "llvm-ir").encode()
        return replace(cuda_program(module, target), code=code)

    with (
        mock.patch("nnopt.targets.gpu.backends.cuda_program", program),
        mock.patch.object(Cuda, "check_runs_here"),
        mock.patch.object(cuda, "open_device", lambda _: HostDevice(backwards=False)),
    ):
        yield


class HostDevice(Device):
    clock = "the host's clock"

    def __init__(self, backwards):
        super().__init__("the host harness")
        self.backwards = backwards

    def load(self, code, blocks):
        threads = {name: block.threads for name, block in blocks.items()}
        bodies = dict(re.findall(r"define ptx_kernel void @(\w+)(.*?)\n}", code.decode(), re.S))
        for name, count in threads.items():
            group = re.search(r"#\d+ {", bodies[name])[0].removesuffix(" {")
            assert re.search(rf'attributes {group} = .*"nvvm.reqntid"="{count}"', code.decode())
        entries = [_entry(name, bodies[name].partition("\n")[0]) for name in threads]
        fibres = _fibres()
        imports = {name: _address(fibres[name]) for name in (*_FUNCTIONS.values(), *_HOOKS)}
        self.library = Library(
            [_object_code("\n".join([_for_host(code.decode()), *entries]))],
            [f"run.{name}" for name in threads],
            imports,
        )
        meeting = re.compile(r"nvvm\.(bar|shfl|mma)")
        return {
            name: (name, self.library.address(f"run.{name}"), bool(meeting.search(bodies[name])))
            for name in threads
        }

    def allocate(self, sizes):
        return [_Memory(size) for size in sizes]

    def launch(self, kernel, blocks, threads, arguments):
        name, entry, meets = kernel
        buffers = [x for x in arguments if isinstance(x, _Memory)]
        words = np.array([getattr(x, "address", x) for x in arguments], np.int64)

        def run():
            pointers = ctypes.c_void_p(entry), ctypes.c_void_p(words.ctypes.data)
            verdict = _fibres().host_launch(*pointers, blocks, threads, meets, self.backwards)
            assert verdict == 0, f"in {name}, {_VERDICTS[verdict]}"
            assert all(buffer.is_intact for buffer in buffers), f"{name} stores out of bounds"

        return run

    def copy(self, destination, source, size, offset=0):
        return lambda: np.copyto(destination.bytes[offset : offset + size], source.bytes[:size])

    def set_word(self, memory, value):
        return lambda: memory.bytes[:8].view(np.int64).fill(value)

    def upload(self, memory, data):
        memory.bytes[: data.size] = data

    def download(self, data, memory):
        data[:] = memory.bytes[: data.size]

    def finish(self):
        """Every command has run by the time that it returns."""

    def timed(self, launch):
        start = time.perf_counter()
        launch()
        return start, time.perf_counter()

    def seconds(self, timed):
        return timed[1] - timed[0]


class _Memory:
    def __init__(self, size):
        self._whole = np.full(size + 2 * MARGIN + 16, 0xFF, np.uint8)
        self._start = MARGIN + -self._whole.ctypes.data % 16
        self.bytes = self._whole[self._start : self._start + size]
        self.address = self._whole.ctypes.data + self._start

    @property
    def is_intact(self):
        margins = self._whole[: self._start], self._whole[self._start + self.bytes.size :]
        return all(margin.min() == 0xFF for margin in margins)


def _for_host(code):
    """The same functions with the host's calling convention, and each vector's address checked."""
    code = re.sub(r"(?m)^target .*|ptx_kernel ", "", code)
    code = re.sub(r"external (addrspace\(3\) global) \[0 x i8\]", DYNAMIC_ARRAY, code)
    code = re.sub(r"(?m)^declare .*@llvm\.nvvm\.(mma|idp4a).*", "", code)
    code = re.sub(r"(?m)^(declare .*@llvm\.nvvm\..*) #\d+$", r"\1", code)
    code = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda x: f"@{_FUNCTIONS.get(x[1], x[1])}", code)
    code = re.sub(
        r"(?m)^(  (?:%\S+ = load|store) <.*?, ptr (.+)), align (\d+)$",
        r"  call void @host_check_alignment(ptr \2, i32 \3)\n\1, align 1",
        code,
    )
    return "\n".join(
        [
            code,
            *(f"declare {signature}" for signature in _HOOKS.values()),
            _mma("mma.m16n8k8.row.col.tf32", "i32", 1),
            _mma("mma.m16n8k16.row.col.f32.f32", "<2 x half>", 2),
            *(_dot(a, b) for a in "su" for b in "su"),
        ]
    )


def _mma(name, factor, packed):
    """Passes the registers in memory, which C can read."""
    values = [f"{kind} %r{n}" for n, kind in enumerate([factor] * 6 + ["float"] * 4)]
    stores = (
        f"%p{n} = getelementptr i32, ptr %words, i32 {n} store {value}, ptr %p{n}"
        for n, value in enumerate(values)
    )
    return f"""define internal {_SUMS} @{name}({", ".join(values)}) {{
      %words = alloca [10 x i32] {" ".join(stores)}
      call void @host_mma(ptr %words, i32 {packed})
      %sums = load {_SUMS}, ptr %p6 ret {_SUMS} %sums }}"""


def _dot(a, b):
    return f"""define internal i32 @idp4a.{a}.{b}(i32 %a, i32 %b, i32 %c) {{
      %sum = call i32 @host_dot(i32 %a, i32 %b, i32 %c, i32 {int(a == "s")}, i32 {int(b == "s")})
      ret i32 %sum }}"""


def _entry(name, parameters):
    """Calls a kernel with arguments that lie in an array of words."""
    kinds = list(enumerate(re.findall(r"[( ](ptr|i64|i32) ", parameters)))
    loads = (
        f"%p{n} = getelementptr i64, ptr %words, i32 {n} %a{n} = load {kind}, ptr %p{n}"
        for n, kind in kinds
    )
    return f"""define void @run.{name}(ptr %words) {{ {" ".join(loads)}
      call void @{name}({", ".join(f"{kind} %a{n}" for n, kind in kinds)}) ret void }}"""


def _object_code(text):
    host = cpu.host()
    module = host.parse(text)
    machine = llvm.Target.from_triple(host.triple).create_target_machine(
        host.llvm_cpu, host.features, opt=0, reloc="pic", codemodel="small"
    )
    return machine.emit_object(module)


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@cache
def _fibres():
    if shutil.which("cc") is None:
        pytest.skip("the host harness needs a C compiler; install gcc")
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "gpu_host.so"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
        return ctypes.CDLL(str(library))
