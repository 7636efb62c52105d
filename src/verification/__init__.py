"""Checking a compiled model against a reference, and finding the cause of a difference."""

RUNTIMES = ("onnxruntime", "tensorflow", "litert")
PEERS = ("reference", *RUNTIMES, "tflite-micro")
