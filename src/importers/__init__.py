"""Readers of model files. Each gives a module in the `nn` dialect."""
