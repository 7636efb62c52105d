"""Measuring and describing compiled models."""
