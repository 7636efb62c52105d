"""Loading and running compiled programs. Nothing here imports xDSL or onnx."""
