"""The operators that onnxruntime's optimizers, quantizers and model builder write."""
