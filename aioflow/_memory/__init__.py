"""The primitives that live in one process."""
