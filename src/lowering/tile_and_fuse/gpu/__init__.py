"""Tile and fuse on a GPU, where it gives attention an online softmax."""
