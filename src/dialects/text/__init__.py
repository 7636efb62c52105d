"""MLIR text as nnopt and upstream's tools write it. `dialects/storage.py` is the way in."""
