"""Times `torch.compile(backend="nnopt")` beside eager PyTorch and Inductor.

Each contender has its own copy of the module. Inductor takes minutes to compile the first time,
and keeps its code in `TORCHINDUCTOR_CACHE_DIR`.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from importlib import metadata

import llvmlite.binding as llvm
import torch
import transformers

from bench.arguments import add_timing_options, check_names
from bench.comparison import check_outputs
from bench.report import markdown_table
from bench.runtimes import BenchError
from nnopt.reports.timing import paired_rounds, speed_ratio

PEERS = ("eager", "Inductor", "frozen")

Inputs = dict[str, torch.Tensor]


def _resnet18(batch: int) -> tuple[torch.nn.Module, Inputs]:
    """Its weights are random. One pass in training mode gives the batch norms real statistics."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    model(torch.randn(4, 3, 224, 224))
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _bert(name: str, batch: int, length: int) -> tuple[torch.nn.Module, Inputs]:
    """The last eighth of the last sentence is padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -length // 8 :] = 0
    inputs = {"input_ids": torch.randint(1000, 30000, (batch, length)), "attention_mask": mask}
    return transformers.BertModel.from_pretrained(name), inputs


def _perceptron() -> tuple[torch.nn.Module, Inputs]:
    """It computes next to nothing, so it shows the cost of a call."""
    layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers), {"input": torch.randn(1, 16)}


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"

CASES: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "resnet18": lambda: _resnet18(1),
    "resnet18-b8": lambda: _resnet18(8),
    "minilm-16": lambda: _bert(_MINILM, 1, 16),
    "minilm-128": lambda: _bert(_MINILM, 1, 128),
    "perceptron": _perceptron,
}


def main() -> int:
    options = _parse_arguments()
    transformers.logging.disable_progress_bar()
    rows, status = [], 0
    for name in options.names or CASES:
        for threads in options.threads:
            print(f"{name} on {threads} thread{'s' if threads > 1 else ''}", file=sys.stderr)
            try:
                rows.append(measure(name, threads, contenders(name, threads), options.rounds))
            except BenchError as error:
                print(f"error: {error}", file=sys.stderr)
                status = 1
    if rows:
        versions = ", ".join(f"{x} {metadata.version(x)}" for x in ("nnopt", "torch"))
        print(
            f"{versions}; CPU {llvm.get_host_cpu_name()}.\n\n{markdown_table(rows)}\n\n"
            f"Speeds are nnopt's over the other's, the median of {options.rounds} paired rounds.\n"
            "Frozen is Inductor with freezing, which makes the weights constants.\n"
            "Error is nnopt's relative L2 error against eager PyTorch."
        )
    return status


@torch.no_grad()
def contenders(name: str, threads: int) -> dict[str, Callable[[], torch.Tensor]]:
    """Each has been compiled, and gives the model's first output."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    model, inputs = CASES[name]()
    model.eval()

    def runner(module: Callable[..., object], freezing: bool = False) -> Callable[[], torch.Tensor]:
        with torch._inductor.config.patch(freezing=freezing):
            module(**inputs)
        return lambda: module(**inputs)[0]

    return {
        "nnopt": runner(torch.compile(model, backend="nnopt")),
        "eager": runner(copy.deepcopy(model)),
        "Inductor": runner(torch.compile(copy.deepcopy(model))),
        "frozen": runner(torch.compile(copy.deepcopy(model), options={"freezing": True}), True),
    }


@torch.no_grad()
def measure(
    name: str, threads: int, runs: dict[str, Callable[[], torch.Tensor]], rounds: int
) -> dict[str, str]:
    with torch.compiler.set_stance("fail_on_recompile"):
        expected = {"output": runs["eager"]().numpy()}
        errors = {
            contender: check_outputs(contender, {"output": run().numpy()}, expected, "eager")
            for contender, run in runs.items()
        }
        times = paired_rounds(runs, rounds)
    return {
        "Model": name,
        "Threads": str(threads),
        **{f"{x} ms": f"{1e3 * statistics.median(times[x]):.3g}" for x in ("nnopt", *PEERS)},
        **{f"Speed over {x}": f"{speed_ratio(times['nnopt'], times[x]):.2f}x" for x in PEERS},
        "Error": f"{errors['nnopt']:.0e}",
    }


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.pytorch",
        description="Time nnopt beside eager PyTorch and Inductor. Exits with 1 if outputs differ.",
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    add_timing_options(parser)
    options = parser.parse_args()
    check_names(parser, options.names, CASES, "model")
    return options


if __name__ == "__main__":
    sys.exit(main())
