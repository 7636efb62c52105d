"""The reference interpreter, which evaluates `nn` ops with NumPy."""
