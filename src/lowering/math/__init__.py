"""Expanding math functions and narrow casts into basic arithmetic."""
