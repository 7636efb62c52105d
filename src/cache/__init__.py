"""The compile cache on disk. Nothing here imports xDSL or onnx, so a hit loads neither."""
