"""The `aioflow` command, for looking at and repairing what is stored."""
