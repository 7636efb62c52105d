"""nnopt on a GPU against PyTorch, eager and compiled, and against cuBLAS. It needs no network.

Both sides get the same seeded weights and the same precision, and their results are compared.
A model's time is from NumPy inputs to NumPy outputs. The product's is on the device alone.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

import nnopt
from bench import seeded_models
from bench.gpu_profile import slowest_kernels
from nnopt.reports.timing import paired_rounds, speed_ratio

PRODUCT = "product"

EAGER, COMPILED, CUBLAS = "eager PyTorch", "torch.compile", "cuBLAS"

GOALS = {EAGER: 2.0, COMPILED: 1.0, CUBLAS: 0.8}
"""nnopt should have this many times each peer's speed."""


class Disagreement(Exception):
    """The two sides' results differ, so their times would mean nothing."""


@dataclass(frozen=True)
class Settings:
    target: str = "cuda"
    torch_device: str = "cuda"
    tf32: bool = False
    size: int = 4096
    rounds: int = 9
    eager_only: bool = False
    cut_down: bool = False

    def compile(self, source: Any, **options: Any) -> Any:
        return nnopt.compile(source, target=self.target + ":tf32" * self.tf32, **options)

    def check(self, name: str, ours: Any, theirs: Any) -> None:
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error <= (1e-2 if self.tf32 else 1e-4):
            raise Disagreement(f"{name} differs from PyTorch by {error:.1e}")


@dataclass(frozen=True)
class Figures:
    title: str
    seconds: dict[str, list[float]]
    """Each contender has a time for each round."""
    kernels: list[str]
    operations: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.seconds if name != "nnopt"]

    def lines(self) -> Iterator[str]:
        yield f"{self.title}: nnopt {self._time('nnopt')}"
        for peer in self.peers:
            ratio = speed_ratio(self.seconds["nnopt"], self.seconds[peer])
            line = f"  {peer} {self._time(peer)}: nnopt has {ratio:.2f} times its speed"
            if goal := GOALS.get(peer):
                line += f" (goal of {goal:g} {'met' if ratio >= goal else 'missed'})"
            yield line
        yield from (f"  {note}" for note in self.notes)

    def _time(self, contender: str) -> str:
        seconds = statistics.median(self.seconds[contender])
        rate = f", {self.operations / seconds / 1e9:,.0f} GFLOP/s" if self.operations else ""
        return f"{seconds * 1e3:.3f} ms{rate}"


class ModelContest:
    def __init__(self, name: str, settings: Settings) -> None:
        self._title, self._settings = f"{name}, batch 1, {_precision(settings)}", settings
        feeds = self._feeds = seeded_models.inputs(name, settings.cut_down)
        with tempfile.TemporaryDirectory() as folder:
            path = seeded_models.export(name, Path(folder), settings.cut_down)
            self._model = settings.compile(path, shapes={key: x.shape for key, x in feeds.items()})
        module = seeded_models.build(name, settings.cut_down).to(settings.torch_device)
        self._peers, self._notes = {EAGER: self._runner(module)}, []
        with torch.no_grad():
            if not settings.eager_only:  # In this mode PyTorch replays CUDA graphs too.
                self._add_compiled(self._runner(torch.compile(module, mode="reduce-overhead")))
            for run in [*self._peers.values()] * 3:
                settings.check(name, self._model(**feeds), run())

    def _runner(self, module: Callable[..., torch.Tensor]) -> Callable[[], Any]:
        device, arrays = self._settings.torch_device, self._feeds.values()
        return lambda: module(*(torch.from_numpy(x).to(device) for x in arrays)).cpu().numpy()

    def _add_compiled(self, run: Callable[[], Any]) -> None:
        skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        try:
            run()
        except RuntimeError as error:  # It needs Triton and a C compiler.
            self._notes.append(f"torch.compile fails here: {str(error).strip().splitlines()[0]}")
            return
        self._peers[COMPILED] = run
        if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] > skips:
            self._notes.append("torch.compile did without CUDA graphs")

    def measure(self) -> Figures:
        contenders = {"nnopt": lambda: self._model.run(self._feeds), **self._peers}
        with torch.no_grad():
            seconds = paired_rounds(contenders, self._settings.rounds)
        kernels = slowest_kernels(self._model, self._feeds, 80)
        return Figures(self._title, seconds, kernels, notes=self._notes)


class ProductContest:
    def __init__(self, settings: Settings) -> None:
        self._settings, shape = settings, [settings.size] * 2
        random = np.random.default_rng(0)
        self._feeds = {name: random.standard_normal(shape, np.float32) for name in "ab"}
        a, b, c = (helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x in "abc")
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["a", "b"], ["c"])], "mm", [a, b], [c]
        )
        self._model = settings.compile(helper.make_model(graph))
        self._operands = [
            torch.from_numpy(x).to(settings.torch_device) for x in self._feeds.values()
        ]
        theirs = torch.mm(*self._operands).cpu().numpy()
        settings.check("the product", self._model(**self._feeds), theirs)

    def measure(self) -> Figures:
        """Each time is that of the last of a few products, by when the device's clock is up."""
        settings, on_gpu = self._settings, self._operands[0].is_cuda
        shares_memory = on_gpu and settings.target.startswith("cuda")
        feeds = dict(zip("ab", self._operands, strict=True)) if shares_memory else self._feeds
        ours, theirs = [], []
        for _ in range(settings.rounds):
            ours += [self._model.measure(feeds).total_seconds for _ in range(3)][-1:]
            theirs += [self._torch_seconds() for _ in range(3)][-1:]
        return Figures(
            f"product of {settings.size}, {_precision(settings)}",
            {"nnopt": ours, CUBLAS if on_gpu else "PyTorch": theirs},
            slowest_kernels(self._model, feeds, 5),
            operations=2 * settings.size**3,
        )

    def _torch_seconds(self) -> float:
        if not self._operands[0].is_cuda:
            started = time.perf_counter()
            torch.mm(*self._operands)
            return time.perf_counter() - started
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.mm(*self._operands)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def _precision(settings: Settings) -> str:
    return "TF32" if settings.tf32 else "float32"


def prepare(name: str, settings: Settings) -> ModelContest | ProductContest:
    """Compile both sides and compare their results. Nothing is timed until `measure`."""
    # PyTorch's convolutions use TF32 unless they are told not to.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
    torch.backends.cudnn.benchmark = True
    return ProductContest(settings) if name == PRODUCT else ModelContest(name, settings)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50", "minilm"], help="resnet18, resnet50 or minilm")
    add("--target", default=Settings.target)
    add("--torch-device", default=Settings.torch_device)
    add("--tf32", action="store_true", help="let both sides round factors to TF32")
    add("--size", type=int, default=Settings.size, help="of the matrices")
    add("--rounds", type=int, default=Settings.rounds)
    add("--eager-only", action="store_true", help="leave out torch.compile")
    options = vars(parser.parse_args())
    models, settings = options.pop("models"), Settings(**options)
    device = settings.torch_device
    if device.startswith("cuda") and not torch.cuda.is_available():
        parser.exit(1, "error: PyTorch sees no GPU; this needs one, and a CUDA build of PyTorch\n")
    hardware = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print(f"{settings.target} against PyTorch {torch.__version__} on {hardware}")
    try:
        for name in (PRODUCT, *models):
            print(*prepare(name, settings).measure().lines(), sep="\n", flush=True)
    except (nnopt.Error, Disagreement) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
