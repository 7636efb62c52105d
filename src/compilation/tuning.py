"""A search over schedules, timed kernel by kernel inside the running model.

Each trial changes one preference for every kernel at once, and each kernel keeps the change only
if it gained. So one compilation tries all the kernels, with the caches as they really are.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi.entropy import fixed_entropy
from nnopt.compilation.codegen import make_program
from nnopt.dialects import loop
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError, UsageError
from nnopt.lowering.schedules.choose import choose_schedules
from nnopt.lowering.schedules.preferences import VARIATIONS, Preferences
from nnopt.passes.manager import Pipeline
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.runtime.inputs import Array, is_float, seeded_inputs
from nnopt.support.progress import Progress
from nnopt.targets.cpu import Cpu
from nnopt.targets.signatures import input_specs

Choices = Mapping[str, Preferences]
"""Maps a kernel's name to its preferences, where they are not the default ones."""

MIN_GAIN = 0.02
"""A smaller one cannot be told from noise."""

TOLERANCE = 1e-4
"""The outputs of two schedules may differ by this relative L2 distance."""

ELEMENT_TOLERANCE = 1e-3
"""Any one element of them may differ by this relative error."""

_ROUNDS, _SECONDS_OF_ROUNDS = 7, 0.5


def compile_timed(module: ModuleOp, cpu: Cpu, choices: Choices) -> CompiledModel:
    """Compile a copy of a module in the loop dialect, with a clock around each of its calls."""
    module = module.clone()
    choose_schedules(module, cpu.machine, choices)
    Pipeline((), cpu, timed=True).for_code().run(module, Stage.LLVM)
    model = make_program(module, cpu, timed=True).load()
    assert isinstance(model, CompiledModel)
    return model


@fixed_entropy()
def search(module: ModuleOp, cpu: Cpu, seconds: float, progress: Progress) -> Choices:
    """Trials stop when the next would end late. The first and the final check always run."""
    cpu.check_runs_here()
    specs, started = input_specs(module), time.monotonic()
    if dynamic := [size for spec in specs for size in spec.shape if isinstance(size, str)]:
        raise UsageError(f"tuning needs fixed shapes, but the size '{dynamic[0]}' is dynamic")
    if any(isinstance(op, loop.WhileOp) for op in module.walk()):
        raise UsageError("tuning runs on made-up inputs, with which this model's loop may not end")
    try:
        judge = _Judge(compile_timed(module, cpu, {}), seeded_inputs(specs))
    except InputError as error:
        raise UsageError(f"tuning runs on made-up inputs, which do not suit: {error}") from error
    names = [op.sym_name.data for op in module.ops if isinstance(op, loop.KernelOp)]
    best: dict[str, Preferences] = {}
    shares = dict.fromkeys(names, 1.0)
    for number, changes in enumerate(VARIATIONS):
        if number and (time.monotonic() - started) * (number + 3) / (number + 1) > seconds:
            break
        gc.collect()  # The last trial's IR and weights.
        progress(f"tuning, trial {number + 1}")
        trial = {name: replace(best.get(name, Preferences()), **changes) for name in names}  # type: ignore[arg-type]
        for name, share in judge.shares(compile_timed(module, cpu, trial)).items():
            if name in trial and share < shares[name] - MIN_GAIN:
                best[name], shares[name] = trial[name], share
    # A kernel also changes what its neighbours find in the cache, so the whole must gain too.
    return best if best and judge.shares(compile_timed(module, cpu, best)).get("", 1) < 1 else {}


@dataclass
class _Judge:
    baseline: CompiledModel
    inputs: Mapping[str, Array]

    def __post_init__(self) -> None:
        self.expected = self.baseline.run(self.inputs)

    def shares(self, trial: CompiledModel) -> dict[str, float]:
        """Give each kernel's time over the baseline's, and under "" the whole model's.

        A trial whose outputs differ has none.
        """
        if not all(map(_agree, trial.run(self.inputs).values(), self.expected.values())):
            return {}
        rounds: list[list[list[float]]] = []
        deadline = time.monotonic() + _SECONDS_OF_ROUNDS
        while len(rounds) < _ROUNDS or time.monotonic() < deadline:
            rounds.append([self._warm_seconds(model) for model in (trial, self.baseline)])
        names = np.array([kernel.name for kernel in trial.kernels], str)
        calls = {name: names == name for name in names.tolist()} | {"": names != ""}
        totals = {name: np.array(rounds)[..., chosen].sum(-1) for name, chosen in calls.items()}
        return {name: float(np.median(x[:, 0] / x[:, 1])) for name, x in totals.items() if x.all()}

    def _warm_seconds(self, model: CompiledModel) -> list[float]:
        model.run(self.inputs)  # The caches hold the other model's weights.
        return model.kernel_seconds(self.inputs)


def _agree(got: Array, expected: Array) -> bool:
    if got.shape != expected.shape or not is_float(expected.dtype):
        return np.array_equal(got, expected)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    distance, size = np.square(got[finite] - expected[finite]), np.square(expected[finite])
    # A sum that cancels keeps the error of its terms. The smaller results give that a scale, which
    # no large one can raise.
    floor = np.sqrt(np.quantile(size[size > 0], 0.25, method="lower")) if size.any() else 0
    each = np.allclose(got, expected, ELEMENT_TOLERANCE, ELEMENT_TOLERANCE * floor, equal_nan=True)
    return each and bool(distance.sum() <= TOLERANCE**2 * size.sum())
