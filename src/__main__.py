"""`python -m nnopt` is the `nnopt` command."""

from nnopt.cli.main import command

command()
