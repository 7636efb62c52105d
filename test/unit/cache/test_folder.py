"""The cache's folder: its place, its bound, and what can go wrong in it."""

import errno
import os
import stat
import sys

import pytest
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.cache import folder as folder_module
from nnopt.cache.folder import CacheFolder

A, B, C, D = (letter * 64 for letter in "abcd")


@pytest.fixture
def compile_and_check(path, layer):
    feeds = layer().feeds
    return lambda: assert_same(nnopt.compile(path).run(feeds), run_onnxruntime(path, feeds))


def held(cache):
    return [key for key in (A, B, C, D) if (cache.path / f"{key}.entry").exists()]


def read_data(container):
    return container.read("data")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data + b"more",
        lambda data: bytes(len(data)),
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    ],
    ids=["emptied", "truncated", "extended", "zeroed", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(folder, compile_and_check, compilations, damage):
    compile_and_check()
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    compile_and_check()
    compile_and_check()
    assert compilations.call_count == 2


def test_an_entry_under_another_name_is_a_miss(folder):
    cache = CacheFolder(folder, 10_000)
    cache.store(A, {"data": b"a"})
    assert cache.load(A, read_data) == b"a"
    (folder / f"{A}.entry").rename(folder / f"{B}.entry")
    assert cache.load(B, read_data) is None


def test_the_least_recently_used_goes_first(folder):
    cache = CacheFolder(folder, 35_000)
    for key in (A, B, C):
        cache.store(key, {"data": bytes(10_000)})
    cache.load(A, read_data)
    cache.store(D, {"data": bytes(10_000)})
    assert held(cache) == [A, C, D]


def test_an_entry_larger_than_the_bound_evicts_nothing(folder):
    cache = CacheFolder(folder, 5_000)
    cache.store(A, {"data": b"a"})
    cache.store(B, {"data": bytes(4_990)})
    assert held(cache) == [A]


def test_the_number_of_entries_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_ENTRIES", 2)
    cache = CacheFolder(folder, 1 << 30)
    for key in (A, B, C):
        cache.store(key, {"data": b""})
    assert held(cache) == [B, C]


def test_the_environment_sets_the_bound(folder, layer, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "100K")
    for scale in range(1, 5):
        nnopt.compile(layer(scale, width=256).model(), 0)
        assert 32 << 10 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 100 << 10


def test_eviction_takes_only_the_cache_s_own_files(folder):
    folder.mkdir(parents=True)
    (folder / f"{C}.entry").mkdir()
    foreign = [folder / "notes.txt", folder / "model.entry", folder.parent / f"{D}.entry"]
    abandoned, in_progress = (folder / f".nnopt-{digit * 12}.tmp" for digit in "01")
    for file in (*foreign, abandoned):
        file.write_bytes(bytes(10_000))
        os.utime(file, (0, 0))
    in_progress.touch()
    CacheFolder(folder, 1_000).store(A, {"data": b"a"})
    assert all(file.exists() for file in (*foreign, in_progress, folder / f"{C}.entry"))
    assert not abandoned.exists()


def test_a_bound_of_zero_turns_the_cache_off(folder, compile_and_check, compilations, monkeypatch):
    compile_and_check()
    before = {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "0")
    compile_and_check()
    assert compilations.call_count == 2
    assert before == {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}


def test_a_bound_that_is_no_size_is_an_error(path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "plenty")
    with pytest.raises(nnopt.UsageError, match="NNOPT_CACHE_SIZE"):
        nnopt.compile(path)


def test_a_folder_that_cannot_be_made_is_no_error(folder, compile_and_check):
    folder.parent.write_text("a file in the way")  # Permissions would not stop root.
    compile_and_check()


def test_a_full_disk_is_no_error_and_leaves_no_draft(folder, compile_and_check, monkeypatch):
    def fill_up(file, *ignored):
        file.write(b"a start")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module, "write_container", fill_up)
    compile_and_check()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_is_private(folder, path, exists):
    if exists:
        folder.mkdir(parents=True)
        folder.chmod(0o775)
    nnopt.compile(path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in folder.iterdir()} == {0o600}


def test_what_others_own_or_could_write_is_not_used(folder, monkeypatch):
    cache = CacheFolder(folder, 10_000)
    for key in (A, B):
        cache.store(key, {"data": b"a"})
    (folder / f"{A}.entry").chmod(0o666)
    assert cache.load(A, read_data) is None
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.load(B, read_data) is None
    cache.store(C, {"data": b"a"})
    assert held(cache) == [A, B]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has a folder of its own for caches")
def test_the_default_place(tmp_path, monkeypatch):
    monkeypatch.delenv("NNOPT_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert CacheFolder.from_environment().path == tmp_path / ".cache/nnopt/compiled"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert CacheFolder.from_environment().path == tmp_path / "caches/nnopt/compiled"
