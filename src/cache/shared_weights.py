"""Storing equal weights once, for all the programs in the cache that have them.

A program's entry holds only its small weights. The large ones are cut into pieces, which lie in
packs: files that never change, and that are evicted like any entry. The entry says where each
piece is, and is a miss once one of its packs has gone.

A checksum only finds a candidate. A stored piece is used again only if all its bytes are equal.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from nnopt.artifacts.artifact import Artifact
from nnopt.cache.folder import CacheFolder
from nnopt.errors import ModelError
from nnopt.runtime.container import Chunk, Container, Sections
from nnopt.runtime.memory import Bytes, Weights, aligned_bytes
from nnopt.support.chunks import CHUNK_BYTES, map_in_threads

MIN_BLOCK_BYTES = 4 << 20
"""A program with fewer bytes of weights keeps them all in its entry."""

MIN_WEIGHT_BYTES = 64 << 10
"""A smaller weight stays in the entry too."""

MAX_PACK_BYTES = 64 << 20
PACKS_PER_BLOCK = 8
"""Threads write and read packs side by side, so even a small model has several."""

MIN_SHARE = 1 / 8
"""A program keeps its packs in the cache, so it takes nothing from one unless it takes this."""

_Mark = tuple[int, ...]
"""A size and a checksum, as a container lists them."""

_Place = tuple[str, str]
"""A pack's key, and the name of a section in it."""


@dataclass(frozen=True, eq=False)
class _Piece:
    offset: int
    data: Bytes
    checksum: int

    @property
    def mark(self) -> _Mark:
        return self.data.size, self.checksum

    def equals(self, other: bytes | memoryview) -> bool:
        """Weights are padded to whole words, and NumPy compares those without the GIL."""
        words = self.data.view(np.uint64)
        return len(other) == words.nbytes and np.array_equal(words, np.frombuffer(other, np.uint64))


def store_artifact(folder: CacheFolder, key: str, artifact: Artifact) -> None:
    sections = dict(artifact.sections())
    if (size := sum(map(len, sections.values()))) > folder.max_bytes:
        return
    # A program's packs must fit in the cache together, whatever else they hold.
    least_share = max(MIN_SHARE, size / folder.max_bytes)
    layouts = {}
    for name, weights in artifact.weight_sections().items():
        if weights.block.size >= MIN_BLOCK_BYTES:
            pieces = _pieces_of(weights, folder.threads)
            places = _store_pieces(folder, f"{key} {name}", pieces, least_share)
            rows = sorted((x.offset, x.data.size, *place) for x, place in places.items())
            layouts[name] = {"size": weights.block.size, "pieces": rows}
            sections[name] = b"".join(gap.data for gap in _gaps(weights.block, rows))
    folder.store(key, {**sections, "shared": json.dumps(layouts).encode()})


def load_artifact(folder: CacheFolder, key: str) -> Artifact | None:
    def read(entry: Container) -> Artifact:
        layouts = json.loads(entry.read("shared"))

        def read_block(name: str) -> Bytes:
            if name not in layouts:
                return entry.read_aligned(name)
            return _gather(folder, entry.read(name), **layouts[name])

        return Artifact.read(entry, read_block)

    return folder.load(key, read)


_Rows = Sequence[tuple[int, int, str, str]]
"""Each piece's offset, size and place, in the order of the offsets."""


def _gaps(block: Bytes, pieces: _Rows) -> Iterator[Bytes]:
    """Yield the parts of a block that lie between its pieces."""
    start = 0
    for offset, size, _, _ in pieces:
        yield block[start:offset]
        start = offset + size
    yield block[start:]


def _gather(folder: CacheFolder, rest: bytes, size: int, pieces: _Rows) -> Bytes:
    block = aligned_bytes(size)
    wanted: dict[str, list[tuple[str, Bytes]]] = defaultdict(list)
    for offset, length, pack, name in pieces:
        wanted[pack].append((name, block[offset : offset + length]))

    def read_pack(key: str) -> object:
        return folder.load_pack(key, lambda pack: [*starmap(pack.read_into, wanted[key])])

    if None in map_in_threads(read_pack, list(wanted), folder.threads):
        raise ModelError("some of the weights have left the cache")
    left = np.frombuffer(rest, np.uint8)
    for gap in _gaps(block, pieces):
        gap[:], left = left[: gap.size], left[gap.size :]
    return block


def _pieces_of(weights: Weights, threads: int) -> list[_Piece]:
    """Cut each weight from its own start, so that its pieces are the same in every program."""
    spans = [
        (offset, min(offset + CHUNK_BYTES, end))
        for start, end in pairwise([*weights.offsets, weights.block.size])
        if end - start >= MIN_WEIGHT_BYTES
        for offset in range(start, end, CHUNK_BYTES)
    ]

    def piece(span: tuple[int, int]) -> _Piece:
        data = weights.block[slice(*span)]
        return _Piece(span[0], data, zlib.crc32(data.data))

    return map_in_threads(piece, spans, threads)


def _store_pieces(
    folder: CacheFolder, key: str, pieces: Sequence[_Piece], least_share: float
) -> dict[_Piece, _Place]:
    """Find each piece in a pack, or put it in a new one."""
    first: dict[_Mark, _Piece] = {}
    alike = ((x, first.setdefault(x.mark, x)) for x in pieces)
    twins = {x: y for x, y in alike if x is not y and x.equals(y.data.data)}
    places = _find(folder, first, least_share)
    packs: dict[str, Sections] = {}
    for batch in _batches([x for x in pieces if x not in places and x not in twins]):
        # The program's key decides the bytes, so rival writers make one pack and not two.
        contents = repr([key, *((x.offset, x.mark) for x in batch)])
        pack = hashlib.sha256(contents.encode()).hexdigest()
        packs[pack] = {str(x.offset): Chunk(x.data.data, x.checksum) for x in batch}
        places |= {x: (pack, str(x.offset)) for x in batch}
    folder.store_packs(packs)
    return places | {twin: places[original] for twin, original in twins.items()}


def _find(
    folder: CacheFolder, wanted: Mapping[_Mark, _Piece], least_share: float
) -> dict[_Piece, _Place]:
    candidates: dict[str, dict[_Piece, str]] = {}
    unclaimed = dict(wanted)
    for key, marks in folder.list_packs():
        names = {mark: name for name, mark in marks.items() if mark in unclaimed}
        if sum(x[0] for x in names) >= least_share * sum(x[0] for x in marks.values()):
            candidates[key] = {unclaimed.pop(mark): name for mark, name in names.items()}

    def compare(key: str) -> dict[_Piece, _Place]:
        def equal_pieces(pack: Container) -> dict[_Piece, _Place]:
            named = candidates[key].items()
            return {x: (key, name) for x, name in named if x.equals(pack.read_unchecked(name))}

        return folder.load_pack(key, equal_pieces) or {}

    found = map_in_threads(compare, list(candidates), folder.threads)
    return {piece: place for places in found for piece, place in places.items()}


def _batches(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    total = sum(x.data.size for x in pieces)
    most = min(max(total // PACKS_PER_BLOCK + 1, MIN_BLOCK_BYTES), MAX_PACK_BYTES)
    batches: dict[int, list[_Piece]] = defaultdict(list)
    size = 0
    for piece in pieces:
        batches[size // most].append(piece)
        size += piece.data.size
    return list(batches.values())
