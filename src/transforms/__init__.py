"""Passes from `nn` to `nn`, one to a file. Each is correct wherever it stands in a list."""
