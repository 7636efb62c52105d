"""The scheduling primitives that every target shares."""
