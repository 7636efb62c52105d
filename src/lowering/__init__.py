"""From `nn` down to the `llvm` dialect, by way of `loop`."""
