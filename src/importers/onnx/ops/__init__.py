"""The converters, one family of operators to a module."""
