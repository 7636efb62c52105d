"""The exporter to upstream MLIR's `linalg` on tensors, with `arith`, `math`, `tensor` and `scf`."""

from nnopt.exporters.linalg.model import export_text

__all__ = ["export_text"]
