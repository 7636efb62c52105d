"""The differential test: a random model, compiled in random ways, must agree with the reference."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphs
from builds import KINDS, LEVELS, Build, random_build
from draft import Case
from rounding import Expectation
from sandbox import Failure

import nnopt

SECONDS_PER_BUILD = 30


@dataclass(frozen=True)
class GraphTrial:
    case: Case
    builds: tuple[Build, ...]

    @staticmethod
    def random(choose, max_steps, every_level, gpu=None, random_case=onnx_graphs.random_case):
        """One build of any kind, or else all the levels and one build of another kind."""
        kinds = (
            [*LEVELS, choose.one_of(KINDS[len(LEVELS) :])]
            if every_level
            else [choose.one_of(KINDS)]
        )
        builds = tuple(random_build(choose, kind, gpu) for kind in kinds)
        return GraphTrial(random_case(choose, max_steps), builds)

    @property
    def file(self):
        return self.case.file

    def attempt(self, sandbox):
        """A `Failure`, or else counts of what was checked."""
        return sandbox.call(SECONDS_PER_BUILD * len(self.builds), self._check)

    def save(self, folder):
        (folder / f"model{self.case.suffix}").write_bytes(self.case.file)
        for number, feeds in enumerate(self.case.runs):
            np.savez(folder / f"inputs{number}.npz", **feeds)
        for number, bad in enumerate(self.case.bad_indices):
            np.savez(folder / f"bad_index{number}.npz", **bad.feeds)
        (folder / "builds.txt").write_text("".join(f"{build}\n" for build in self.builds))

    def _check(self):
        expectations = [Expectation(self.case, feeds) for feeds in self.case.runs]
        with tempfile.NamedTemporaryFile(suffix=self.case.suffix) as file:
            Path(file.name).write_bytes(self.case.file)
            for build in self.builds:
                if failure := self._check_build(build, file.name, expectations):
                    return Failure(failure.kind, f"{build}\n{failure.detail}")
        counts = Counter(f"builds, {build.kind}" for build in self.builds)
        counts["runs"] = len(self.builds) * len(expectations)
        counts["runs that needed the rounding model"] = sum(x.needed_noise for x in expectations)
        counts["bad indices reported"] = len(self.builds) * len(self.case.bad_indices)
        return counts

    def _check_build(self, build, path, expectations):
        with build.guards.installed() as guards:
            model = build.compile(path)
            # These go first, so that the other runs show that an error leaves the model intact.
            for bad in self.case.bad_indices:
                if complaint := _index_complaint(guards, model, bad):
                    return Failure("bad index", complaint)
            for number, expected in enumerate(expectations):
                outputs = guards.run(model, expected.feeds)
                if complaint := expected.complaint(outputs):
                    return Failure("mismatch", f"in run {number}, {complaint}")
        return None


def _index_complaint(guards, model, bad):
    try:
        guards.run(model, bad.feeds)
    except nnopt.InputError as error:
        return None if f"'{bad.node}'" in str(error) else f"'{bad.node}' is not named in: {error}"
    return f"an index of '{bad.node}' is out of range, and there was no error"
