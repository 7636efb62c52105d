"""Tile and fuse: running a chain of kernels tile by tile, with the values between in cache."""
