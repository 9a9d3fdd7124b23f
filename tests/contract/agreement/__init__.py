"""A state machine that makes the same random calls in this process and on a store."""
