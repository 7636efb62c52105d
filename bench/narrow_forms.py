"""Making the narrow forms in which a model is usually published, with onnxruntime's own tools."""

from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16


def write_dynamic(source: Path, path: Path) -> None:
    """This is dynamic int8 with the tool's defaults."""
    quantization.quantize_dynamic(source, path)


def write_uint8(source: Path, path: Path) -> None:
    """Weights are unsigned bytes with a scale for each column, and activations are dynamic."""
    quantization.quantize_dynamic(
        source, path, per_channel=True, weight_type=quantization.QuantType.QUInt8
    )


def write_fp16(source: Path, path: Path) -> None:
    """All is float16, but for the inputs and outputs."""
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def write_q4f16(source: Path, path: Path) -> None:
    """The products' weights have 4 bits, in blocks of 32, and the rest is float16."""
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    write_fp16(path, path)
