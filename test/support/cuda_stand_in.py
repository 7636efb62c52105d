"""Building the stand-in for the CUDA driver, loading it in libcuda's place, and reading its log."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(os.environ.get("NNOPT_BINDING_DIR") or Path(__file__).parents[2] / "build/binding")
"""Where test/binding/build_pycuda.sh has put pycuda and NVIDIA's headers."""

PYCUDA, HEADERS = FOLDER / "python", FOLDER / "toolkit/nvidia/cu13/include"


def build(folder):
    """Whatever else pycuda imports from the driver becomes a function that logs a violation."""
    (extension,) = PYCUDA.glob("pycuda/_driver*.so")
    symbols = subprocess.check_output(["nm", "-Du", extension], text=True).split()
    rest = "int stand_in_unexpected(const char *);\n" + "".join(
        f'__attribute__((weak)) int {name}() {{ return stand_in_unexpected("{name}"); }}\n'
        for name in symbols
        if name.startswith("cu")
    )
    (folder / "rest.c").write_text(rest)
    sources = [Path(__file__).with_suffix(".c"), folder / "rest.c"]
    options = ["-shared", "-fPIC", "-w", f"-I{HEADERS}"]
    library = folder / "libcuda.so.1"
    subprocess.check_call(["cc", *options, *sources, "-Wl,-soname,libcuda.so.1", "-o", library])
    return library


class StandIn:
    def __init__(self, library, log):
        self.path, self._log = library, log
        self._log.touch()
        os.environ["STAND_IN_LOG"] = str(self._log)
        # Once a library of this name is loaded, nothing looks for another.
        self.library = ctypes.CDLL(str(library))

    @contextmanager
    def recording(self):
        """Gives a list that afterwards holds the calls, each split into words."""
        calls = []
        with self._log.open() as log:
            log.seek(0, os.SEEK_END)
            yield calls
            calls += map(str.split, log)

    def variable(self, name):
        kind = ctypes.c_size_t if name.endswith("bytes") else ctypes.c_int
        return kind.in_dll(self.library, f"stand_in_{name}")

    @contextmanager
    def having(self, name, value):
        variable = self.variable(name)
        before, variable.value = variable.value, value
        try:
            yield
        finally:
            variable.value = before
