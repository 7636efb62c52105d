"""Damaged model files. Each must compile and run, or raise `nnopt.Error`, and do so quickly."""

import math
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnx_graphs
from builds import LEVELS, Build, random_build
from choices import Choices, random_array
from damage.mlir_text import mutate_text
from damage.onnx_fields import add_stray_node, mutate_fields
from damage.raw import mutate_bytes
from guard_pages import Guards
from sandbox import Failure

import nnopt
from nnopt.dialects import index, loop, storage

SECONDS = 5
LONG_RUN = 10**8
LARGEST_INPUT = 1 << 20
MUTANTS_PER_MODEL = 8


@dataclass(frozen=True)
class MutationTrial:
    file: bytes
    suffix: str
    build: Build
    weights: bytes | None = None
    """The file beside an .mlir file."""

    def attempt(self, sandbox):
        result = sandbox.call(SECONDS, self._check)
        hangs = isinstance(result, Failure) and result.kind == "hang"
        if hangs and sandbox.call(SECONDS, self._asks_for_long_run) is True:
            return sandbox.call(SECONDS, self._check, False)  # Compiling must still be quick.
        return result

    def save(self, folder):
        if self.weights is not None:
            (folder / "model.safetensors").write_bytes(self.weights)
        (folder / "builds.txt").write_text(f"{self.build}\n")
        (folder / f"model{self.suffix}").write_bytes(self.file)

    def _asks_for_long_run(self):
        """A valid model may loop for ever, or slide a window of a billion cells."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            module = nnopt.load(Path(folder, f"model{self.suffix}"))
        nnopt.optimize(module, "nn-to-loop")
        return any(
            isinstance(op, loop.RepeatOp | loop.WhileOp) or _iterations(op) > LONG_RUN
            for op in module.walk()
        )

    def _check(self, runs=True):
        guards = Guards(self.build.guards_ends)
        with tempfile.TemporaryDirectory() as folder, guards.installed():
            self.save(Path(folder))
            try:
                model = self.build.compile(Path(folder, f"model{self.suffix}"))
                feeds = _feeds(model) if runs else None
                if feeds is not None:
                    guards.run(model, feeds)
                outcome = "only compiled" if feeds is None else "ran"
            except nnopt.Error:
                outcome = "refused"
        return Counter([f"{self.suffix} {outcome}"])


def _iterations(op):
    if not isinstance(op, loop.LoopOp):
        return 1
    own = index.size_hint(index.product(axis.extent for axis in op.axes.data))
    return max(own, 1) * _iterations(op.parent_op())


def _feeds(model):
    """Inputs for whatever the model now takes, or None if they would be large."""
    rng, feeds = np.random.default_rng(0), {}
    for spec in model.inputs:
        shape = [5 if isinstance(size, str) else size for size in spec.shape]
        if math.prod(max(size, 1) for size in shape) > LARGEST_INPUT:
            return None
        is_plain = spec.dtype.type.__module__ == "numpy"
        feeds[spec.name] = random_array(rng, shape, spec.dtype if is_plain else bool)
    return feeds


def random_trial(seed, number):
    original, text, weights = _originals(f"{seed}/{number // MUTANTS_PER_MODEL}")
    choose = Choices(random.Random(f"{seed}/{number}/damage").randint)
    build = random_build(choose, choose.one_of((*LEVELS, "O0", "O1")))
    if text is not None and choose.one_in(3):
        return MutationTrial(mutate_text(choose, text), ".mlir", build, weights)
    mutate = choose.one_of((mutate_bytes, *[mutate_fields, add_stray_node] * 2))
    return MutationTrial(mutate(choose, original), ".onnx", build)


@lru_cache(1)
def _originals(seed):
    """A model as ONNX and as MLIR with its weights. Making one costs more than most trials."""
    choose = Choices(random.Random(seed).randint)
    original = onnx_graphs.random_case(choose, max_steps=3).file
    return original, *_as_mlir(original, choose.one_of(([], ["fold", "layout", "fuse"])))


def _as_mlir(file, passes):
    try:
        module = nnopt.load(onnx.load_from_string(file))
    except nnopt.UnsupportedError:
        return None, None
    nnopt.optimize(module, passes)
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "model.mlir"), Path(folder, "model.safetensors")
        storage.save(module, text)
        return text.read_text(), weights.read_bytes() if weights.exists() else None
