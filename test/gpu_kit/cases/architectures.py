"""Whole architectures with seeded weights, against onnxruntime. A rehearsal cuts some down."""

import time
import warnings

import pytest
from oracles import assert_near_in_norm, read_npz, run_onnxruntime
from reporter import IS_REHEARSAL

import nnopt
from bench import architectures, seeded_models
from bench.gpu_profile import slowest_kernels
from bench.models import MODELS

SEEDED = ("resnet50", "minilm", "resnet18")


def exported(name, folder):
    """Return the path of a model with seeded weights, and its inputs."""
    if name == "mobilenetv2":
        return MODELS[name].path(), MODELS[name].inputs()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name in SEEDED:
            path = seeded_models.export(name, folder, IS_REHEARSAL)
            return path, seeded_models.inputs(name, IS_REHEARSAL)
        architectures.export(name, path := folder / "model.onnx")
    return path, read_npz(path.with_suffix(".npz"))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [(name, "fixed") for name in (*SEEDED, "mobilenetv2", *architectures.BUILDERS)]
    + [(name, "dynamic") for name in ("minilm", *architectures.BUILDERS)],
)
def test_architecture(name, shapes, tmp_path, record_property):
    path, feeds = exported(name, tmp_path)
    expected = run_onnxruntime(path, feeds)
    sizes = {key: x.shape for key, x in feeds.items()} if shapes == "fixed" else None
    started = time.perf_counter()
    model = nnopt.compile(path, target="cuda", shapes=sizes)
    loading = time.perf_counter() - started
    for _ in range(2):  # The second run is a graph.
        assert_near_in_norm(model.run(feeds), expected)
    if not IS_REHEARSAL:
        # Other cases share the device meanwhile, so this shows only what is far too slow.
        record_property("seconds to compile and load", round(loading, 1))
        record_property("slowest kernels, on a busy device", slowest_kernels(model, feeds, 5))
