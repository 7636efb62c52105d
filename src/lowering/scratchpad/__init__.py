"""Small memories: cutting kernels into tiles that fit L1, and moving the tiles in and out."""
