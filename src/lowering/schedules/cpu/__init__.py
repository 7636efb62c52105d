"""The rules that choose a CPU kernel's schedule."""
