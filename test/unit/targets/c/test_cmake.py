"""A library's folder as a subdirectory of a CMake project."""

import re
import shlex
import shutil

import numpy as np
import pytest
from onnx_graph import Graph
from toolchains import call, require_tools

import nnopt

PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(firmware {language})
add_subdirectory("models/the first")
add_subdirectory("${{CMAKE_SOURCE_DIR}}/../another one" another)
add_executable(firmware app.{suffix})
target_link_libraries(firmware PRIVATE {first} nnopt::m)
"""

APP = """
#include <stdio.h>
#include "m.h"
#include "{first}.h"

static unsigned char arena[M_ARENA_BYTES + {FIRST}_ARENA_BYTES];

int main(void) {{
    float x[1] = {{0.5f}}, y[1], z[1];
    if ({first}_run(arena, x, y) || m_run(arena, y, z)) return 1;
    printf("%d\\n", (int)(z[0] * 10000));
    return 0;
}}
"""

TOOLCHAIN = """
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER {CC})
set(CMAKE_C_FLAGS_INIT "{TARGET_FLAGS}")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_EXE_LINKER_FLAGS_INIT "--oslib=semihost --crt0=semihost -Tboard.ld -Wl,--fatal-warnings")
"""


def saved(path, op):
    g = Graph('") message(FATAL_ERROR')
    g.output("${y}", op, g.input("x;)", np.float32([0.5])))
    return g.save(path)


@pytest.mark.parametrize(
    ("target", "language"), [("cpu", "C"), ("cpu", "CXX"), ("cortex-m33", "C"), ("riscv32", "C")]
)
def test_two_models_join_a_project(tmp_path, target, language):
    require_tools(target)
    if shutil.which("cmake") is None:
        pytest.skip("needs cmake: apt install cmake")
    source, build, other = (tmp_path / x for x in ("my firmware", "its build", "another one"))
    model = saved(tmp_path / 'a") ${b} #c.onnx', "Atan")
    threads = 2 if target == "cpu" else 1
    first = nnopt.build_c(model, source / "models/the first", 1, target, threads=threads).name
    nnopt.build_c(saved(tmp_path / "m.onnx", "Neg"), other, 1, target)  # Its name is libm's.
    suffix = "c" if language == "C" else "cpp"
    (source / f"app.{suffix}").write_text(APP.format(first=first, FIRST=first.upper()))
    project = PROJECT.format(language=language, suffix=suffix, first=first)
    (source / "CMakeLists.txt").write_text(project)
    settings = dict(re.findall(r"(?m)^(\w+) = (.*)", (other / "Makefile").read_text()))
    build.mkdir()
    cross = []
    if target != "cpu":
        (build / "board.cmake").write_text(TOOLCHAIN.format(**settings))
        shutil.copy(other / "board.ld", build)
        cross = ["-DCMAKE_TOOLCHAIN_FILE=board.cmake"]
    call("cmake", "-Werror=dev", source, *cross, cwd=build)

    def result():
        call("cmake", "--build", ".", cwd=build)
        return int(call(*shlex.split(settings.get("QEMU", "")), "./firmware", cwd=build))

    assert result() == -int(10000 * np.arctan(0.5))
    nnopt.build_c(saved(tmp_path / "m.onnx", "Abs"), other, 1, target)
    assert result() == int(10000 * np.arctan(0.5))
