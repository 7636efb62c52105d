"""Converting a quantized model between quantize and dequantize pairs and integer layers."""
