"""Store a test's IR with seeded values for the weights that it only names."""

import sys
from pathlib import Path

import numpy as np

from nnopt.dialects import storage
from nnopt.dialects.blob import BlobOp

source, destination = map(Path, sys.argv[1:])
module, rng = (
    storage.parse(source.read_text(), str(source), source.parent),
    np.random.default_rng(0),
)
for blob in (op.value.data for op in module.walk() if isinstance(op, BlobOp)):
    if blob.contents is None:
        blob.contents = rng.standard_normal(blob.shape).astype(blob.dtype)
storage.save(module, destination)
