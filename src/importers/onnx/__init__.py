"""The ONNX importer. `reading` needs no xDSL, so weights can be read while that is imported."""
