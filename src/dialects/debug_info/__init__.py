"""What the IR remembers of the source model: node names, history and FLOP counts."""
