"""The IR: the `nn` and `loop` dialects, and the algebra and formulas that they share."""
