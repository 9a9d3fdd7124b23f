"""The primitives on stored data. Only `connect` and the command import this."""
