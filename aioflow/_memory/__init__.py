"""The primitives in one process: their rules, operations and storage, and their classes."""
