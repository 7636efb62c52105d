"""Whole architectures assemble without spills, and leave no large kernel to one thread."""

import pytest
from gguf_models import Decoder
from gpu_host import lowered
from ptxas import assemble
from serial_kernels import serial_kernels

import nnopt
from bench.dynamic_models import DYNAMIC_MODELS
from nnopt.dialects.stages import Stage
from nnopt.lowering.manifest import stored_manifest
from nnopt.targets.nvptx import ptx_text

pytestmark = pytest.mark.slow


def check(module, sizes_of):
    module = lowered(module, 3, "cuda:sm_90", Stage.GPU)
    for sizes in sizes_of(stored_manifest(module).inputs):
        assert serial_kernels(module, sizes) == []
    ptx = ptx_text(lowered(module, 0, "cuda:sm_90"), "sm_80")
    for architecture in ("sm_80", "sm_90"):
        usage = assemble(ptx, architecture)
        assert {name: x for name, x in usage.items() if x.spilled_bytes or x.stack_bytes} == {}


@pytest.mark.parametrize("model", DYNAMIC_MODELS.values(), ids=DYNAMIC_MODELS)
def test_an_architecture(model):
    def sizes_of(specs):
        inputs = model.inputs()
        pairs = (x for spec in specs for x in zip(spec.shape, inputs[spec.name].shape, strict=True))
        return [{name: size for name, size in pairs if isinstance(name, str)}]

    check(nnopt.load(model.path()), sizes_of)


@pytest.mark.parametrize(
    "formats",
    [
        {"format": "F16"},
        {"format": "Q8_0"},
        {"format": "Q4_0", "formats": {"token_embd": "Q8_0"}},
        {"format": "Q5_0", "formats": {"token_embd": "Q8_0", "0.ffn_down": "Q6_K", "down": "Q4_K"}},
    ],
    ids=["F16", "Q8_0", "Q4_0", "Q4_K_M"],
)
def test_smollm2_as_a_gguf_file(formats, tmp_path):
    """Its 30 layers share the kernels of these two."""
    widths = {"width": 576, "feed_forward": 1536, "head_size": 64, "vocabulary": 49152}
    path = Decoder(heads=9, kv_heads=3, **widths, **formats).write(tmp_path / "model.gguf")

    def sizes_of(specs):
        (tokens, *_), cache = specs, specs[-1]
        return [{tokens.shape[-1]: length, cache.shape[0]: 2048} for length in (1, 512)]

    check(nnopt.load(path), sizes_of)
