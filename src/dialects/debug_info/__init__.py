"""The IR remembers its source model by node names, a history and FLOP counts."""
