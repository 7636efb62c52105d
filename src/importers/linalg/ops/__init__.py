"""The converters for the ops that give tensors, one module for each dialect."""
