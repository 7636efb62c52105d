"""The wording of the checks that guard what an importer assumed about a model's calls.

A guard is an ordinary run-time check, so every target has it. Its message holds a *claim*, such as
"axis 0 of node 'found' is not 1", by which the caller knows which case to compile instead.
"""

from __future__ import annotations

_BEFORE = "the program assumes that "
_AFTER = ", and only its source can be compiled for the other case"

OTHER_SIZE = "does not have the size of the input that it was to overwrite"
"""A program says this of a shared output before it has written anything or tested a guard."""


def guard_message(claim: str) -> str:
    return f"{_BEFORE}{claim}{_AFTER}"


def claim_in(message: str) -> str | None:
    """Return the claim of a guard's message, or of the error that quotes it."""
    claim, found, _ = message.partition(_BEFORE)[2].rpartition(_AFTER)
    return claim if found else None
