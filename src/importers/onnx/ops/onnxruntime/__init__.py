"""The operators of onnxruntime's own domains, which its optimizers, quantizers and builders write."""
