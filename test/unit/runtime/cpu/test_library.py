"""Linking object code into the process."""

import pytest
from processes import run_python

from nnopt.errors import ModelError
from nnopt.runtime.cpu.library import Library
from nnopt.targets.cpu import find_cpu

FRAGMENTED = '''
import ctypes, mmap
from nnopt.runtime.cpu.library import Library
from nnopt.targets.cpu import find_cpu

def reserve(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, 0)

code = find_cpu("cpu").object_code("""
@table = private constant [65536 x i8] zeroinitializer
define ptr @find() { ret ptr @table }
""")
first = Library([code], ["find"])
# One hole is left. The code would fit in it, but the table only 2 GiB away.
kept = [reserve(4096) for _ in range(20000)]
hole = reserve(8192)
kept += [reserve(4096), reserve(2 << 30), *(reserve(4096) for _ in range(1000))]
hole.close()
library = Library([code], ["find"])
address = library.address("find")
print(abs(ctypes.CFUNCTYPE(ctypes.c_int64)(address)() - address))
'''


def test_constants_stay_near_their_code_in_a_fragmented_address_space():
    done = run_python("-c", FRAGMENTED)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 1 << 20


def test_a_missing_symbol_or_damaged_code_is_an_error():
    code = find_cpu("cpu").object_code(
        "declare void @absent()\ndefine void @run() { call void @absent()\nret void }"
    )
    for faulty in (code, code[: len(code) // 2]):
        with pytest.raises(ModelError, match="cannot load the compiled code"):
            Library([faulty], ["run"])
