"""From `loop` to the `llvm` dialect: the one step that unrolls and vectorises."""
