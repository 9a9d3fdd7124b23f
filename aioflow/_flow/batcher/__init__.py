"""Dynamic batching: callers submit one row each, and `fn` sees them a batch at a time."""
