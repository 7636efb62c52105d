"""The pass manager, the registry of passes and the order in which each target runs them."""
