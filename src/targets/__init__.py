"""Machine descriptions, pass pipelines, and machine code from the `llvm` dialect."""
