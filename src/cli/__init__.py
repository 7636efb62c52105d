"""The `nnopt` command: parsing arguments and printing."""
