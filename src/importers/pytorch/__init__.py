"""PyTorch programs, which reach the ONNX importer by way of PyTorch's own exporter.

This file imports nothing, so that a hit in the compile cache can use the light modules here.
"""
