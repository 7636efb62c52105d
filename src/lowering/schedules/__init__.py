"""Schedules: the primitives that reshape a kernel's loops, and the rules that choose them."""
