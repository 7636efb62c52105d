"""The file that holds a compiled model."""

import struct

import numpy as np
import pytest
from processes import run_python

from nnopt.abi import ALIGNMENT
from nnopt.errors import ModelError
from nnopt.runtime.container import MAGIC, VERSION, Container, write_container
from nnopt.support.chunks import CHUNK_BYTES

SECTIONS = {"code": b"some code", "empty": b"", "weights": bytes(range(1, 200))}


@pytest.fixture
def path(tmp_path):
    with (tmp_path / "file").open("wb") as file:
        write_container(file, SECTIONS)
    return tmp_path / "file"


def read(path, names=tuple(SECTIONS)):
    with path.open("rb") as file:
        container = Container(file)
        return {name: container.read(name) for name in names}


def test_a_reader_takes_the_sections_that_it_knows(path):
    assert read(path) == SECTIONS
    assert read(path, ["weights"]) == {"weights": SECTIONS["weights"]}
    assert path.read_bytes().index(SECTIONS["weights"]) % ALIGNMENT == 0
    with pytest.raises(ModelError, match="no section 'absent'"):
        read(path, ["absent"])


def test_no_flipped_byte_gives_wrong_data(path):
    whole = path.read_bytes()
    for position, byte in enumerate(whole):
        path.write_bytes(whole[:position] + bytes([byte ^ 0x40]) + whole[position + 1 :])
        try:
            sections = read(path)
        except ModelError:
            continue
        assert (sections, byte) == (SECTIONS, 0)  # It was padding.


def test_every_truncation_is_found(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError):
            read(path, [])


def test_another_version_is_refused(path):
    path.write_bytes(MAGIC + struct.pack("<I", VERSION + 1) + path.read_bytes()[12:])
    with pytest.raises(ModelError, match=f"format {VERSION + 1}"):
        read(path)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_sections_are_read_and_checked_in_chunks(path, threads):
    data = np.random.default_rng(0).bytes(3 * CHUNK_BYTES + 5)
    with path.open("w+b", buffering=0) as file:
        write_container(file, {"weights": data}, threads)
        block = Container(file, threads).read_aligned("weights")
        assert block.tobytes() == data
        assert block.ctypes.data % ALIGNMENT == 0
        file.seek(-CHUNK_BYTES, 2)
        file.write(b"damage")
        with pytest.raises(ModelError, match="damaged"):
            Container(file, threads).read_aligned("weights")


def test_chunks_are_still_read_once_the_main_thread_has_ended():
    code = """
import atexit
from nnopt.support.chunks import CHUNK_BYTES, map_chunks
atexit.register(lambda: print(map_chunks(lambda a, b: b - a, CHUNK_BYTES + 5, 2)))
"""
    assert run_python("-c", code).stdout.strip() == str([CHUNK_BYTES, 5])
