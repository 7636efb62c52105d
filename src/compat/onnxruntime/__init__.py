"""onnxruntime's Python interface on top of nnopt, and the patch that gives it to libraries."""
