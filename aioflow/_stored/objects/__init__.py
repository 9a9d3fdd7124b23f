"""Each kind of stored object, as the storage under its front. `lua/` has its rules."""
