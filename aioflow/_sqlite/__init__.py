"""What the SQLite store and checkpoints share. It needs the standard library alone."""
