"""Programs share equal weights in the cache, and large files are hashed only when it matters."""

import zlib
from unittest import mock

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.cache import entries, shared_weights
from nnopt.sources.files import WatchedFile

ROWS, WIDTH = 512, 64
TABLE_BYTES = 4 * ROWS * WIDTH
TABLES = np.random.default_rng(0).standard_normal((4, ROWS, WIDTH), np.float32)
FEEDS = {"rows": np.arange(ROWS)}


@pytest.fixture(autouse=True)
def _small_models_count(monkeypatch):
    monkeypatch.setattr(shared_weights, "MIN_BLOCK_BYTES", TABLE_BYTES)
    monkeypatch.setattr(entries, "_WORTH_MARKING", TABLE_BYTES)


@pytest.fixture
def check(tmp_path):
    """Compiles a model that returns these tables, beside a weight too small to share."""

    def compile_and_check(tables, **options):
        g = Graph()
        rows = g.input("rows", FEEDS["rows"], ["n"])
        for n, table in enumerate(tables):
            picked = g.op("Gather", g.constant(table), rows)
            g.output(f"y{n}", "Add", picked, g.constant(g.normal(WIDTH)))
        path = g.save(tmp_path / "model.onnx")
        model = nnopt.compile(path, **options)
        assert_same(model.run(FEEDS), run_onnxruntime(path, FEEDS))
        return model

    return compile_and_check


def tables_in(folder):
    return round(sum(pack.stat().st_size for pack in folder.glob("*.pack")) / TABLE_BYTES)


def test_other_options_and_siblings_store_only_what_is_new(folder, check, compilations):
    cases = [(TABLES[:3], {}, 3), (TABLES[:3], {"dims": {"n": ROWS}}, 3), (TABLES[:0:-1], {}, 4)]
    for tables, options, stored in cases:
        check(tables, **options)
        assert tables_in(folder) == stored
    for tables, options, _ in cases:
        check(tables, **options)
    assert compilations.call_count == len(cases)


def test_equal_weights_of_one_model_are_stored_once(folder, check, compilations):
    for _ in range(2):
        check(TABLES[[0, 1, 0]])
    assert (tables_in(folder), compilations.call_count) == (2, 1)


def test_an_equal_checksum_is_not_enough(folder, check):
    other = TABLES[0].copy()
    other.view(np.uint8)[0, :5] ^= np.frombuffer(b"\x41\x06\x71\xdb\x01", np.uint8)  # CRC-32's own.
    assert zlib.crc32(other) == zlib.crc32(TABLES[0])
    for tables in ([TABLES[0]], [other], [TABLES[0], other]) * 2:
        check(tables)
    assert tables_in(folder) >= 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda pack: pack.unlink(),
        lambda pack: pack.write_bytes(pack.read_bytes()[:-64] + bytes(64)),
        lambda pack: pack.write_bytes(pack.read_bytes()[:-64]),
        lambda pack: pack.chmod(0o666),
    ],
    ids=["evicted", "zeroed", "truncated", "writable by others"],
)
def test_a_lost_pack_is_a_miss_and_is_made_again(folder, check, compilations, damage):
    check(TABLES[:2])
    damage(next(folder.glob("*.pack")))
    for _ in range(2):
        check(TABLES[:2])
    assert compilations.call_count == 2


def test_a_pack_stays_while_any_program_uses_it(folder, check, compilations, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_SIZE", str(int(2.5 * TABLE_BYTES)))
    for table in (0, 1, 0, 2, 0):
        check(TABLES[[table]])
    assert (tables_in(folder), compilations.call_count) == (2, 3)


def test_a_saved_model_needs_no_pack(folder, check, tmp_path):
    check(TABLES[:1])
    (hit := check(TABLES[:1])).save(tmp_path / "model.nnx")
    for pack in folder.glob("*.pack"):
        pack.unlink()
    assert_same(nnopt.load_compiled(tmp_path / "model.nnx").run(FEEDS), hit.run(FEEDS))


def test_only_a_file_that_the_cache_has_never_seen_is_hashed_on_the_side(check, compilations):
    with mock.patch.object(WatchedFile, "hash_ahead", autospec=True) as hash_ahead:
        check(TABLES[:2])
        assert hash_ahead.called
        hash_ahead.reset_mock()
        check(TABLES[:2])
        assert (hash_ahead.called, compilations.call_count) == (False, 1)


def test_a_change_that_a_glance_overlooks_is_a_miss(check, compilations):
    changed = TABLES[:3].copy()
    changed[1, ROWS // 2] += 1
    for tables in (TABLES[:3], changed):
        check(tables)
    assert compilations.call_count == 2
