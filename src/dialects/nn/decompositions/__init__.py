"""Algorithms that any importer can use, written as plain functions on `Tensor`s."""
