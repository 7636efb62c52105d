"""The ways in which a model is compiled."""

import random
from dataclasses import dataclass
from functools import cache

from choices import Choices
from guard_pages import GpuGuards, Guards
from schedules import chaining_randomly, schedule_randomly

import nnopt
from nnopt.dialects.stages import Stage
from nnopt.errors import UndeterminedError, UnsupportedError
from nnopt.passes.registry import built_in_passes, level_passes
from nnopt.targets.cpu import find_cpu
from nnopt.targets.target import find_target

LEVELS = ("O0", "O1", "O2", "O3")
KINDS = (*LEVELS, "passes", "schedules", "chains")

_GRAPH_PASSES = [
    name
    for name, p in built_in_passes().items()
    if p.stage == Stage.NN and not p.converts and name != "int16-products"  # It rounds more.
]


@dataclass(frozen=True)
class Build:
    kind: str
    passes: tuple[str, ...]
    threads: int
    target: str
    guards_ends: bool
    schedule_seed: int

    @property
    def guards(self):
        on_gpu = self.target.startswith(("cuda", "opencl"))
        return (GpuGuards if on_gpu else Guards)(self.guards_ends)

    def compile(self, path):
        options = {"threads": self.threads, "target": self.target}
        if self.kind in LEVELS:
            return nnopt.compile(path, LEVELS.index(self.kind), **options)
        if self.kind == "chains":
            with chaining_randomly(random.Random(self.schedule_seed)):
                return nnopt.compile(path, passes=self.passes, **options)
        if self.kind == "schedules":
            try:
                return nnopt.compile(self.scheduled(path), passes=[], **options)
            except UndeterminedError:
                pass  # The model is imported anew for each shape, so it has no one module.
        return nnopt.compile(path, passes=self.passes, **options)

    def scheduled(self, path):
        module = nnopt.load(path)
        nnopt.optimize(module, [*self.passes, "nn-to-loop"])
        schedule_randomly(module, Choices(random.Random(self.schedule_seed).randint))
        return module


def random_build(choose, kind, gpu=None):
    """For this processor, or else for the GPU target that is named."""
    if kind in LEVELS:
        # All GPUs have the same levels. Finding a real one would start its driver before a fork.
        passes = level_passes(find_target("cuda:sm_80" if gpu else "cpu"), LEVELS.index(kind))
    elif kind == "chains":
        passes = [
            name for name in level_passes(find_cpu("cpu"), 2) if name != "fuse" or choose.one_in(2)
        ]
    elif kind == "passes":
        passes = [choose.one_of(_GRAPH_PASSES) for _ in range(choose.integer(1, 7))]
        passes += ["schedule"] * choose.one_in(3)
    else:
        level = level_passes(find_cpu("cpu"), choose.integer(0, 2))
        passes = [name for name in level if name in _GRAPH_PASSES]
    return Build(
        kind,
        tuple(passes),
        threads=choose.integer(1, 2),
        target=gpu or choose.one_of(_targets()),
        guards_ends=not choose.one_in(3),
        schedule_seed=choose.seed() if kind in ("schedules", "chains") else 0,
    )


@cache
def _targets():
    try:
        find_cpu("x86-64-v3").check_runs_here()
    except UnsupportedError:
        return ("cpu",)
    return ("cpu", "x86-64-v3")
