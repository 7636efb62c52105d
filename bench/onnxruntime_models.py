"""Files made by onnxruntime's own tools, beside onnxruntime, through `InferenceSession`.

Both sessions keep the shapes dynamic. The language models' caches come from a real prompt.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.models import MODELS, Arrays, Model

ROUNDS = 7


@dataclass(frozen=True)
class Workload:
    model: Model
    cases: Callable[[Any], Iterator[tuple[str, Arrays]]]
    """Yields named inputs. It may run the session of onnxruntime that it is given."""


def _write_optimized_minilm(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(MODELS["minilm"].path()), "bert", 12, 384).save_model_to_file(str(path))


def build_with_genai(source: Path | str, precision: str, path: Path) -> None:
    """Runs onnxruntime-genai's model builder for a CPU on a folder of Hugging Face's."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", str(source)]
        command += ["-o", scratch, "-c", f"{scratch}/cache", "-p", precision, "-e", "cpu"]
        command += ["--extra_options", "hf_token=false", f"filename={path.name}"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"the model builder failed:\n{done.stderr}")
        for made in Path(scratch).glob(f"{path.name}*"):
            made.replace(path.with_name(made.name))


def _write_smollm2(precision: str, path: Path) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
    build_with_genai(source, precision, path)


def _write_kokoro(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copyfile(hf_hub_download(repository, "onnx/model_quantized.onnx"), path)


def _sentences(session: Any) -> Iterator[tuple[str, Arrays]]:
    minilm, rng = MODELS["minilm"], np.random.default_rng(0)
    for shape in (1, 16), (1, 128), (8, 64):
        inputs = minilm.draw_inputs(dict.fromkeys(minilm.shapes, shape), rng)
        yield "{} x {} tokens".format(*shape), inputs


def decoder_steps(
    session: Any, lengths: tuple[int, ...] = (16, 128, 512), size: int = 64, words: int = 5000
) -> Iterator[tuple[str, Arrays]]:
    """Yields each prompt, and then the token after it. `size` is that of a head."""
    caches = [x for x in session.get_inputs() if x.name.startswith("past")]
    empty = {x.name: np.zeros((1, x.shape[1], 0, size), np.float32) for x in caches}
    names = [x.name.replace("past_key_values", "present") for x in caches]
    for length in lengths:
        tokens = np.random.default_rng(0).integers(0, words, (1, length + 1))
        prompt = {"input_ids": tokens[:, :-1], "attention_mask": np.ones_like(tokens[:, :-1])}
        yield f"prompt of {length}", prompt | empty
        filled = dict(zip(empty, session.run(names, prompt | empty), strict=True))
        step = {"input_ids": tokens[:, -1:], "attention_mask": np.ones_like(tokens)}
        yield f"token after {length}", step | filled


def _phonemes(session: Any) -> Iterator[tuple[str, Arrays]]:
    rng = np.random.default_rng(0)
    for count in (12, 48):
        inputs = {
            "input_ids": np.pad(rng.integers(43, 100, (1, count)), [(0, 0), (1, 1)]),
            "style": rng.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        }
        yield f"{count} phonemes", inputs


WORKLOADS = {
    name: Workload(Model(name, {}, write, lambda shapes, rng: {}), cases)
    for name, write, cases in (
        ("minilm-optimized", _write_optimized_minilm, _sentences),
        ("smollm2-genai-int4", partial(_write_smollm2, "int4"), decoder_steps),
        ("smollm2-genai-fp32", partial(_write_smollm2, "fp32"), decoder_steps),
        ("kokoro-quantized", _write_kokoro, _phonemes),
    )
}


def sessions(path: Path, threads: int) -> tuple[Any, Any]:
    """Returns nnopt's session and onnxruntime's."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    import nnopt
    from nnopt.support.real_onnxruntime import real_session

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return nnopt.InferenceSession(path, options), real_session(path, options)


def main() -> None:
    from nnopt.reports.timing import paired_rounds, speed_ratio
    from nnopt.verification.onnxruntime_peer import relative_error

    prog = "python -m bench.onnxruntime_models"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    print(f"{'model':20}{'input':18}{'nnopt, ms':>10}{'theirs, ms':>12}{'speed':>7}{'error':>7}")
    for name in args.models:
        ours, theirs = sessions(WORKLOADS[name].model.path(), args.threads)
        for label, inputs in WORKLOADS[name].cases(theirs):
            runs = {x: partial(x.run, None, inputs) for x in (ours, theirs)}
            error = relative_error(*(run()[0] for run in runs.values()))
            times = paired_rounds(runs, args.rounds).values()
            a, b = (1000 * np.median(seconds) for seconds in times)
            print(f"{name:20}{label:18}{a:10.1f}{b:12.1f}{speed_ratio(*times):7.2f}{error:7.0e}")


if __name__ == "__main__":
    main()
