"""Interfaces that let code written for other runtimes run on nnopt."""
